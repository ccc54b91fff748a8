"""Locates the files and programs that tests use, and skips the tests whose optional requirements are missing."""

import re
import shutil
from pathlib import Path

import pytest

PROJECT_DIRECTORY = Path(__file__).parents[2]
DOCS_DIRECTORY = PROJECT_DIRECTORY / "docs"
FIXTURES_DIRECTORY = PROJECT_DIRECTORY / "tests/fixtures"
SHARED_DIRECTORY = PROJECT_DIRECTORY.parent / "shared"

requires_shared_data = pytest.mark.skipif(
    not SHARED_DIRECTORY.is_dir(), reason="requires the data and models in ../shared"
)


def require_programs(*programs):
    """Return a mark that skips the test unless all of `programs` are on PATH."""
    missing_programs = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing_programs), reason=f"requires {', '.join(missing_programs)}")


def list_code_blocks(page, language=r"\w*"):
    """Return the code blocks of docs/`page` whose language matches the regular expression `language`."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (DOCS_DIRECTORY / page).read_text(), re.MULTILINE | re.DOTALL)
    return [code for block_language, code in blocks if re.fullmatch(language, block_language)]


def get_documented_code(page, marker):
    """Return the only code block of docs/`page` that contains the text `marker`."""
    (matching_block,) = [block for block in list_code_blocks(page) if marker in block]
    return matching_block
