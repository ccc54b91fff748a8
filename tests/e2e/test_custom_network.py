"""Trains and deploys the custom network that docs/networks.md shows."""

import json

import pytest

from qat import api
from tests.support.commands import run_command
from tests.support.fast_training import FAST_QAT
from tests.support.images import write_images
from tests.support.paths import get_documented_code


@pytest.fixture
def module_path(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(get_documented_code("networks.md", "class Small"))
    return path


@pytest.mark.usefixtures("module_path")
def test_documented_network_passes_verify(tmp_path):
    run_command(FAST_QAT, "train", "--model", "mine:Small", "--size", 16, "--out", "run", cwd=tmp_path)
    run_command("firmware_gen", "--board", "mps2-an386", "--model", "run", cwd=tmp_path)
    run_command("firmware_gen", "verify", "--json", "result.json", cwd=tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["passed"], result["mismatches"]) == (True, 0)
    assert result["device_top1"] > 0.9


@pytest.mark.usefixtures("fast_training")
def test_custom_module_of_a_saved_run_is_not_imported_without_the_model_option(module_path, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    api.train(
        write_images(tmp_path / "images"), model="mine:Small", size=16, epochs=1, qat_epochs=0, out=tmp_path / "run"
    )
    module_path.write_text("open('imported', 'w').close()")
    run_command("qat", "eval", "run", "--html", "page.html", cwd=tmp_path)
    assert "name it with --model" in run_command("qat", "train", "--init", "run", status=2, cwd=tmp_path)
    assert not (tmp_path / "imported").exists()
