"""`qat audit` and `api.audit`."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from firmware_gen.errors import ToolError
from qat import api
from qat.audit import reading
from qat.audit.features import NetworkFeatureExtractor
from qat.runs.directory import RunDirectory, RunSettings
from qat.runs.recipe import Recipe
from qat.runs.weights import save_tensors
from tests.support.commands import run_command
from tests.support.datasets import NON_UTF8_NAME, package_directory, requires_non_utf8_names
from tests.support.html import ParsedPage
from tests.support.images import write_images
from tests.support.training import write_teacher

MARKUP_LABEL = "<script>blue"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_command_reports_every_kind_of_issue_and_leaves_the_data_unchanged(tmp_path):
    data = write_images(tmp_path / "data", count=16)
    (data / "blue").rename(data / MARKUP_LABEL)
    mislabeled = (data / "red/0.png").rename(data / "green/mislabeled.png")
    # If the copies were in different folds, each would confirm the other's wrong label.
    copy = data / "green/resized.png"
    Image.open(mislabeled).resize((48, 48), Image.Resampling.LANCZOS).save(copy)
    outlier = data / "red/stripes.png"
    Image.fromarray((np.indices((24, 24))[0] % 2 * 255).astype(np.uint8)).save(outlier)
    (data / "red/truncated.png").write_bytes(b"\x89PNG")
    original_files = read_files(data)

    output = run_command("qat", "audit", data, "--json", tmp_path / "audit.json", "--html", tmp_path / "audit.html")

    results = json.loads((tmp_path / "audit.json").read_text())
    issues = results["label_issues"]
    assert len({issue["image"] for issue in issues}) == len(issues) == results["images"] == 50
    assert [issue["score"] for issue in issues] == sorted((issue["score"] for issue in issues), reverse=True)
    assert {
        (issue["image"], issue["label"], issue["predicted_label"])
        for issue in issues
        if issue["probably_wrong"] and issue["image"] != str(outlier)
    } == {(str(path), "green", "red") for path in (mislabeled, copy)}
    assert results["outliers"][0]["image"] == str(outlier)
    assert results["duplicates"] == [[str(mislabeled), str(copy)]]
    assert ["truncated.png" in error for error in results["broken"]] == [True]
    assert all(name in output for name in ("mislabeled.png", "stripes.png", "truncated.png"))
    page = ParsedPage(tmp_path / "audit.html")
    assert {str(mislabeled), str(outlier), "predicted red", MARKUP_LABEL} <= page.texts
    assert "script" not in page.tags
    assert page.urls and all(url.startswith("data:image/jpeg") for url in page.urls)
    assert read_files(data) == original_files


def test_api_merges_sources_applies_the_label_map_and_decodes_each_image_once(tmp_path, monkeypatch):
    directory = write_images(tmp_path / "first", count=3)
    archive = package_directory(write_images(tmp_path / "second", ("red", "lime"), count=3, seed=1), "zip")
    (tmp_path / "map.csv").write_text("lime,green\nblue,\n")
    decoded_paths, decode_image = [], reading.decode_image
    monkeypatch.setattr(
        reading, "decode_image", lambda path, depth: decoded_paths.append(path) or decode_image(path, depth)
    )
    results = api.audit([directory, archive], label_map=tmp_path / "map.csv", html=tmp_path / "audit.html")
    assert sorted(issue["label"] for issue in results["label_issues"]) == ["green"] * 6 + ["red"] * 6
    assert len(results["skipped"]["label_map"]) == 3
    assert len(decoded_paths) == 12


def test_images_of_a_declared_group_share_a_fold(tmp_path):
    write_images(tmp_path, ("red", "green"), count=6)
    rows = [f"red/{index}.png,red,video\ngreen/{index}.png,green,{index}\n" for index in range(6)]
    (tmp_path / "labels.csv").write_text("".join(["path,label,group\n", *rows]))
    results = api.audit(tmp_path / "labels.csv")
    assert {issue["predicted_label"] for issue in results["label_issues"] if issue["label"] == "red"} == {"green"}
    assert not any(issue["probably_wrong"] for issue in results["label_issues"] if issue["label"] == "red")
    assert "labels: red." in results["warnings"][0]


def test_teacher_replaces_the_backbone(tmp_path, monkeypatch):
    data, teacher = write_images(tmp_path / "data", count=8), write_teacher(tmp_path / "teacher", "resnet")
    mislabeled = (data / "red/0.png").rename(data / "green/mislabeled.png")
    monkeypatch.setattr(NetworkFeatureExtractor, "_compute_feature_blocks", None)
    results = api.audit(data, teacher=teacher)
    assert (results["label_issues"][0]["image"], results["features"]) == (str(mislabeled), teacher)


def test_run_that_was_trained_on_the_images_gets_a_warning(trained_run):
    results = api.audit(trained_run / "digits", model=trained_run)
    assert sum(issue["label"] == issue["predicted_label"] for issue in results["label_issues"]) > 0.9 * 1797
    assert ["may have memorized" in warning for warning in results["warnings"]] == [True]


@pytest.mark.parametrize(
    ("labels", "count", "expected_warning"),
    [(["red"], 1, "only one class"), (["red"], 7, "only one class"), (["red", "green"], 1, "too few")],
)
def test_dataset_that_cannot_be_checked_gets_a_warning(labels, count, expected_warning, tmp_path):
    results = api.audit(write_images(tmp_path / "data", labels, count), html=tmp_path / "audit.html")
    assert [issue["probably_wrong"] for issue in results["label_issues"]] == [False] * len(labels) * count
    assert expected_warning in results["warnings"][0]
    assert results["warnings"][0] in ParsedPage(tmp_path / "audit.html").texts


@requires_non_utf8_names
def test_identical_images_with_conflicting_labels(tmp_path):
    data = write_images(tmp_path / "data", ["red"], 1)
    (data / "green").mkdir()
    shutil.copy(data / "red/0.png", data / f"green/{NON_UTF8_NAME}.png")
    results = api.audit(data, html=tmp_path / "audit.html")
    assert [issue["score"] for issue in results["label_issues"]] == pytest.approx([0.5, 0.5])
    assert not any(issue["probably_wrong"] for issue in results["label_issues"])
    assert "The labels conflict." in ParsedPage(tmp_path / "audit.html").texts


def test_file_that_two_sources_label_differently_is_shown_as_a_conflict(tmp_path):
    write_images(tmp_path, ["red"], 1)
    for label in ("red", "green"):
        (tmp_path / f"{label}.csv").write_text(f"path,label\nred/0.png,{label}\n")
    api.audit([tmp_path / "red.csv", tmp_path / "green.csv"], html=tmp_path / "audit.html")
    assert "The labels conflict." in ParsedPage(tmp_path / "audit.html").texts


def test_terminal_output_marks_truncated_lists(tmp_path):
    data = write_images(tmp_path, ["red"], 1)
    for index in range(1, 12):
        shutil.copy(data / "red/0.png", data / f"red/{index}.png")
        (data / f"red/truncated{index}.png").write_bytes(b"\x89PNG")
    output = run_command("qat", "audit", data)
    assert ".png and 2 more" in output
    assert "Unreadable files, not audited: 11 (--json lists them all)" in output


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"data": []}, "at least one dataset"),
        ({"model": "tomato", "teacher": "teacher"}, "only one of them"),
        ({"model": "missing"}, "not a run directory"),
        ({"model": "custom"}, "does not import code"),
        ({"html": "data/labels.csv"}, "would overwrite an input"),
        ({"html": "data/red/0.png"}, "would overwrite an input"),
        ({}, "None of the 1 images is readable"),
    ],
)
def test_invalid_input_is_rejected(options, expected_error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data/red").mkdir(parents=True)
    (tmp_path / "data/red/0.png").write_bytes(b"\x89PNG")
    (tmp_path / "data/labels.csv").write_text("path,label\nred/0.png,red\n")
    run = RunDirectory(tmp_path / "custom")
    run.write_settings(RunSettings(Recipe(model="package:build"), (), None, {}))
    save_tensors(run.float_weights, {}, {})
    run.tflite.touch()
    with pytest.raises(ToolError, match=expected_error):
        api.audit(**{"data": "data"} | options)
