"""Replaces the thresholds section of an existing run report. Writing the whole report again would need PyTorch."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from firmware_gen.report.html import write_html_report
from firmware_gen.utils.terminal import suppress_status

SECTION_PATTERN = re.compile(r'<section id="thresholds">.*?</section>\n?', re.DOTALL)
# The section precedes the first of these that occurs in a report.
POSITION_PATTERN = re.compile(r"<h2>Precision and coverage</h2>|</html>|\Z")


def write_updated_report(source_path: Path, target_path: Path, metrics_by_split: Mapping[str, Any]) -> None:
    """Copy the report at `source_path` to `target_path`, with a section that shows `metrics_by_split`."""
    page = SECTION_PATTERN.sub("", source_path.read_text(encoding="utf-8", errors="replace"))
    position = next(POSITION_PATTERN.finditer(page)).start()
    with suppress_status():
        write_html_report(
            target_path,
            Path(__file__).with_name("threshold_update.html.j2"),
            before=page[:position],
            after=page[position:],
            metrics_by_split=metrics_by_split,
        )
