"""`qat data`, the command that audits a dataset."""

import json
from pathlib import Path

from PIL import Image

from tests.support.commands import run_command
from tests.support.datasets import NON_UTF8_NAME, requires_non_utf8_names, write_files
from tests.support.images import write_images


def test_report_lists_class_counts_duplicates_label_conflicts_and_unreadable_files(tmp_path):
    root, json_path = tmp_path / "data", tmp_path / "report.json"
    write_images(root / "train", count=5, size=64)
    write_images(root / "test", ("red", "Green"), count=2, size=64, seed=1)
    Image.open(root / "train/red/0.png").save(root / "test/red/leaked.jpg", quality=95)
    Image.open(root / "train/red/1.png").save(root / "train/blue/mislabeled.bmp")
    (root / "train/red/truncated.png").write_bytes((root / "train/red/2.png").read_bytes()[:200])
    (root / "test/red/empty.jpg").touch()
    output = run_command("qat", "data", root, "--json", json_path, status=1)
    report = json.loads(json_path.read_text())
    assert report["classes"]["red"] == {"train": 5, "test": 3}
    assert len(report["duplicates"]) == 2
    assert [Path(path).name for path in report["conflicting_labels"][0]] == ["mislabeled.bmp", "1.png"]
    assert [Path(path).name for path in report["duplicates_across_splits"][0]] == ["leaked.jpg", "0.png"]
    assert report["similar_names"] == [["Green", "green"]]
    assert all(name in output for name in ("truncated.png", "empty.jpg", "mislabeled.bmp"))


@requires_non_utf8_names
def test_skipped_files_with_non_utf8_names_are_listed(tmp_path):
    root, json_path = write_images(tmp_path / NON_UTF8_NAME, count=1), tmp_path / "report.json"
    Image.effect_noise((24, 24), 60).save(root / f"red/{NON_UTF8_NAME}.avif")
    write_files(root, dict.fromkeys([f"red/{NON_UTF8_NAME}.txt", "unsorted.jpg"]))
    (tmp_path / "map.csv").write_text("blue,\n")
    output = run_command("qat", "data", root, "--label-map", tmp_path / "map.csv", "--json", json_path)
    report = json.loads(json_path.read_text())
    assert report["classes"] == {"green": {"unsplit": 1}, "red": {"unsplit": 2}}
    # The keys are the reasons for skipping a file. "other_kind" means that the file is not an image.
    assert report["skipped"] == {
        "other_kind": [str(root / f"red/{NON_UTF8_NAME}.txt")],
        "no_class": [str(root / "unsorted.jpg")],
        "several_classes": [],
        "label_map": [str(root / "blue/0.png")],
    }
    assert "Skipped files: 3" in output
