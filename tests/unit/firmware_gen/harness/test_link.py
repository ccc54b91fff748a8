"""The serial protocol under bit errors, dropped and duplicated bytes, resets and disconnections."""

import json
import os
import signal
import time
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from serial.tools import list_ports

from firmware_gen import api
from firmware_gen.harness.connect import LinkOptions, connect_device
from firmware_gen.harness.samples import generate_random_input
from firmware_gen.model.model import Model
from firmware_gen.reference.interpreter import run_graph
from firmware_gen.targets.catalog import load_board
from firmware_gen.utils.errors import DeviceError, InputError
from tests.support.color_classifier import COLOR_LABELS, build_color_tflite, write_color_images
from tests.support.commands import run_command, start_command
from tests.support.echo_model import build_echo_tflite
from tests.support.fake_serial_port import FakeSerialPort, inject_once_after, open_pty
from tests.support.firmware import build_firmware
from tests.support.images import write_images
from tests.support.small_models import build_small_model

# Sending one input of this shape takes three protocol frames.
INPUT_SHAPE = (1, 32, 32, 3)
# The keys of the verification result, `Verdict.as_json()`, that depend on the timing and on the quality of the link.
VARIABLE_KEYS = ("microseconds", "float_host_milliseconds", "link", "device", "checks")


def make_usb_board(payload_bytes=1024):
    """Return the host board with a microcontroller's payload size and USB ID."""
    return load_board("host").model_copy(update={"payload_bytes": payload_bytes, "usb_ids": ("0483:374B",)})


@pytest.fixture(scope="module")
def firmware(tmp_path_factory):
    return build_firmware(build_small_model(shape=INPUT_SHAPE), make_usb_board(), tmp_path_factory.mktemp("link"))


@pytest.fixture(scope="module")
def echo_firmware(tmp_path_factory):
    """A firmware whose output equals its input. The output spans three protocol replies, and the last is shorter."""
    model = Model(build_echo_tflite(0, 1, shape=(1, 30, 30, 3)))
    return build_firmware(model, make_usb_board(), tmp_path_factory.mktemp("echo"))


def get_deterministic_results(verdict):
    metrics = {key: value for key, value in verdict.as_json().items() if key not in VARIABLE_KEYS}
    return metrics, [(result.name, result.device_class, result.differing_bytes) for result in verdict.outcomes]


def create_noise_injector(error_rate):
    """Return a hook that corrupts and drops each byte with probability `error_rate`, and duplicates 2% of chunks."""
    rng = np.random.default_rng(0)

    def inject_noise(_serial_port, chunk):
        values = np.frombuffer(chunk, np.uint8)
        bit_flips = (rng.random(len(values)) < error_rate) << rng.integers(8, size=len(values))
        noisy_chunk = (values ^ bit_flips).astype(np.uint8)[rng.random(len(values)) > error_rate].tobytes()
        return noisy_chunk * 2 if rng.random() < 0.02 else noisy_chunk

    return inject_noise


def test_results_are_unchanged_by_bit_errors_stalls_and_resets(firmware, tmp_path):
    inject_noise = create_noise_injector(1e-4)
    image_directory = write_images(tmp_path / "images", firmware.model.labels, count=50)

    def inject_noise_and_resets(serial_port, chunk):
        if serial_port.transferred_bytes > 120_000 * (serial_port.reset_count + 1):
            serial_port.reset_board()
            # Every second reset also stalls the link.
            time.sleep(0.6 * (serial_port.reset_count % 2))
        return inject_noise(serial_port, chunk)

    with (
        FakeSerialPort(firmware, tmp_path / "clean") as clean_port,
        FakeSerialPort(firmware, tmp_path / "noisy", inject_noise_and_resets) as noisy_port,
    ):
        expected = api.verify(firmware, image_directory, ports=str(clean_port.port))
        actual = api.verify(firmware, image_directory, ports=str(noisy_port.port))
    # The accuracy check may fail, because the model has random weights. No other check may fail.
    assert {check.name for check in actual.checks if check.passed is False} <= {"accuracy"}
    assert (actual.figures["images"], actual.figures["accuracy_images"]) == (200, 200)
    assert get_deterministic_results(actual) == get_deterministic_results(expected)
    # "retries" counts retransmitted frames. "restarts" counts inputs that were sent again from their first byte.
    assert actual.figures["link"]["retries"] > 50
    assert noisy_port.reset_count > 4
    assert actual.figures["link"]["restarts"] > 0
    assert clean_port.transferred_bytes < 1.05 * 200 * firmware.model.input.nbytes


def test_high_error_rate_gives_no_wrong_output(tmp_path):
    firmware = build_firmware(build_small_model(), make_usb_board(payload_bytes=32), tmp_path)
    with (
        FakeSerialPort(firmware, tmp_path / "port", create_noise_injector(1e-3)) as serial_port,
        connect_device(firmware, str(serial_port.port)) as device,
    ):
        for seed in range(30):
            input_values = generate_random_input(firmware.model, seed)
            assert device.infer(input_values.tobytes()).output == run_graph(firmware.model.graph, input_values)
    assert device.link.retry_count > 10


def test_output_that_spans_several_replies_is_correct_despite_link_errors(echo_firmware, tmp_path):
    with (
        FakeSerialPort(echo_firmware, tmp_path / "port", create_noise_injector(2e-4)) as serial_port,
        connect_device(echo_firmware, str(serial_port.port)) as device,
    ):
        for seed in range(10):
            content = generate_random_input(echo_firmware.model, seed).tobytes()
            assert device.infer(content).output == content
    assert device.link.retry_count > 5


def test_output_is_not_read_byte_by_byte(echo_firmware, tmp_path):
    content = generate_random_input(echo_firmware.model, 0).tobytes()
    with (
        FakeSerialPort(echo_firmware, tmp_path / "port") as serial_port,
        connect_device(echo_firmware, str(serial_port.port)) as device,
        mock.patch.object(device.link.port, "read", wraps=device.link.port.read) as read_spy,
    ):
        assert device.infer(content).output == content
    assert read_spy.call_count < len(content) / 4


def test_usb_port_is_reopened_after_it_reappears(firmware, tmp_path):
    def reconnect_board(serial_port):
        serial_port.unplug()
        time.sleep(0.5)
        serial_port.plug_in()
        serial_port.reset_board()

    with FakeSerialPort(firmware, tmp_path / "port", inject_once_after(20_000, reconnect_board)) as serial_port:
        assert api.verify(firmware, limit=20, ports=str(serial_port.port)).passed
    assert serial_port.reset_count == 1


def test_unplugged_board_reports_partial_results_and_can_resume(tmp_path):
    model = Model(build_color_tflite(shape=INPUT_SHAPE))
    firmware = build_firmware(model, make_usb_board(), tmp_path, labels=COLOR_LABELS)
    image_directory = write_color_images(tmp_path / "images", count=10)
    # One misclassified image, so that top-1 depends on the stored predictions.
    Image.new("RGB", (8, 8), "green").save(image_directory / "red/120.png")
    port, json_path, junit_path = tmp_path / "port", tmp_path / "result.json", tmp_path / "result.xml"
    command = "firmware_gen", "verify", firmware.folder, "--data", image_directory, "--port", port, "--json", json_path
    with FakeSerialPort(firmware, port, inject_once_after(40_000, FakeSerialPort.unplug)):
        assert "unplugged" in run_command(*command, "--timeout", 3, "--junit", junit_path, status=1)
    partial_result = json.loads(json_path.read_text())
    completed_count = partial_result["images"]
    assert partial_result["passed"] is False and 0 < completed_count < 30
    assert ElementTree.parse(junit_path).find(".//testcase[@name='link']/failure") is not None

    with FakeSerialPort(firmware, port) as serial_port:
        assert f"Resuming after {completed_count} " in run_command(*command, "--resume")
        assert serial_port.transferred_bytes < (31 - completed_count) * 1.05 * firmware.model.input.nbytes
        uninterrupted = api.verify(firmware, image_directory, ports=str(port))
    resumed_result = json.loads(json_path.read_text())
    assert (resumed_result["images"], resumed_result["device_top1"]) == (30, uninterrupted.figures["device_top1"])


def test_run_interrupted_by_sigint_resumes_only_with_the_same_inputs(firmware, tmp_path):
    def interrupt_command(_serial_port):
        os.kill(process.pid, signal.SIGINT)
        time.sleep(1)

    with FakeSerialPort(firmware, tmp_path / "port", inject_once_after(20_000, interrupt_command)) as serial_port:
        command = "firmware_gen", "verify", firmware.folder, "--port", serial_port.port, "--resume"
        process = start_command(*command, "--limit", 25, log_path=tmp_path / "log.txt")
        process.join()
        assert process.exitcode != 0
        assert "a new run starts" in run_command(*command, "--limit", 24)
        assert "Resuming after" in run_command(*command, "--limit", 25)


def test_ports_found_by_usb_id_split_the_inputs_and_tolerate_one_failure(firmware, tmp_path, monkeypatch):
    product_ids = {"one": 0x374B, "two": 0x374B, "other": 0x1234}
    usb_ports = [SimpleNamespace(device=str(tmp_path / name), vid=0x0483, pid=pid) for name, pid in product_ids.items()]
    monkeypatch.setattr(list_ports, "comports", lambda: usb_ports)
    with (
        FakeSerialPort(firmware, tmp_path / "one"),
        FakeSerialPort(firmware, tmp_path / "two", inject_once_after(15_000, FakeSerialPort.unplug)),
    ):
        verdict = api.verify(firmware, limit=40, ports="auto", timeout=2)
    assert len({result.device for result in verdict.outcomes}) == 2
    assert [result.index for result in verdict.outcomes] == list(range(40))
    assert [check.name for check in verdict.checks if check.passed is False] == ["link"]
    del usb_ports[:2]
    with pytest.raises(InputError, match=r"No serial port has.*other \(0483:1234\)"):
        api.verify(firmware, ports="auto")


def test_silent_port_times_out_with_the_likely_cause(firmware):
    start_time = time.monotonic()
    with (
        open_pty() as (_, port),
        pytest.raises(DeviceError, match="No bytes were received"),
        connect_device(firmware, port, LinkOptions(timeout=0.5)),
    ):
        pass
    assert time.monotonic() - start_time < 20


def test_error_names_a_port_that_does_not_exist(firmware, tmp_path):
    with pytest.raises(InputError, match=r"Cannot open .*ttyACM9"), connect_device(firmware, str(tmp_path / "ttyACM9")):
        pass
