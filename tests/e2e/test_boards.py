"""Tests the shipped microcontroller boards, and the custom board example in docs/boards.md, in emulators."""

import json

import pytest
from elftools.elf.elffile import ELFFile
from typer.testing import CliRunner

from firmware_gen import api, cli
from firmware_gen.estimation import board_fit
from firmware_gen.harness.connect import LinkOptions
from firmware_gen.harness.samples import generate_random_input
from firmware_gen.targets.catalog import list_board_names
from firmware_gen.utils.errors import DoesNotFitError
from tests.support.firmware import build_firmware, get_small_firmware, write_board_file
from tests.support.oracle import run_tflm_reference
from tests.support.paths import get_documented_code, require_programs
from tests.support.small_models import build_small_model

NUCLEO_BOARDS = ["nucleo-f446re", "nucleo-h743zi", "nucleo-l4r5zi"]
# The boards whose firmware is linked by a vendor SDK (the Pico SDK or Arduino).
SDK_BOARDS = ["pico", "pico2", "nano33ble", "teensy41", "nicla-vision"]


@pytest.mark.parametrize("board", NUCLEO_BOARDS + SDK_BOARDS)
def test_verify_without_a_serial_port_runs_in_qemu_with_the_boards_ram_size(board, tmp_path_factory):
    firmware = get_small_firmware(board, tmp_path_factory)
    result = api.verify(firmware, limit=3)
    assert (result.passed, result.figures["emulated"]) == (True, True)
    assert "engine, emulated on QEMU" in result.figures["device"]
    # `arena_origin` is set only if the tensor arena is in a separate RAM bank.
    extra_bank_bytes = firmware.report.arena_bytes if firmware.report.arena_origin else 0
    linker_script = (firmware.directory / "emulated/linker.ld").read_text()
    assert f"LENGTH = {firmware.board.ram.size + extra_bank_bytes}" in linker_script


def test_nucleo_vector_table_is_at_the_start_of_flash(tmp_path_factory):
    with get_small_firmware("nucleo-f446re", tmp_path_factory).binary.open("rb") as file:
        assert ELFFile(file).get_section_by_name(".vectors")["sh_addr"] == 0x08000000


def test_model_too_large_for_an_sdk_board_is_rejected_and_listed_as_not_fitting(tmp_path, monkeypatch):
    large_model = build_small_model(shape=(1, 20, 20, 3), labels=list(map(str, range(100))))
    with pytest.raises(DoesNotFitError, match=r"does not fit nano33ble.*flash"):
        build_firmware(large_model, "nano33ble", tmp_path)
    # Estimating this model's latency on every board would take 20 seconds, and the fit does not depend on it.
    monkeypatch.setattr(board_fit, "estimate_latency_by_board", lambda _model, _boards: {})
    options = "--model", str(tmp_path / "source.tflite"), "--json", str(tmp_path / "boards.json")
    result = CliRunner().invoke(cli.app, ["boards", *options])
    assert result.exit_code == 0, result.output
    fits = {row["name"]: row["fits"] for row in json.loads((tmp_path / "boards.json").read_text())}
    assert (list(fits), fits["nano33ble"], fits["rpi4"]) == (list_board_names(), "no", "yes")
    assert "No board has been run on hardware" in result.output


@require_programs("renode")
@pytest.mark.parametrize("board", NUCLEO_BOARDS)
def test_nucleo_binary_is_bit_exact_with_tflm_in_renode(board, trained_run, tmp_path):
    firmware = build_firmware(trained_run, board, tmp_path)
    inputs = [generate_random_input(firmware.model, seed) for seed in range(3)]
    with api.open_device(firmware, link=LinkOptions(renode=True)) as device:
        results = [device.run(values) for values in inputs]
    assert [result.outputs[0].tobytes() for result in results] == run_tflm_reference(firmware.model, inputs)
    assert results[0].unit == "instructions"


def test_documented_custom_board_builds_and_passes_verify(tmp_path):
    board = write_board_file(tmp_path, get_documented_code("boards.md", "my_port.c"))
    (tmp_path / "my_port.c").write_text(get_documented_code("boards.md", "port_clock_rate"))
    firmware = build_firmware(build_small_model(), board, tmp_path)
    assert firmware.binary != firmware.emulated_binary
    assert api.verify(firmware, limit=2).passed
