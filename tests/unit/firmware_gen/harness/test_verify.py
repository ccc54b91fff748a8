"""`firmware_gen verify` detects faulty firmware, and enforces the user's accuracy and latency limits."""

import numpy as np
import pytest
from PIL import Image

from firmware_gen import api
from firmware_gen.compiler.ir import elementwise
from firmware_gen.model.model import Model
from firmware_gen.utils.errors import InputError
from tests.support.color_classifier import COLOR_LABELS, build_color_tflite, write_color_images, write_color_onnx
from tests.support.commands import run_command
from tests.support.firmware import build_firmware, edit_before_building, get_small_firmware
from tests.support.small_models import build_small_model


def list_failed_checks(verdict):
    """Return the names of the failed checks in `verdict`, which is a result of `api.verify`."""
    return [check.name for check in verdict.checks if check.passed is False]


def test_compiler_bug_causes_mismatches(tmp_path, monkeypatch):
    logistic = elementwise.UNARY_FUNCTIONS["LOGISTIC"]
    monkeypatch.setitem(
        elementwise.UNARY_FUNCTIONS, "LOGISTIC", lambda operator, values: logistic(operator, values) + 1
    )
    verdict = api.verify(build_firmware(build_small_model(), "host", tmp_path), limit=10)
    assert not verdict.passed
    assert verdict.figures["mismatches"] > 0


def test_firmware_that_computes_wrong_probabilities_fails_verify(tmp_path, monkeypatch):
    edit_before_building(monkeypatch, "include/decision.h", lambda source: source.replace("total / 2", "total * 2"))
    assert not api.verify(build_firmware(build_small_model(), "host", tmp_path), limit=2).passed


def test_clock_that_does_not_advance_fails_the_verify_and_profile_commands(tmp_path, monkeypatch):
    edit_before_building(monkeypatch, "harness/harness.c", lambda source: source.replace("port_clock()", "0"))
    firmware = build_firmware(build_small_model(), "host", tmp_path)
    assert list_failed_checks(api.verify(firmware, limit=2, limits=api.Limits(max_latency_ms=100))) == ["latency"]
    assert "clock did not advance" in run_command("firmware_gen", "profile", firmware.folder, status=1)


def test_accuracy_drop_fails_unless_max_drop_allows_it(tmp_path):
    firmware = build_firmware(Model(build_color_tflite()), "host", tmp_path, labels=COLOR_LABELS)
    image_directory = write_color_images(tmp_path / "images")
    # The device misclassifies these images as green. The float model has a higher weight for red, so it predicts red.
    for level in range(150, 156):
        Image.new("RGB", (8, 8), (level, level + 5, 60)).save(image_directory / f"red/ambiguous-{level}.png")
    float_model = write_color_onnx(tmp_path / "net.onnx", np.diag([1.1, 1, 1]))
    verdict = api.verify(firmware, image_directory, float_model=float_model)
    assert list_failed_checks(verdict) == ["accuracy"]
    assert verdict.figures["accuracy_drop"] == 0.2
    assert api.verify(firmware, image_directory, float_model=float_model, limits=api.Limits(max_drop_points=30)).passed


def test_unavailable_accuracy_metrics_are_null(tmp_path_factory, tmp_path):
    firmware = get_small_firmware("host", tmp_path_factory)
    # The "constant" keys refer to a baseline that always predicts the most frequent class.
    device_keys = "device_top1", "constant_top1", "beats_constant"
    float_keys = "float_top1", "accuracy_drop", "accuracy_drop_interval", "float_host_milliseconds"
    without_images = api.verify(firmware, limit=2).as_json()
    assert without_images["accuracy_images"] == 0
    assert all(without_images[key] is None for key in device_keys + float_keys)
    without_float_model = api.verify(firmware, write_color_images(tmp_path / "images"), limit=2).as_json()
    assert (without_float_model["accuracy_images"], without_float_model["constant_top1"]) == (24, 1 / 3)
    assert all(without_float_model[key] is None for key in float_keys)


def test_instruction_limit_is_inclusive(tmp_path_factory):
    firmware = get_small_firmware("mps2-an386", tmp_path_factory)
    worst_count = api.verify(firmware, limit=2).figures["instructions"]["worst"]
    assert api.verify(firmware, limit=2, limits=api.Limits(max_instructions=worst_count)).passed
    assert not api.verify(firmware, limit=2, limits=api.Limits(max_instructions=worst_count - 1)).passed


def test_device_that_measures_time_accepts_a_latency_limit_and_rejects_an_instruction_limit(tmp_path_factory):
    firmware = get_small_firmware("host", tmp_path_factory)
    assert api.verify(firmware, limit=2, limits=api.Limits(max_latency_ms=10_000)).passed
    assert not api.verify(firmware, limit=2, limits=api.Limits(max_latency_ms=1e-6)).passed
    with pytest.raises(InputError, match="measures time"):
        api.verify(firmware, limit=2, limits=api.Limits(max_instructions=5))
