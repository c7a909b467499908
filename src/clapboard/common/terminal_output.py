"""Output of commands and nodes: messages and progress to standard error, results to standard output."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table

from clapboard.common.progress import Progress, ignore_progress

# Wide enough that a table in a pipe or a log is never wrapped.
PIPE_WIDTH = 400
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters as escape sequences, so that users' text cannot control the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: repr(match.group())[1:-1], text)


def create_console(*, stderr: bool = False) -> Console:
    """Create a Rich console on standard output or error. Markup is disabled, because it prints users' text."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else PIPE_WIDTH
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def print_message(message: str, style: str | None = None) -> None:
    """Print `message` to standard error, in the Rich `style` if that is a terminal."""
    create_console(stderr=True).print(escape_control_characters(message), style=style, soft_wrap=True)


def print_result(text: str) -> None:
    """Print `text` to standard output."""
    print(escape_control_characters(text), flush=True)


def print_json(result: object) -> None:
    """Print `result` to standard output as strict JSON: a NaN raises ValueError."""
    print(json.dumps(result, indent=2, allow_nan=False))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """Print `rows` to standard output in aligned columns under `headings`."""
    lines = [list(headings), *([escape_control_characters(str(cell)) for cell in row] for row in rows)]
    output = create_console()
    widths = [max(map(cell_len, column)) for column in zip_longest(*lines, fillvalue="")]
    # Rich takes milliseconds per row, and is needed only to wrap cells.
    if sum(widths) + 2 * len(widths) <= output.width and all(cell.isprintable() for line in lines for cell in line):
        heading, *body = ("  ".join(map(set_cell_size, line, widths)).rstrip() for line in lines)
        output.print(f"{escape_control_characters(title)}\n{heading}" if title else heading, style="bold")
        print("".join(f"{line}\n" for line in body), flush=True)
        return
    table = Table(
        box=None,
        title=title and escape_control_characters(title),
        title_justify="left",
        title_style="bold",
        pad_edge=False,
    )
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for line in lines[1:]:
        table.add_row(*line)
    with output.capture() as captured:
        output.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), end="\n\n", flush=True)


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a `Progress` callback that draws a bar on standard error, or does nothing if that is not a terminal."""
    if not sys.stderr.isatty():
        yield ignore_progress
        return
    from rich.progress import Progress as ProgressBar

    with ProgressBar(console=create_console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda stage, completed, total: bar.update(task, description=stage, completed=completed, total=total)
