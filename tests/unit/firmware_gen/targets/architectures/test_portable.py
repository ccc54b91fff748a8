"""The `portable` board: a C99 library for any processor."""

import subprocess

import pytest

from firmware_gen import api
from firmware_gen.harness.flash import flash_firmware
from firmware_gen.utils.errors import DoesNotFitError, InputError
from tests.support.firmware import build_firmware
from tests.support.oracle import run_tflm_reference
from tests.support.paths import require_programs
from tests.support.random_graphs import build_random_model, generate_test_inputs
from tests.support.small_models import build_small_model

# Undefining __GNUC__ makes the source take the code paths for a compiler without GNU extensions.
STRICT_C99_COMMAND = "gcc", "-std=c99", "-pedantic-errors", "-ffreestanding", "-U__GNUC__"


@require_programs("gcc")
def test_library_is_strict_c99_and_bit_exact_with_tflm(tmp_path):
    firmware = build_firmware(build_random_model(7), "portable", tmp_path)
    inputs = generate_test_inputs(firmware.model, 1)
    with api.open_device(firmware) as device:
        outputs = [b"".join(output.tobytes() for output in device.run(values).outputs) for values in inputs]
    assert outputs == run_tflm_reference(firmware.model, inputs)
    assert firmware.report.binary is None
    for source in firmware.directory.glob("library/src/*.c"):
        preprocessed = subprocess.check_output([*STRICT_C99_COMMAND, "-E", "-P", source], text=True)
        assert not any(word in preprocessed for word in ("__attribute__", "__asm", "__builtin_clz", "#pragma"))
        subprocess.run([*STRICT_C99_COMMAND, "-Wall", "-Werror", "-fsyntax-only", source], check=True)
    with pytest.raises(InputError, match="your own project"):
        flash_firmware(firmware)


def test_library_passes_verify_and_its_ram_limit_is_enforced(tmp_path):
    firmware = build_firmware(build_small_model(), "portable", tmp_path)
    report = firmware.report
    assert api.verify(firmware, limit=2).passed
    assert 0 < report.ram_bytes - report.arena_bytes - report.stack_bytes < 64
    with pytest.raises(DoesNotFitError, match="bytes of RAM"):
        build_firmware(build_small_model(), "portable", tmp_path, ram=report.stack_bytes + 64)
