"""For images sent over the serial link, each kind of board gives outputs that are bit-exact with TFLite Micro."""

import pytest

from firmware_gen.harness.connect import LinkOptions, connect_device
from firmware_gen.harness.samples import SampleSelection, select_samples
from firmware_gen.project import generate
from tests.support.firmware import build_firmware
from tests.support.oracle import run_tflm_reference

IMAGE_COUNT = 100
# A Cortex-M board is tested over two transports. QEMU's UART is slow, so it carries only 10 images (one per class).
CORTEX_M_IMAGE_COUNTS = {"semihosting": IMAGE_COUNT, "uart": 10}


@pytest.mark.parametrize("board", ["host", "rpi4", "mps2-an386", "mps2-an500"])
def test_outputs_match_tflm(board, trained_run, tmp_path, monkeypatch):
    # The latency estimate is slow, and does not affect the binary.
    monkeypatch.setattr(generate, "estimate_latency", lambda *_arguments: None)
    firmware = build_firmware(trained_run, board, tmp_path)
    samples = select_samples(firmware, SampleSelection(limit=IMAGE_COUNT)).device_samples
    inputs, images = zip(*(sample.load(firmware.model) for sample in samples), strict=True)
    expected_outputs = run_tflm_reference(firmware.model, inputs)
    assert len(set(expected_outputs)) == IMAGE_COUNT
    image_count_by_transport = CORTEX_M_IMAGE_COUNTS if board.startswith("mps2") else {None: IMAGE_COUNT}
    for transport, image_count in image_count_by_transport.items():
        with connect_device(firmware, options=LinkOptions(transport=transport)) as device:
            outputs = [device.infer(pixels, as_pixels=True).output for pixels in images[:image_count]]
        assert outputs == expected_outputs[:image_count]
