"""The latency estimate as users see it: in `verify`, in `profile`, and in estimates made before a build."""

import json
import shutil

import pytest

from firmware_gen import api
from firmware_gen.cli.profile import profile_firmware
from firmware_gen.compiler.ir.program import RoundingMode
from firmware_gen.estimation.board_latency import estimate_latency_by_board
from firmware_gen.harness.reports import write_verification_page
from firmware_gen.project.dry_run import dry_run_build_allowing_flash_overflow
from firmware_gen.targets.board import MemoryRegion
from firmware_gen.targets.catalog import load_board
from firmware_gen.utils.errors import InputError
from tests.support.convolution_graphs import ConvolutionGraphBuilder
from tests.support.firmware import build_firmware
from tests.support.small_models import build_small_model


@pytest.fixture(scope="module")
def firmware(tmp_path_factory):
    """A firmware with a non-default symbol prefix (`name`), which the latency estimator must use to find symbols."""
    return build_firmware(build_small_model(), "mps2-an500", tmp_path_factory.mktemp("firmware"), name="leaf")


def load_board_with_flash_size(name, flash_bytes):
    board = load_board(name)
    return board.model_copy(update={"flash": MemoryRegion(origin=board.flash.origin, size=flash_bytes)})


def test_verify_on_an_emulator_checks_the_estimate_against_the_latency_limit(firmware, tmp_path):
    estimated_ms = firmware.report.estimated_ms
    assert api.verify(firmware, limit=1, limits=api.Limits(max_latency_ms=1.01 * estimated_ms)).passed
    limits = api.Limits(max_latency_ms=0.99 * estimated_ms, max_instructions=10**9)
    verdict = api.verify(firmware, limit=1, limits=limits)
    (failed_check,) = [check for check in verdict.checks if check.passed is False]
    assert "the estimate is checked" in failed_check.detail
    assert verdict.as_json()["estimated_ms"] == estimated_ms
    write_verification_page(tmp_path / "page.html", firmware, verdict)
    assert "ms on the board, estimated" in (tmp_path / "page.html").read_text()


def test_board_without_timing_has_no_estimate_and_rejects_a_latency_limit(tmp_path):
    board = load_board("mps2-an500").model_copy(update={"timing": None})
    firmware = build_firmware(build_small_model(), board, tmp_path)
    assert firmware.report.estimated_ms is firmware.report.estimated_cycles is None
    with pytest.raises(InputError, match="has no `timing`"):
        api.verify(firmware, limit=1, limits=api.Limits(max_latency_ms=5))


def test_profile_sorts_layers_by_estimated_latency_without_qemu(firmware, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "which", lambda _name: None)
    profile_firmware(firmware.folder, json_path=tmp_path / "profile.json")
    layers, output = json.loads((tmp_path / "profile.json").read_text())["layers"], capsys.readouterr().out
    assert sum(layer["estimated_ms"] for layer in layers) == pytest.approx(firmware.report.estimated_ms)
    sorted_layers = sorted(layers, key=lambda layer: -layer["estimated_ms"])
    printed_names = [line.split()[0] for line in output.splitlines()[1 : 1 + len(layers)]]
    assert printed_names == [layer["name"] for layer in sorted_layers]
    assert sorted_layers != layers
    assert "qemu-system-arm is not installed" in output


def test_estimates_before_a_build_match_the_built_firmware(firmware):
    expected_ms = firmware.report.estimated_ms
    report = dry_run_build_allowing_flash_overflow(firmware.model, load_board_with_flash_size("mps2-an500", 1024))
    assert report.estimated_ms == pytest.approx(expected_ms, rel=0.01)
    boards = [load_board(name) for name in ("mps2-an500", "rpi4", "mps3-an547")]
    estimates = estimate_latency_by_board(firmware.model, boards)
    milliseconds_by_board = {name: estimate["estimated_ms"] for name, estimate in estimates.items()}
    assert milliseconds_by_board == {"mps2-an500": pytest.approx(expected_ms, rel=0.02)}


def test_dry_run_selects_kernel_variants_for_the_real_flash_size():
    builder = ConvolutionGraphBuilder(0, (1, 16, 16, 32))
    builder.add_convolution(builder.input, 32, RoundingMode.ROUND_TWICE, kernel_size=3)
    small_flash_report, large_flash_report = (
        dry_run_build_allowing_flash_overflow(builder.build_model(), load_board_with_flash_size("mps2-an386", size))
        for size in (48 * 1024, 2**20)
    )
    assert small_flash_report.flash_bytes < large_flash_report.flash_bytes
    assert small_flash_report.estimated_ms > large_flash_report.estimated_ms
