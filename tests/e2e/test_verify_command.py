"""The `verify`, `run` and `profile` commands."""

import json
import re
import shutil
import subprocess
import time
from xml.etree import ElementTree

import numpy as np
import pytest

from firmware_gen import api
from firmware_gen.harness.connect import connect_device
from firmware_gen.harness.diagnosis import find_first_differing_layer
from firmware_gen.harness.samples import Sample
from tests.support.commands import run_command, start_command
from tests.support.firmware import build_firmware, get_small_firmware
from tests.support.firmware_faults import copy_firmware, corrupt_weights
from tests.support.images import write_images
from tests.support.oracle import run_tflm_reference
from tests.support.paths import require_programs
from tests.support.small_models import build_small_model


@pytest.fixture(scope="module")
def trained_firmware(trained_run, tmp_path_factory):
    return build_firmware(trained_run, "host", tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def run_metrics(trained_run):
    return json.loads((trained_run / "metrics.json").read_text())


@pytest.fixture
def host_firmware(tmp_path, tmp_path_factory):
    return copy_firmware(get_small_firmware("host", tmp_path_factory), tmp_path)


@pytest.fixture
def emulated_firmware(tmp_path, tmp_path_factory):
    return copy_firmware(get_small_firmware("mps2-an386", tmp_path_factory), tmp_path)


def test_verify_reproduces_the_accuracy_of_the_training_run(trained_firmware, run_metrics, tmp_path):
    options = "--json", tmp_path / "result.json", "--junit", tmp_path / "result.xml"
    assert "PASSED" in run_command("firmware_gen", "verify", trained_firmware.folder, *options)
    (suite,) = ElementTree.parse(tmp_path / "result.xml").getroot()
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("5", "0", "2")
    assert "Confusion matrix" in trained_firmware.verification_page.read_text()
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["passed"], result["mismatches"], result["images"]) == (True, 0, run_metrics["images"])
    assert (result["device_top1"], result["float_top1"]) == (run_metrics["int8_top1"], run_metrics["float_top1"])
    assert 0 < result["microseconds"]["median"] <= result["microseconds"]["p95"] <= result["microseconds"]["worst"]
    assert result["float_host_milliseconds"] > 0


def test_accuracy_is_measured_on_all_images_despite_limit(trained_firmware, run_metrics):
    """`limit` applies only to the device. The remaining images are classified on the host."""
    result = api.verify(trained_firmware, limit=3).figures
    assert (result["images"], result["accuracy_images"]) == (3, run_metrics["images"])
    assert (result["device_top1"], result["float_top1"]) == (run_metrics["int8_top1"], run_metrics["float_top1"])


def test_swapped_labels_fail_despite_a_small_limit(trained_firmware, trained_run, tmp_path):
    records = json.loads((trained_run / "split.json").read_text())["photos"]
    for wrong_label, true_label in (("3", "8"), ("8", "3")):
        (tmp_path / wrong_label).mkdir()
        paths = [record["path"] for record in records if (record["label"], record["split"]) == (true_label, "test")]
        for path in paths[:10]:
            shutil.copy(trained_run / path, tmp_path / wrong_label)
    options = "--data", tmp_path, "--limit", 2, "--min-accuracy", 50
    output = run_command("firmware_gen", "verify", trained_firmware.folder, *options, status=1)
    assert "no better than the majority-class baseline" in output
    assert "under --min-accuracy" in output


def test_layer_checksums_match_the_reference_and_cover_most_layers(trained_firmware):
    with connect_device(trained_firmware) as device:
        assert find_first_differing_layer(trained_firmware, device, Sample(0))[0] is None
    layers = trained_firmware.report.layers
    # `traced_spans` lists the byte ranges of a layer's output that the device checksums.
    assert sum(bool(layer["traced_spans"]) for layer in layers) > 0.85 * len(layers)


@pytest.mark.parametrize(
    ("layer_name", "thread_count"), [("affix9.transformer.1.feed_forward.4", 1), ("block7.project.0", 2)]
)
def test_first_differing_layer_is_identified(layer_name, thread_count, trained_firmware, trained_run, tmp_path):
    if thread_count == 1:
        firmware = copy_firmware(trained_firmware, tmp_path)
    else:
        firmware = build_firmware(trained_run, "host", tmp_path, threads=thread_count)
    corrupt_weights(firmware, layer_name, lambda weights: [127] * 8 + weights[8:].tolist())
    assert api.verify(firmware, limit=10).figures["first_differing_layer"] == layer_name


def test_one_flipped_weight_bit_fails_and_names_the_layer(emulated_firmware):
    layer_name = emulated_firmware.report.layers[1]["name"]
    corrupt_weights(emulated_firmware, layer_name, lambda weights: [weights[0] ^ 64, *weights[1:]])
    output = run_command("firmware_gen", "verify", emulated_firmware.folder, "--limit", 10, status=1)
    assert re.search(rf"FAIL +bytes +[1-9].*first layer that differs is {layer_name} \(convolution\)\n", output)


def test_device_that_runs_another_model_is_rejected(emulated_firmware):
    emulated_firmware.tflite.write_bytes(build_small_model(seed=1).content)
    assert "runs another model" in run_command("firmware_gen", "verify", emulated_firmware.folder, status=1)


def test_accuracy_is_not_checked_without_images(host_firmware):
    assert re.search(r"accuracy +not checked", run_command("firmware_gen", "verify", host_firmware.folder))


def test_verify_that_ends_in_an_error_replaces_earlier_reports(host_firmware, tmp_path):
    json_path, junit_path = tmp_path / "result.json", tmp_path / "result.xml"
    command = "firmware_gen", "verify", host_firmware.folder, "--json", json_path, "--junit", junit_path
    run_command(*command, "--limit", 1)
    assert host_firmware.verification_page.exists()
    run_command(*command, "--data", write_images(tmp_path / "images", ("purple",), count=1), status=2)
    assert json.loads(json_path.read_text())["passed"] is False
    assert "no class named purple" in ElementTree.parse(junit_path).find(".//error").get("message")
    assert not host_firmware.verification_page.exists()


def test_run_accepts_an_image_or_a_tensor_and_its_instruction_count_matches_profile(tmp_path, tmp_path_factory):
    firmware = get_small_firmware("mps2-an505", tmp_path_factory)
    image_path, tensor_path = write_images(tmp_path / "images", count=1) / "red/0.png", tmp_path / "input.bin"
    model = firmware.model
    input_values = model.encode_pixels(model.load_image(image_path))
    tensor_path.write_bytes(input_values.tobytes())
    expected = np.frombuffer(run_tflm_reference(model, [input_values])[0], np.int8)
    for input_path in (image_path, tensor_path):
        run_command("firmware_gen", "run", firmware.folder, "--input", input_path, "--json", tmp_path / "run.json")
        result = json.loads((tmp_path / "run.json").read_text())
        assert (result["output"], result["label"]) == (expected.tolist(), model.labels[expected.argmax()])
    run_command("firmware_gen", "profile", firmware.folder, "--json", tmp_path / "profile.json")
    profile = json.loads((tmp_path / "profile.json").read_text())
    assert [layer["kernel"] for layer in profile["layers"]] == ["input", "convolution", "pointwise"]
    assert profile["instructions"] == pytest.approx(result["instructions"], rel=0.05)


def test_run_rejects_a_tensor_of_the_wrong_size(host_firmware, tmp_path):
    (tensor_path := tmp_path / "input.bin").write_bytes(b"short")
    assert "has 5 bytes" in run_command("firmware_gen", "run", host_firmware.folder, "--input", tensor_path, status=2)


@require_programs("pgrep")
def test_emulator_exits_when_the_command_is_killed(emulated_firmware, tmp_path):
    def wait_for_emulator(should_run):
        deadline, pgrep_command = time.monotonic() + 30, ["pgrep", "-f", f"qemu.*{emulated_firmware.binary}"]
        while (subprocess.run(pgrep_command, capture_output=True).returncode == 0) != should_run:
            assert time.monotonic() < deadline
            time.sleep(0.05)

    options = "--limit", 10_000, "--transport", "uart"
    process = start_command("firmware_gen", "verify", emulated_firmware.folder, *options, log_path=tmp_path / "log.txt")
    try:
        wait_for_emulator(should_run=True)
    finally:
        process.kill()
        process.join()
    wait_for_emulator(should_run=False)
