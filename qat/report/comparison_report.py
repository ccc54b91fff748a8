"""Renders comparison.html.j2, the report of `qat compare`. PyTorch is not imported."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from firmware_gen.model.model import Model
from firmware_gen.report.html import encode_thumbnail_url, write_html_report
from qat.evaluation import comparison_summary
from qat.evaluation.comparison_summary import Record

# The maximum number of images in each of the two galleries.
MAX_GALLERY_IMAGES = 120


def write_comparison_report(path: Path, record: Record, models: Sequence[Model]) -> None:
    """Write the report of `models` to `path`. `record` is the content of `qat compare --json`."""
    # The thumbnails show the more detailed of the two inputs.
    model = max(models, key=lambda model: model.require_pixel_input().spec.byte_count)

    def create_gallery(rows: Sequence[Record]) -> list[dict[str, Any]]:
        return [
            {
                **row,
                "name": Path(row["image"]).name,
                "url": encode_thumbnail_url(model.load_image(Path(row["image"]), use_cache=True)),
            }
            for row in rows[:MAX_GALLERY_IMAGES]
        ]

    write_html_report(
        path,
        Path(__file__).with_name("comparison.html.j2"),
        title="Model comparison",
        record=record,
        summary=comparison_summary,
        galleries={key: create_gallery(record[key]) for key in ("regressed", "fixed")},
    )
