"""Markdown formatting."""


def format_table(headings, rows):
    """Return a Markdown table. A cell's line breaks become spaces, and its `|` is escaped."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |" for cells in lines
    )


def format_page(title, blocks):
    """Return a page of the non-empty `blocks`, with a comment that says how it is generated."""
    comment = "<!-- Generated from the code by `make docs`. Edit the help text or field descriptions instead. -->"
    return "\n\n".join(filter(None, [f"# {title}", comment, *blocks])) + "\n"
