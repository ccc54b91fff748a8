"""QEMU and the latency estimator's CPU emulator work when `ulimit -v` or a batch scheduler limits the address space."""

import subprocess
import sys

import psutil
import pytest

from firmware_gen import api
from firmware_gen.backends.native.backend import compile_for_board
from firmware_gen.backends.options import BuildOptions
from firmware_gen.estimation.cycles import emulator
from firmware_gen.estimation.latency import estimate_latency
from firmware_gen.project.firmware import Firmware
from tests.support.commands import build_command_line
from tests.support.firmware import get_small_firmware
from tests.support.paths import require_programs

MIB = 2**20
# Creates and drops 20 emulators, whose translation buffers total 1.25 GiB. Only 256 MiB of address space is free, and
# automatic garbage collection is off.
CREATE_EMULATORS_SCRIPT = """
import gc, resource, sys, pathlib, psutil
from firmware_gen.estimation.cycles.emulator import Emulator

gc.disable()
limit_bytes = psutil.Process().memory_info().vms + 256 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))
for _ in range(20):
    Emulator(pathlib.Path(sys.argv[1]), "cortex-m4")
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="measures Linux's virtual address space")


@pytest.fixture
def firmware(tmp_path_factory):
    return get_small_firmware("mps2-an386", tmp_path_factory)


@require_programs("prlimit")
def test_generate_estimates_latency_in_2_gib_of_address_space(firmware, tmp_path):
    arguments = "--board", "mps2-an386", "--model", firmware.folder / "model.tflite", "--out", tmp_path / "output"
    command = ["prlimit", f"--as={2048 * MIB}", *build_command_line("firmware_gen", *arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert Firmware(tmp_path / "output").report.estimated_cycles == firmware.report.estimated_cycles > 0


def test_unreferenced_emulators_do_not_exhaust_the_address_space(firmware):
    command = [sys.executable, "-c", CREATE_EMULATORS_SCRIPT, firmware.binary]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_allocation_failure_skips_the_estimate_and_names_the_cause(firmware, monkeypatch, capsys):
    plan = compile_for_board(firmware.model, firmware.board, BuildOptions())
    monkeypatch.setattr(emulator, "CORE_OVERHEAD_BYTES", 2**60)
    assert estimate_latency(firmware.binary, plan, firmware.board, "model") is None
    assert "address space" in "".join(capsys.readouterr())


def test_qemu_reserves_less_than_1_gib_of_address_space(firmware):
    with api.open_device(firmware):
        (qemu,) = [child for child in psutil.Process().children() if child.name() == "qemu-system-arm"]
        assert qemu.memory_info().vms < 1024 * MIB
