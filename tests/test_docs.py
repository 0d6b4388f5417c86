"""Every relative link in the manual resolves."""

import re
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def get_anchors(page):
    """The names that GitHub gives to a page's headings."""
    titles = (
        after.content for token, after in pairwise(parse_page(page)) if token.type == "heading_open"
    )
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def find_broken_links(page):
    for token in (child for block in parse_page(page) for child in block.children or ()):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and not (parts := urlsplit(link)).scheme:
            target = page.parent / unquote(parts.path) if parts.path else page
            anchor = unquote(parts.fragment)
            if not target.exists() or (anchor and anchor not in get_anchors(target)):
                yield link


def test_broken_links_are_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# The `run`, again\n\n[a](#the-run-again) [b](a.md#gone) ![c](gone.png) [d](.)\n\n"
        "| e |\n|---|\n| [f](gone.md) `[g](code.md)` |\n\n```sh\n# comment\n```\n[h](#comment)"
    )
    assert list(find_broken_links(page)) == ["a.md#gone", "gone.png", "gone.md", "#comment"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(find_broken_links(page)) == []
