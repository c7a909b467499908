"""The manual's generated pages are current, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tools.reference.pages import build_pages

REPOSITORY = Path(__file__).parents[1]
PAGES = [*REPOSITORY.glob("*.md"), *sorted(REPOSITORY.glob("docs/**/*.md"))]


def read_prose(path):
    """Return the Markdown at `path` without its code blocks."""
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_generated_pages_match_the_code():
    for path, text in build_pages().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is out of date: run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_relative_links_have_targets(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path), target


def test_pages_named_in_the_source_exist():
    sources = [path for name in ("src", "nodes", "config", "launch") for path in (REPOSITORY / name).rglob("*")]
    texts = [path.read_text(encoding="utf-8") for path in sources if path.suffix in (".py", ".yaml", ".xml", ".js")]
    names = set(re.findall(r"docs/[\w/-]+\.md", "\n".join(texts)))
    assert names
    assert not {name for name in names if not (REPOSITORY / name).exists()}
