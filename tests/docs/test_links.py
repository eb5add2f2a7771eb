import os
import re

import pytest

from partitioner import __version__
from tests.support.data import PROJECT
from tests.support.manual import PAGES, list_anchors, list_links


def is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = os.path.normpath(os.path.join(os.path.dirname(page), path)) if path else page
    exists = not target.startswith("..") and (PROJECT / target).exists()
    return exists and (not anchor or anchor in list_anchors(target))


@pytest.mark.parametrize("page", PAGES)
def test_every_link_targets_an_existing_file_and_heading(page):
    assert [
        link for link in list_links(page) if not link.startswith("https://") and not is_valid_link(page, link)
    ] == []


def test_readme_lists_every_page():
    assert set(PAGES) - set(list_links("README.md")) == {"README.md"}


def test_pages_referenced_by_the_source_exist():
    sources = [*(PROJECT / "partitioner").rglob("*.py"), *(PROJECT / "guest").rglob("*.[ch]")]
    referenced_pages = {page for source in sources for page in re.findall(r"docs/[\w-]+\.md", source.read_text())}
    assert referenced_pages - set(PAGES) == set()


def test_changelog_lists_the_current_version():
    assert f"\n## {__version__} " in (PROJECT / "CHANGELOG.md").read_text()
