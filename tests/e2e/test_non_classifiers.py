"""No interface reports a class for a model whose first output is not a vector of class scores."""

import json
import runpy
import subprocess

import numpy as np
import pytest
from PIL import Image

from firmware_gen import api
from firmware_gen.backends.native.host_engine import HostEngine
from firmware_gen.model.model import Model
from firmware_gen.targets.catalog import load_board
from firmware_gen.tflite.graph import Graph, Operator, make_activation
from firmware_gen.tflite.writer import write_tflite
from firmware_gen.utils.errors import InputError
from qat import api as qat_api
from tests.support.commands import run_command
from tests.support.fake_sensors import build_sketches
from tests.support.firmware import build_firmware, edit_before_building
from tests.support.images import write_images
from tests.support.paths import require_programs
from tests.support.random_graphs import RandomGraphBuilder


def build_softmax_model(*shapes):
    """Return a model that applies a softmax to its input of `shapes[0]`, and reshapes it to each later shape."""
    builder, source = RandomGraphBuilder(0, extreme=False), make_activation("image", shapes[0], 1 / 128, 0)
    output = make_activation("probabilities", source.shape, 1 / 256, -128)
    builder.operators.append(Operator("SOFTMAX", [source], [output], {"beta": 1.0}))
    for shape in shapes[1:]:
        output = builder.add_reshape(output, shape)
    return Model(write_tflite(Graph(source, [output], builder.operators)))


@pytest.fixture(scope="module")
def fomo_model():
    """A model with class scores for each grid cell, like Edge Impulse's FOMO detector."""
    return build_softmax_model((1, 12, 12, 3))


@pytest.fixture(scope="module")
def firmware(fomo_model, tmp_path_factory):
    return build_firmware(fomo_model, "host", tmp_path_factory.mktemp("fomo"))


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), count=2)


@pytest.mark.parametrize(
    ("shapes", "class_count"),
    [
        ([(1, 12, 12, 3)], 0),
        ([(1, 12, 12, 3), (1, 432)], 0),
        ([(1, 12, 12, 1)], 0),
        ([(1, 20, 7)], 0),
        ([(1, 7)], 7),
        ([(1, 1, 1, 7)], 7),
        ([(1, 1, 1, 7), (7,)], 7),
    ],
)
def test_only_a_vector_of_scores_has_classes(shapes, class_count):
    assert build_softmax_model(*shapes).postprocessor.class_count == class_count


def test_c_api_reports_no_class_and_still_runs_the_model(fomo_model, firmware):
    library, scores = HostEngine(fomo_model)._library, np.zeros(432, np.int8)
    pixels = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    assert library.model_classify(pixels.ctypes, scores.ctypes) == 0
    assert (library.model_best_class(), library.model_probability(0)) == (-1, -1)
    assert scores.any()
    assert "#define MODEL_CLASSES" not in (firmware.folder / "include/model.h").read_text()


def test_executable_and_python_module_report_no_class(firmware, tmp_path):
    Image.new("RGB", (20, 20), "red").save(tmp_path / "image.ppm")
    result = json.loads(subprocess.check_output([firmware.binary, "--json", tmp_path / "image.ppm"]))
    assert (result["class"], result["probability"], len(result["scores"])) == (None, None, 432)
    module_result = runpy.run_path(firmware.folder / "python/model.py")["classify"](Image.open(tmp_path / "image.ppm"))
    assert (module_result.index, module_result.label) == (None, None)
    assert module_result.scores.tolist() == result["scores"] and "not a classifier" in str(module_result)


@require_programs("gcc", "g++")
def test_arduino_sketch_reports_no_class(fomo_model, tmp_path):
    board = load_board("nano33ble").model_copy(update={"isa": "portable", "timing": None})
    (sketch,) = build_sketches(build_firmware(fomo_model, board, tmp_path), tmp_path, "CameraOV7670")
    (tmp_path / "frames").write_bytes(bytes(176 * 144 * 2))
    with subprocess.Popen([sketch, tmp_path / "frames"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.read().startswith(b"Not a classifier: decode model_output(0).")


def test_run_and_verify_report_only_raw_outputs(firmware, image_directory, tmp_path):
    options = "--input", image_directory / "red/0.png", "--json", tmp_path / "run.json"
    assert "Class" not in run_command("firmware_gen", "run", firmware.folder, *options)
    result = json.loads((tmp_path / "run.json").read_text())
    assert (result["class"], result["probability"], len(result["output"])) == (None, None, 432)
    verdict = api.verify(firmware, image_directory)
    (accuracy,) = [check for check in verdict.checks if check.name == "accuracy"]
    assert verdict.passed and accuracy.passed is None and "not a classifier" in accuracy.detail


def test_firmware_from_an_earlier_release_that_reports_a_class_passes_verify(fomo_model, tmp_path, monkeypatch):
    edit_before_building(
        monkeypatch,
        "include/decision.h",
        lambda source: source.replace("(void) { return -1; }", "(void) { return 7; }"),
    )
    assert api.verify(build_firmware(fomo_model, "host", tmp_path), limit=2).passed


def test_features_that_need_classes_are_rejected(firmware, image_directory, tmp_path):
    (labels := tmp_path / "labels.txt").write_text("red\ngreen\nblue")
    for operation in (
        lambda: qat_api.evaluate(firmware.tflite, image_directory),
        lambda: list(qat_api.predict(firmware.tflite, image_directory / "red/0.png")),
        lambda: api.verify(firmware, image_directory, limits=api.Limits(min_accuracy_percent=50)),
        lambda: api.verify(firmware, image_directory, labels=labels),
    ):
        with pytest.raises(InputError, match=r"needs a classifier.*\[1, 12, 12, 3\]"):
            operation()
