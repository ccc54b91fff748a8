"""Asserts that the outputs of the generated C code are bit-exact with those of TensorFlow Lite Micro (TFLM)."""

from firmware_gen.backends.native.host_engine import HostEngine
from firmware_gen.harness.connect import LinkOptions, connect_device
from tests.support.oracle import describe_output_mismatches, run_tflm_reference
from tests.support.paths import require_programs

needs_cross_gcc = require_programs("arm-none-eabi-gcc", "aarch64-linux-gnu-gcc", "arm-linux-gnueabihf-gcc")


def assert_firmware_matches_tflm(firmware, inputs):
    """Run `firmware` on `inputs`. Check the outputs and predictions, and that less than half of the stack is used."""
    model = firmware.model
    # Semihosting is much faster than an emulated UART.
    with connect_device(firmware, options=LinkOptions(transport="semihosting")) as device:
        for values, expected in zip(inputs, run_tflm_reference(model, inputs), strict=True):
            result = device.infer(values.tobytes())
            assert describe_output_mismatches(model, expected, result.output) == []
            assert result.prediction == model.postprocess(expected)
            assert result.stack_bytes < firmware.report.stack_bytes / 2


def assert_host_engine_matches_tflm(model, inputs, options=None):
    """Compile `model` for the host with the `BuildOptions` in `options`, and check its outputs for `inputs`."""
    engine = HostEngine(model, options)
    for values, expected in zip(inputs, run_tflm_reference(model, inputs), strict=True):
        assert describe_output_mismatches(model, expected, engine.run(values)) == []
