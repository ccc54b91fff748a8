"""The manifest, split.json, which lists a training run's images and their splits."""

from firmware_gen.datasets.manifest import read_manifest, write_manifest
from firmware_gen.report.html import write_html_report
from tests.support.datasets import NON_UTF8_NAME, list_images, requires_non_utf8_names, write_files


@requires_non_utf8_names
def test_non_utf8_file_name_is_preserved_in_split_json_and_sanitized_in_html_report(tmp_path):
    images = list_images(write_files(tmp_path / NON_UTF8_NAME, {f"tea/{NON_UTF8_NAME}.jpg": None}))
    write_manifest(tmp_path / "split.json", images)
    assert read_manifest(tmp_path / "split.json") == images
    report, template = tmp_path / f"{NON_UTF8_NAME}.html", tmp_path / "page.j2"
    template.write_text("{{ name }}")
    write_html_report(report, template, name=images[0].path.name)
    # NON_UTF8_NAME is "café" in Latin-1, so its last byte is replaced.
    assert report.read_text() == "caf?.jpg"
