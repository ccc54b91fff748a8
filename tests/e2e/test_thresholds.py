"""Per-class thresholds, from `qat train` and `qat thresholds` to the firmware."""

import importlib.util
import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from firmware_gen import api as firmware_api
from firmware_gen.datasets.manifest import read_manifest
from firmware_gen.errors import ToolError
from firmware_gen.model.model import Model
from firmware_gen.reference.interpreter import run_graph
from firmware_gen.storage import atomic_replace
from firmware_gen.storage.files import write_record
from firmware_gen.tasks.classification.thresholds import UNREACHABLE_THRESHOLD, ClassThresholds
from firmware_gen.tflite.metadata import ModelMetadata, write_metadata
from firmware_gen.tflite.reader import read_tflite
from firmware_gen.tflite.writer import write_tflite
from qat import api
from qat.runs.directory import RunDirectory
from tests.support.color_classifier import COLOR_LABELS, build_color_tflite, write_color_images
from tests.support.color_runs import write_color_run, write_noisy_color_images
from tests.support.commands import run_command
from tests.support.fast_training import reduce_final_steps
from tests.support.firmware import build_firmware, edit_before_building
from tests.support.html import ParsedPage
from tests.support.images import write_images
from tests.support.paths import FIXTURES_DIRECTORY
from tests.support.tiny_network import TINY_RECIPE


def read_json(path):
    return json.loads(path.read_text())


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.fixture(scope="module")
def threshold_run(tmp_path_factory):
    """A run with --min-precision 0.9. Half of the val images that look blue are labeled red."""
    root = tmp_path_factory.mktemp("thresholds")
    for seed, (split, count) in enumerate([("train", 12), ("val", 10), ("test", 6)]):
        write_images(root / "data" / split, ("red", "<green>", "blue"), count, seed=seed)
    for index in range(5):
        (root / f"data/val/blue/{index}.png").rename(root / f"data/val/red/blue{index}.png")
    with pytest.MonkeyPatch.context() as patch:
        reduce_final_steps(patch)
        return api.train(root / "data", out=root / "run", min_precision=0.9, **TINY_RECIPE).folder


@pytest.fixture
def run_copy(threshold_run, tmp_path):
    return shutil.copytree(threshold_run, tmp_path / "run")


def test_training_selects_on_val_and_reports_both_splits(threshold_run):
    metrics, images = read_json(threshold_run / "metrics.json"), read_manifest(threshold_run / "split.json")
    for split, record in (("val", metrics["val"]["thresholds"]), ("test", metrics["thresholds"])):
        label_by_path = {image.path: image.label for image in images if image.split == split}
        accepted = [result for result in api.predict(threshold_run, label_by_path) if result.accepted]
        assert record["coverage"] == len(accepted) / len(label_by_path)
        assert record["precision"] == np.mean([result.label == label_by_path[result.image] for result in accepted])
        assert all(result.probability >= record["classes"][result.label]["threshold"] for result in accepted)
    # Every test image is classified correctly, so a selection on test would reject no blue prediction.
    assert metrics["int8_top1"] == 1
    val_classes = metrics["val"]["thresholds"]["classes"]
    assert val_classes["blue"]["coverage"] <= 0.5
    assert all(row["precision"] is None or row["precision"] >= 0.9 for row in val_classes.values())
    assert api.evaluate(threshold_run)["thresholds"] == metrics["thresholds"]
    assert {"Thresholds for each class", "Precision, val", "Precision, test"} <= ParsedPage(
        threshold_run / "report.html"
    ).texts


def test_command_removes_changes_and_restores_thresholds(threshold_run, run_copy, tmp_path):
    run_command("qat", "thresholds", run_copy, "--remove")
    assert Model.load(run_copy / "model.tflite").thresholds is None
    assert '"thresholds"' not in (run_copy / "metrics.json").read_text() + (run_copy / "report.html").read_text()

    output = run_command("qat", "thresholds", run_copy, "--min-precision", 0.4, "--json", tmp_path / "result.json")
    assert "precision of 40%" in output
    assert read_json(tmp_path / "result.json")["val"]["classes"]["blue"]["coverage"] > 0.5
    assert read_json(run_copy / "settings.json")["recipe"]["min_precision"] == 0.4

    api.set_thresholds(run_copy, 0.9)
    assert (run_copy / "model.tflite").read_bytes() == (threshold_run / "model.tflite").read_bytes()
    assert read_json(run_copy / "metrics.json") == read_json(threshold_run / "metrics.json")
    assert (run_copy / "report.html").read_text().split() == (threshold_run / "report.html").read_text().split()


def test_other_images_exclude_train_and_test_and_are_never_evaluated(threshold_run, run_copy, tmp_path):
    data = write_images(tmp_path / "field", ("red", "blue"), count=6, seed=7)
    for split in ("train", "test"):
        shutil.copy(threshold_run.parent / f"data/{split}/red/0.png", data / f"red/{split}.png")
    result = api.set_thresholds(run_copy, 0.9, data)
    assert (result["val"]["predicted"], result["test"]["predicted"]) == (12, 18)
    assert api.evaluate(run_copy, data)["images"] == 1


@pytest.mark.parametrize("format_version", [1, 2])
def test_thresholds_can_be_added_to_a_run_of_an_earlier_format(format_version, tmp_path):
    run = shutil.copytree(FIXTURES_DIRECTORY / f"format-{format_version}/run", tmp_path / "run")
    data = write_images(tmp_path / "new", count=8, seed=7)
    # Format 1 identifies its missing images by name, so the new images need other names.
    paths = [path.rename(path.with_stem(f"new{path.stem}")) for path in sorted(data.glob("*/*.png"))]
    original_results = [(result.probabilities, result.known) for result in api.predict(run, paths)]
    with pytest.raises(ToolError, match="have moved"):
        api.set_thresholds(run, 0.9)
    val_metrics = api.set_thresholds(run, 0.9, data)["val"]
    results = list(api.predict(run, paths))
    assert [(result.probabilities, result.known) for result in results] == original_results
    assert sum(result.accepted for result in results) == val_metrics["accepted"] > 0


def test_invalid_requests_change_no_file(threshold_run, run_copy, tmp_path):
    original_files = read_files(run_copy)
    assert "either --min-precision" in run_command("qat", "thresholds", run_copy, status=2)
    for arguments, message in [
        ((run_copy, 90), "at most 1"),
        ((run_copy, 0.9, threshold_run.parent / "data/test"), "train or test images"),
        (("tomato", 0.9), "not modified"),
        ((shutil.copy(run_copy / "model.tflite", tmp_path), 0.9), "not a run"),
    ]:
        with pytest.raises(ToolError, match=message):
            api.set_thresholds(*arguments)
    for name in ("model.tflite", "metrics.json", "seen.json", "report.html"):
        output = run_command("qat", "thresholds", run_copy, "--remove", "--json", run_copy / name, status=2)
        assert "would overwrite" in output
    run_command("qat", "thresholds", run_copy, "--remove", "--json", tmp_path / "model.tflite/result.json", status=2)
    assert read_files(run_copy) == original_files


@pytest.mark.parametrize("rename_count", [2, 6])
def test_next_command_restores_a_run_after_a_killed_update(run_copy, rename_count, monkeypatch):
    original_files, rename_path = read_files(run_copy), atomic_replace._rename_path
    remaining_renames = iter(range(rename_count))

    def rename_until_killed(source, target):
        if next(remaining_renames, None) is None:
            raise KeyboardInterrupt
        rename_path(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(atomic_replace, "_rename_path", rename_until_killed)
        patch.setattr(atomic_replace, "roll_back_replacement", lambda directory: None)
        api.set_thresholds(run_copy, None)
    assert read_files(run_copy) != original_files
    api.set_thresholds(run_copy, 0.9)
    assert read_files(run_copy).keys() == original_files.keys()
    assert (run_copy / "model.tflite").read_bytes() == original_files["model.tflite"]


def test_removal_leaves_a_run_without_thresholds_unchanged(tmp_path):
    run = shutil.copytree(FIXTURES_DIRECTORY / "format-2/run", tmp_path / "run")
    original_files = read_files(run)
    api.set_thresholds(run, None)
    assert read_files(run) == original_files


def write_finished_color_run(directory, data, **options):
    write_record(write_color_run(directory, data, **options) / "metrics.json", {})
    return directory


def move_to_splits(data, splits):
    """Move each image N.png of `data` into the directory of `splits[N]`."""
    for path in sorted(data.glob("*/*.png")):
        (directory := data / splits[int(path.stem)] / path.parent.name).mkdir(parents=True, exist_ok=True)
        path.move_into(directory)
    for label in COLOR_LABELS:
        (data / label).rmdir()
    return data


def test_moved_test_images_are_found_in_the_train_split(tmp_path):
    data = write_noisy_color_images(tmp_path / "data")
    run = write_finished_color_run(tmp_path / "run", data)
    result = api.set_thresholds(run, 0.9, move_to_splits(data, ["train"] * 3 + ["val"] + ["train"] * 2))
    assert (result["val"]["predicted"], result["test"]["predicted"]) == (3, 6)


def test_copies_of_the_test_images_of_other_data_are_excluded(tmp_path):
    run = write_finished_color_run(tmp_path / "run", write_noisy_color_images(tmp_path / "data"))
    data = move_to_splits(write_noisy_color_images(tmp_path / "field", seed=1), ["val"] * 4 + ["test"] * 2)
    shutil.copy(data / "test/red/4.png", data / "val/red/duplicate.png")
    (data / "val/blue/0.png").rename(data / "val/blue/5_flipped.png")
    assert api.set_thresholds(run, 0.9, data)["val"]["predicted"] == 11
    assert api.evaluate(run, data)["images"] == 6
    with pytest.raises(ToolError, match="is a test split"):
        api.set_thresholds(run, 0.9, data / "test")


def test_quantized_run_uses_the_splits_of_its_calibration_dataset(tmp_path):
    # As in a run of `qat quantize`, the leakage index has every image outside the dataset's test split.
    data = write_noisy_color_images(tmp_path / "data")
    run = RunDirectory(write_finished_color_run(tmp_path / "run", data, splits=["train", "test"] * 2 + [None] * 2))
    run.manifest.unlink()
    run.write_settings(replace(run.settings, data=(), calibration=(str(data),)))
    original_metrics = read_json(run.metrics)
    result = api.set_thresholds(run.directory, 0.9, move_to_splits(data, ["train"] + ["val"] * 3 + ["test"] * 2))
    assert (result["val"]["predicted"], result["test"]["predicted"]) == (9, 6)
    api.set_thresholds(run.directory, None)
    assert read_json(run.metrics).keys() == {*original_metrics, "tflite_bytes"}


@pytest.fixture
def color_case(tmp_path):
    """A model, a dataset, its image paths and their expected accepted flags. Two thresholds tie with an image."""
    graph = read_tflite(build_color_tflite())
    write_metadata(graph, ModelMetadata(COLOR_LABELS))
    graph.input.scales, graph.input.zero_points = np.float32([1 / 128]), np.int64([0])
    graph.outputs[0].scales, graph.outputs[0].zero_points = graph.input.scales, graph.input.zero_points
    model, data = Model(write_tflite(graph)), write_color_images(tmp_path / "data", count=4)
    paths = [path for label in COLOR_LABELS for path in sorted((data / label).iterdir())]
    tie = model.postprocess(run_graph(model.graph, model.encode_pixels(model.load_image(paths[1]))))
    thresholds = tie.fixed_point_probability, tie.fixed_point_probability + 1, UNREACHABLE_THRESHOLD
    expected = [bool(int(flag)) for flag in "0111" + "0011" + "0000"]
    return model.replace_thresholds(ClassThresholds(0.9, thresholds, (5, 5, 0))), data, paths, expected


def test_every_interface_applies_the_same_thresholds(color_case, tmp_path):
    model, data, paths, expected = color_case
    firmware = build_firmware(model, "host", tmp_path)
    assert [result.accepted for result in api.predict(firmware.folder, paths)] == expected
    with firmware_api.open_device(firmware) as device:
        assert [device.classify(path).accepted for path in paths] == expected
        verdict = device.verify(data, limit=6)
    assert verdict.passed, verdict.checks
    assert verdict.figures["thresholds"] == api.evaluate(firmware.folder, data)["thresholds"]
    assert verdict.figures["thresholds"]["accepted"] == sum(expected)

    images = [np.asarray(Image.open(path)) for path in paths]
    stream = b"".join(b"P6 8 8 255 " + image.tobytes() for image in images)
    lines = subprocess.check_output([firmware.binary, "--json", "-"], input=stream).splitlines()
    assert [json.loads(line)["accepted"] for line in lines] == expected
    lines = subprocess.check_output([firmware.binary, "-"], input=stream).splitlines()
    assert [line.split(b"\t")[5] for line in lines] == [b"accepted" if flag else b"rejected" for flag in expected]

    spec = importlib.util.spec_from_file_location("model", firmware.folder / "python/model.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert [module.classify(image).accepted for image in images] == expected
    assert len(module.classify(images[0])) == 5  # Programs unpack the tuple.
    assert str(module.classify(images[0])).startswith("uncertain, nearest to red")


def test_verify_fails_a_device_that_rejects_a_tie(color_case, tmp_path, monkeypatch):
    model, data, paths, _ = color_case
    edit_before_building(monkeypatch, "include/decision.h", lambda text: text.replace("< API(thr", "<= API(thr"))
    verdict = firmware_api.verify(build_firmware(model, "host", tmp_path), data)
    assert verdict.figures["mismatched_inputs"] == [str(paths[1])]
    assert not verdict.passed


def test_firmware_that_ignores_thresholds_is_rejected(color_case, tmp_path, monkeypatch):
    model, data, *_ = color_case
    edit_before_building(monkeypatch, "harness/harness.c", lambda text: text.replace("VERSION 3", "VERSION 2"))
    with pytest.raises(ToolError, match="ignores the model's thresholds"):
        firmware_api.verify(build_firmware(model, "host", tmp_path), data)
