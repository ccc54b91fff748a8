"""A firmware directory stores the budget and any failure of the training run that produced the firmware's model.

The budget is the latency and flash limits. A run has failed if its metrics.json lists "problems".
`firmware_gen` reports the budget and the failure, and `firmware_gen verify` checks the budget.
"""

import json
import shutil

import pytest

from firmware_gen import api
from firmware_gen.project.source_run import SourceRun, read_source_run
from firmware_gen.storage.files import write_record
from firmware_gen.storage.model_files import ModelFiles
from firmware_gen.utils.errors import DamagedFileError
from tests.support.commands import run_command
from tests.support.firmware import write_board_file
from tests.support.small_models import build_small_model

BOARD = "mps2-an386"


def write_run(directory, board=BOARD, problems=(), **recipe):
    write_record(directory / "settings.json", {"recipe": recipe, "board": board})
    write_record(directory / "metrics.json", {"problems": list(problems)})
    (directory / "model.tflite").write_bytes(build_small_model().content)
    return directory


def run_checks(firmware, **limits):
    return {check.name: check for check in api.verify(firmware, limit=1, limits=api.Limits(**limits)).checks}


@pytest.fixture(scope="module")
def failed_build(tmp_path_factory):
    """The firmware for a failed training run, and the output of `firmware_gen`. The run is deleted after the build."""
    root = tmp_path_factory.mktemp("failed")
    run = write_run(root / "run", problems=["It always predicts <b>."], max_flash=1024, max_latency_ms=0.001)
    output = run_command("firmware_gen", "--board", BOARD, "--model", run, "--out", root / "firmware")
    shutil.rmtree(run)
    return api.Firmware(root / "firmware"), output


def test_building_a_failed_run_reports_the_failure_and_the_budget(failed_build):
    _, output = failed_build
    assert "FAILED. It always predicts <b>." in output
    assert "over the limit of 1,024 bytes (the run's budget)" in output
    assert "over the limit of 0.001 ms (the run's budget)" in output


def test_verify_fails_a_firmware_that_exceeds_the_budget(failed_build, tmp_path):
    firmware, _ = failed_build
    json_path = tmp_path / "result.json"
    output = run_command("firmware_gen", "verify", firmware.folder, "--limit", 1, "--json", json_path, status=1)
    result = json.loads(json_path.read_text())
    assert [check["name"] for check in result["checks"] if check["passed"] is False] == ["latency", "flash"]
    assert result["budget"] == {"board": BOARD, "max_flash_bytes": 1024, "max_latency_ms": 0.001}
    assert "It always predicts <b>." in output
    assert "It always predicts &lt;b&gt;." in firmware.verification_page.read_text()


def test_explicit_limits_replace_the_budget_and_are_inclusive(failed_build):
    firmware, _ = failed_build
    for excess_bytes, expected in ((0, True), (1, False)):
        checks = run_checks(firmware, max_flash_bytes=firmware.report.flash_bytes - excess_bytes, max_latency_ms=1000)
        assert (checks["flash"].passed, checks["latency"].passed) == (expected, True)


def test_budget_for_another_board_is_stored_but_not_checked(failed_build, tmp_path):
    firmware, _ = failed_build
    checks = run_checks(api.generate("host", firmware.folder, out=tmp_path / "firmware"))
    for name in ("flash", "latency"):
        assert checks[name].passed is None
        assert f"it is for {BOARD}, not host" in checks[name].detail


def test_budget_for_a_board_file_is_checked_against_measured_latency(tmp_path):
    board = write_board_file(tmp_path, 'extends = "host"')
    run = write_run(tmp_path / "run", board, max_flash=2**30, max_latency_ms=1e-9)
    checks = run_checks(api.generate(board, run, out=tmp_path / "firmware"))
    assert (checks["flash"].passed, checks["latency"].passed) == (True, False)


def test_files_of_other_models_and_programs_are_ignored(tmp_path):
    run = write_run(tmp_path, problems=["Failed."], max_flash=1024)
    assert read_source_run(ModelFiles(run, "other.tflite")) == SourceRun()
    (run / "settings.json").write_text('{"theme": "dark"}')
    (run / "metrics.json").write_text("[0.9]")
    assert read_source_run(ModelFiles(run)) == SourceRun()


@pytest.mark.parametrize("name", ["settings.json", "metrics.json"])
def test_truncated_run_record_is_rejected(name, tmp_path):
    path = write_run(tmp_path, problems=["Failed."], max_flash=1024) / name
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(DamagedFileError, match=f"{name} is not valid JSON"):
        read_source_run(ModelFiles(tmp_path))
