"""Parses the README, the changelog and the pages under docs/."""

import re
from functools import cache

from markdown_it import MarkdownIt

from tests.support.data import PROJECT
from tests.support.golden import assert_golden

PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{path.name}" for path in (PROJECT / "docs").glob("*.md"))]


@cache
def parse_page(page):
    return MarkdownIt().enable("table").parse((PROJECT / page).read_text())


def list_code_blocks(page):
    """Return the language and the text of each code block. An indented block's language is empty."""
    return [(token.info, token.content) for token in parse_page(page) if token.type in ("fence", "code_block")]


def list_links(page):
    """Return the targets of the Markdown links and images of `page`, and of its `<img>` elements."""
    children = (child for token in parse_page(page) for child in token.children or ())
    targets = [
        child.attrs.get("href") or child.attrs["src"] for child in children if child.type in ("link_open", "image")
    ]
    return targets + re.findall(r'<img src="([^"]+)"', (PROJECT / page).read_text())


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    tokens = parse_page(page)
    titles = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def assert_generated(page, heading, sections):
    """Assert that `page` consists of `sections` from `heading` onwards. The text before `heading` is not generated."""
    path = PROJECT / "docs" / page
    introduction, separator, _ = path.read_text().partition(f"\n{heading}\n")
    assert separator, f"{page} has no heading {heading}"
    assert_golden(path, "\n".join([introduction, *sections]).encode())
