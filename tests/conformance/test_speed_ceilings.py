"""On each instruction set, the shipped model "tomato" is bit-exact with TFLM and stays under an instruction ceiling.

Emulated instruction counts are deterministic, so they detect a slowdown without any timing. Each ceiling is about 2%
above the measured count. Lower the ceiling when a change makes inference faster.
"""

import platform

import pytest

from firmware_gen import api
from firmware_gen.compiler.isa import INSTRUCTION_SETS
from firmware_gen.harness.samples import generate_random_input
from firmware_gen.targets.architectures.host import Host
from firmware_gen.targets.architectures.qemu_user import create_user_mode_command
from firmware_gen.targets.catalog import load_board
from tests.support.firmware import build_firmware
from tests.support.oracle import describe_output_mismatches, run_tflm_reference
from tests.support.paths import require_programs

# For each instruction set, a board and its maximum number of instructions for one inference.
CEILINGS = {
    "portable": ("qemu-m0", 211e6),
    "dsp": ("mps2-an386", 56.9e6),
    "helium": ("mps3-an547", 14.3e6),
    "neon32": ("rpi-armv7", 26.9e6),
    "neon": ("rpi4", 13.5e6),
    "neon_dot": ("rpi5", 7.6e6),
    "avx2": ("host", 20.5e6),
}
X86_MARKS = [
    require_programs("qemu-x86_64"),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="requires an x86-64 host"),
]


@pytest.fixture(autouse=True)
def emulated_haswell_host(monkeypatch):
    """Build the board "host" for a Haswell CPU, and run the executable under QEMU to count the instructions."""

    def create_emulator_command(_self, binary, _transport, work_directory):
        return create_user_mode_command("qemu-x86_64", "max", binary, "an emulated Haswell", work_directory)

    monkeypatch.setattr(Host, "get_target_flags", lambda _self, _compiler: ["-march=haswell"])
    monkeypatch.setattr(Host, "create_emulator_command", create_emulator_command)


# QEMU does not emulate VNNI.
@pytest.mark.parametrize(
    "isa",
    [pytest.param(isa, marks=X86_MARKS if isa == "avx2" else ()) for isa in INSTRUCTION_SETS if "vnni" not in isa],
)
@pytest.mark.usefixtures("disabled_latency_estimate")
def test_tomato_is_bit_exact_within_its_instruction_ceiling(isa, tmp_path):
    board, ceiling = CEILINGS[isa]
    firmware = build_firmware("tomato", load_board(board).model_copy(update={"isa": isa}), tmp_path)
    values = generate_random_input(firmware.model, 0)
    with api.open_device(firmware) as device:
        result = device.run(values)
    (expected,) = run_tflm_reference(firmware.model, [values])
    actual = b"".join(output.tobytes() for output in result.outputs)
    assert describe_output_mismatches(firmware.model, expected, actual) == []
    assert result.unit == "instructions"
    assert 0.9 * ceiling < result.time < ceiling
