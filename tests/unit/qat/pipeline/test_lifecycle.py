"""Tests how a training run selects and locks its output directory, and replaces a previous run's files there."""

import shutil
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from firmware_gen.utils.errors import InputError
from qat import api
from qat.pipeline.lifecycle import lock_output_directory
from qat.pipeline.request import TrainingRequest
from qat.runs.directory import RunDirectory, RunSettings
from qat.runs.recipe import Recipe


@pytest.fixture
def unfinished_run(tmp_path):
    run = RunDirectory(tmp_path / "run")
    run.write_settings(RunSettings(Recipe(), ("images",), None, {}, board="nucleo-f446re"))
    return run


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def simulate_sigkill_during_overwrite(run, output_directory):
    """Write to `output_directory` the files that a SIGKILL would leave while a new run overwrites `run`.

    They are a copy of the directory of `run`, made just after `stage_replacement` installs the new settings.json.
    """
    rename = Path.rename

    def rename_and_copy(source, target):
        rename(source, target)
        if source.match("new/settings.json"):
            shutil.copytree(run.directory, output_directory)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "rename", rename_and_copy)
        with run.stage_replacement(RunSettings(Recipe(bits=4), ("images",), None, {})):
            pass
    assert RunDirectory(output_directory).settings.recipe.bits == 4


@pytest.mark.parametrize("content", ['{"theme": "dark"}', '{"format": 1}', "[]", "// not JSON"])
@pytest.mark.parametrize("option", ["overwrite", "resume"])
def test_directory_with_an_unrelated_settings_file_is_not_a_run(content, option, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "settings.json").write_text(content)
    with pytest.raises(InputError, match="not a run directory"):
        api.train(out=tmp_path, **{option: True})
    assert (tmp_path / "settings.json").read_text() == content


def test_concurrent_runs_never_share_a_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("qat.runs.directory.datetime", SimpleNamespace(now=lambda: datetime(2027, 1, 1)))
    with ExitStack() as exit_stack:
        directories = [lock_output_directory(TrainingRequest(), RunDirectory, exit_stack).directory for _ in range(3)]
        assert len(set(directories)) == 3
        request = TrainingRequest(output_directory=directories[0].resolve(), overwrite=True)
        with pytest.raises(InputError, match="Another training is writing"):
            lock_output_directory(request, RunDirectory, exit_stack)
    assert not list(Path().iterdir())


def test_resume_rejects_a_different_board(unfinished_run):
    with pytest.raises(InputError, match="cannot change board"):
        api.train(board="pico2", out=unfinished_run.directory, resume=True)


def test_keyboard_interrupt_during_overwrite_restores_the_previous_run(unfinished_run, monkeypatch):
    unfinished_run.float_weights.write_text("weights")
    expected_files = read_files(unfinished_run.directory)
    rename = Path.rename

    def interrupt_before_new_settings(source, target):
        if source.match("new/settings.json"):
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupt_before_new_settings)
    with pytest.raises(KeyboardInterrupt), unfinished_run.stage_replacement(RunSettings(Recipe(bits=4), (), None, {})):
        pass
    assert read_files(unfinished_run.directory) == expected_files


def test_resume_restores_the_previous_run_after_sigkill_during_overwrite(unfinished_run, tmp_path):
    unfinished_run.float_weights.write_text("weights")
    expected_files = read_files(unfinished_run.directory)
    simulate_sigkill_during_overwrite(unfinished_run, tmp_path / "killed")
    with ExitStack() as exit_stack:
        request = TrainingRequest(output_directory=tmp_path / "killed", resume=True)
        assert read_files(lock_output_directory(request, RunDirectory, exit_stack).directory) == expected_files


def test_resume_rejects_a_run_that_was_killed_before_training_began(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulate_sigkill_during_overwrite(RunDirectory(tmp_path / "new"), tmp_path / "runs/killed")
    with ExitStack() as exit_stack, pytest.raises(InputError, match="killed was interrupted before training began"):
        lock_output_directory(TrainingRequest(resume=True), RunDirectory, exit_stack)
