"""`firmware_gen --board`, as users run it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from firmware_gen import cli
from tests.support.commands import run_command
from tests.support.firmware import build_firmware, skip_compilation, write_board_file
from tests.support.small_models import build_small_model

IMPORT_EVERY_MODULE = """
import firmware_gen, importlib, pkgutil, sys
for module in pkgutil.walk_packages(firmware_gen.__path__, "firmware_gen."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
assert "firmware_gen.harness.verify" in sys.modules and not {"torch", "qat"} & set(sys.modules)
"""


@pytest.mark.skipif(
    "TFLM_DIR" not in os.environ, reason="set TFLM_DIR to a tflite-micro built for Cortex-M7 and AArch64"
)
@pytest.mark.parametrize("board", ["mps2-an500", "rpi4"])
def test_tflm_engine_passes_verify(board, trained_run, tmp_path):
    run_command("firmware_gen", "--board", board, "--model", trained_run, "--engine", "tflm", "--out", tmp_path / "out")
    assert "PASSED" in run_command("firmware_gen", "verify", tmp_path / "out", "--limit", 10)


def test_default_model_is_the_bundled_example_without_a_training_run(tmp_path, monkeypatch):
    skip_compilation(monkeypatch)
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(cli.app, ["--board", "host"])
    assert result.exit_code == 0, result.output
    assert "using 'tomato'" in result.output
    assert (tmp_path / "firmware/tomato-host/report.json").is_file()


def test_defaults_are_the_newest_run_and_the_newest_firmware(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        skip_compilation(patch)
        build_firmware(build_small_model(), "host", tmp_path / "firmware")
    (run_directory := tmp_path / "runs/latest").mkdir(parents=True)
    shutil.copyfile(tmp_path / "firmware/source.tflite", run_directory / "model.tflite")
    (run_directory / "metrics.json").write_text('{"format": 2}')
    output = run_command("firmware_gen", "--board", "netduinoplus2", cwd=tmp_path)
    report = json.loads((tmp_path / "firmware/latest-netduinoplus2/report.json").read_text())
    assert "runs/latest" in output
    assert f"{report['ram_bytes']:,} bytes of 131,072" in output
    assert f"{report['flash_bytes']:,} bytes of 1,048,576" in output
    assert "netduinoplus2, emulated" in run_command("firmware_gen", "verify", "--limit", 2, cwd=tmp_path)


def test_model_that_does_not_fit_leaves_the_existing_firmware_unchanged(tmp_path):
    board = write_board_file(tmp_path, 'extends = "netduinoplus2"\nflash = { origin = 0x08000000, size = "64K" }')
    firmware = build_firmware(build_small_model(), board, tmp_path)
    original_binary = firmware.binary.read_bytes()
    (tmp_path / "large.tflite").write_bytes(build_small_model(labels=list(map(str, range(30)))).content)
    options = "--board", board, "--model", tmp_path / "large.tflite", "--out", firmware.directory
    output = run_command("firmware_gen", *options, status=2)
    assert "bytes of flash and has 65,536" in output
    assert "bytes short" in output
    assert firmware.binary.read_bytes() == original_binary


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--board", "pi4"], "rpi4"),
        (["--board", "host", "--model", "nowhere"], "not a run directory"),
        (["--board", "host", "--ram", "lots"], "not a size"),
        (["--board", "host", "--name", "a-b"], "C identifier"),
        (["--board", "host", "--name", "engine"], "a header or a module"),
        (["--board", "host", "--name", "copy"], "a header or a module"),
        (["--board", "teensy41", "--name", "binary"], "a header or a module"),
        (["--board", "mps2-an386", "--threads", "2"], "--threads"),
        (["--board", "rpi4", "--engine", "tflm", "--tflm-dir", "."], "tflite-micro"),
        (["verify"], "no firmware"),
    ],
)
def test_invalid_arguments_are_reported_and_write_nothing(arguments, expected_message, tmp_path):
    assert expected_message in run_command("firmware_gen", *arguments, status=2, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_firmware_gen_imports_neither_pytorch_nor_qat():
    subprocess.run([sys.executable, "-c", IMPORT_EVERY_MODULE], check=True)
