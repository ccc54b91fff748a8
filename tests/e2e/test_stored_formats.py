"""Checks that training runs, pretrained backbones and firmware directories of every released format version still open.

The fixtures of each format were written by the release that introduced that format. They were trained on a copy of
fixtures/images at /data/photos, so their stored paths start with /data/. The run of format 3 has a non-square,
letterboxed input and class thresholds.
"""

import json
import os
import shutil
import sys

import pytest

import firmware_gen.api as firmware_api
from firmware_gen.targets.catalog import load_board
from qat import api
from qat.runs.directory import RunDirectory
from qat.runs.weights import load_tensors
from tests.support.images import write_images
from tests.support.paths import FIXTURES_DIRECTORY

for_each_format = pytest.mark.parametrize("format_version", [1, 2, 3])


def assert_same_convolution_weights(expected_path, actual_path):
    (expected, _), (actual, _) = load_tensors(expected_path), load_tensors(actual_path)
    convolution_names = [name for name, tensor in expected.items() if tensor.ndim == 4]
    assert convolution_names
    assert all(actual[name].equal(expected[name]) for name in convolution_names)


@pytest.fixture
def stored_directory(tmp_path, format_version):
    """A writable copy of the fixtures of `format_version`, with the stored paths updated."""
    directory = shutil.copytree(FIXTURES_DIRECTORY / f"format-{format_version}", tmp_path / "stored")
    shutil.copytree(FIXTURES_DIRECTORY / "images", directory / "photos")
    for json_path in directory.glob("*/*.json"):
        json_path.write_text(json_path.read_text().replace('"/data/', f'"{directory.as_posix()}/'))
    for name in ("model.tflite", "float.onnx"):
        shutil.copy(directory / "run" / name, directory / "firmware")
    return directory


@for_each_format
def test_stored_run_is_compared_with_its_firmware_on_held_out_images(stored_directory):
    expected = json.loads((stored_directory / "run/metrics.json").read_text())
    record = api.compare(
        stored_directory / "run", stored_directory / "firmware", stored_directory / "photos", board="none"
    )
    assert (record["images"], record["b"]["int8_top1"]) == (expected["images"], expected["int8_top1"])


@for_each_format
def test_stored_run_loads_and_reproduces_its_metrics(stored_directory, format_version):
    run_path = stored_directory / "run"
    settings, expected = (json.loads((run_path / name).read_text()) for name in ("settings.json", "metrics.json"))
    if format_version == 1:
        # Loading adds two later settings: the probabilities of camera corruptions and of background replacement.
        settings["recipe"]["augmentation"] |= {"camera": 0, "backgrounds": 0.5}
    assert settings["recipe"].items() <= RunDirectory(run_path).settings.recipe.model_dump(mode="json").items()
    assert len(load_tensors(run_path / "quantized.safetensors")[1]["history"]) == 2
    actual = api.evaluate(run_path, html=stored_directory / "page.html")
    assert all(actual[key] == expected[key] for key in ("images", "float_top1", "int8_top1", "confusion"))
    assert "Training curves" in (stored_directory / "page.html").read_text()
    (prediction,) = api.predict(run_path, stored_directory / "photos/red/0.png")
    # `known` means in-distribution. It is None for format 1, which has no out-of-distribution head.
    assert (prediction.label, prediction.known) == ("red", {1: None, 2: True, 3: True}[format_version])
    assert api.train(out=run_path, resume=True).metrics["int8_top1"] == expected["int8_top1"]


@for_each_format
@pytest.mark.usefixtures("fast_training")
def test_stored_run_can_initialize_a_new_run(stored_directory, format_version):
    data = write_images(stored_directory / "new", count=8, seed=7)
    new_run = api.train(data, init=stored_directory / "run", epochs=0, qat_epochs=0, out=stored_directory / "child")
    assert_same_convolution_weights(stored_directory / "run/float.safetensors", new_run.folder / "float.safetensors")
    # The stored run of format 2 confuses two of the three classes.
    assert new_run.metrics["int8_top1"] == {1: 1, 2: 2 / 3, 3: 1}[format_version]
    assert RunDirectory(new_run.folder).settings.recipe.augmentation.camera > 0


@pytest.mark.parametrize("format_version", [2])
@pytest.mark.usefixtures("fast_training")
def test_stored_backbone_can_initialize_a_new_run(stored_directory):
    backbone_path, output_directory = stored_directory / "backbone", stored_directory / "child"
    api.train(stored_directory / "photos", init=backbone_path, size=32, epochs=0, qat_epochs=0, out=output_directory)
    assert_same_convolution_weights(backbone_path / "backbone.safetensors", output_directory / "float.safetensors")


@for_each_format
def test_firmware_directory_verifies_and_can_be_regenerated(stored_directory, format_version, capsys):
    stored = firmware_api.Firmware(stored_directory / "firmware")
    excluded_keys = {"sources", "tested", "timing", "description"}
    assert stored.board.model_dump(exclude=excluded_keys) == load_board("mps2-an386").model_dump(exclude=excluded_keys)
    rebuilt = firmware_api.generate("mps2-an386", stored_directory / "run", out=stored_directory / "new")
    assert [layer["name"] for layer in stored.report.layers] == [layer["name"] for layer in rebuilt.report.layers]
    shutil.copy(rebuilt.binary, stored.binary)
    verdict = firmware_api.verify(stored, stored_directory / "photos")
    assert (verdict.passed, verdict.figures["images"]) == (True, 3)
    if format_version == 1:
        assert "only its own test images are evaluated" in capsys.readouterr().out
    assert firmware_api.verify(firmware_api.generate("host", stored_directory / "run", out=stored.directory)).passed


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such a directory name")
def test_weights_load_from_a_directory_whose_name_is_not_utf_8(tmp_path):
    directory = shutil.copytree(FIXTURES_DIRECTORY / "format-1/run", tmp_path / os.fsdecode(b"caf\xe9"))
    assert load_tensors(directory / "float.safetensors")[1]["labels"] == ["blue", "green", "red"]
