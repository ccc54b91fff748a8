"""Hardware-in-the-loop tests. To run them on a real board: pytest THIS_FILE --board BOARD --port auto --flash.

The `device` fixture comes from firmware_gen's pytest plugin. Without --port, it runs the firmware in an emulator.
"""

import pytest

from firmware_gen.harness.samples import SampleSelection, generate_random_input, select_samples
from firmware_gen.utils.errors import InputError
from tests.support.commands import run_command
from tests.support.fake_serial_port import FakeSerialPort
from tests.support.firmware import get_small_firmware
from tests.support.oracle import run_tflm_reference

USER_TEST = """
def test_verify(device):
    print(device.description)
    assert device.verify(limit=2).passed
"""


@pytest.fixture(scope="module")
def device_board():
    return "nucleo-f446re"


@pytest.fixture(scope="module")
def device_model(trained_run):
    return trained_run


def test_device_passes_verify(device):
    verdict = device.verify(limit=50)
    assert verdict.passed, verdict.checks
    assert verdict.figures["device_top1"] > 0.8


def test_outputs_match_tflm(device):
    model = device.firmware.model
    inputs = [generate_random_input(model, seed) for seed in range(5)]
    outputs = [b"".join(output.tobytes() for output in device.run(values).outputs) for values in inputs]
    assert outputs == run_tflm_reference(model, inputs)


def test_tensor_of_the_wrong_type_is_rejected(device):
    with pytest.raises(InputError, match="uint8"):
        device.run(generate_random_input(device.firmware.model, 0).view("uint8"))


def test_device_reports_the_label_of_its_predicted_class(device):
    samples = select_samples(device.firmware, SampleSelection(limit=10)).device_samples
    predictions = [device.classify(sample.source.path) for sample in samples]
    assert all(prediction.label == device.firmware.model.labels[prediction.index] for prediction in predictions)


def test_plugin_runs_user_tests_on_the_given_boards_and_port(tmp_path, tmp_path_factory):
    (tmp_path / "test_user.py").write_text(USER_TEST)
    firmware = get_small_firmware("host", tmp_path_factory)
    command = "pytest", "-s", "test_user.py", "--model", firmware.tflite
    output = run_command(*command, "--board", "host", "--board", "pico2", cwd=tmp_path)
    assert "2 passed" in output
    assert "cortex-m33" in output
    with FakeSerialPort(firmware, tmp_path / "port") as serial_port:
        assert "1 passed" in run_command(*command, "--board", "host", "--port", serial_port.port, cwd=tmp_path)
    assert serial_port.transferred_bytes > 2 * firmware.model.input.nbytes
