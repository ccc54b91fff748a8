"""Checks that the manual's relative links and heading anchors resolve."""

import re

import pytest

from tests.support.paths import DOCS_DIRECTORY, PROJECT_DIRECTORY

PAGES = sorted(
    [
        *PROJECT_DIRECTORY.glob("*.md"),
        *DOCS_DIRECTORY.glob("*.md"),
        *PROJECT_DIRECTORY.glob("firmware_gen/shipped/*/README.md"),
    ]
)


def read_prose(page):
    """Return the text of the Markdown file `page` without its code blocks."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT_DIRECTORY)))
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link
