"""Every `qat` command rejects invalid options without importing PyTorch."""

import shlex
import subprocess
import sys

import pytest

from qat.runs.directory import RunDirectory, RunSettings
from qat.runs.recipe import Recipe

# Runs `qat` in a new interpreter, and prints whether it imported PyTorch.
PROBE_SCRIPT = """
import atexit, sys
from qat.cli import main
atexit.register(lambda: print("torch" in sys.modules))
main()
"""


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("train --size 120", "must be a multiple of 32"),
        ("train --init tomato --size 120", "must be a multiple of 32"),
        ("train --model timm/resnet18 --data missing", "missing does not exist"),
        ("train --board missing", "no board named"),
        ("train --recipe missing", "neither a file nor a preset"),
        ("train --model missing", "no network named"),
        ("train --init missing", "not a run directory"),
        ("train --max-flash 100K", "need a --board"),
        ("train --out run", "holds an unfinished run"),
        ("train --out run --resume --bits 4", "cannot change bits"),
        ("pretrain", "needs --data"),
        ("pretrain --data run --size 120", "must be a multiple of 32"),
        ("eval tomato --data missing --html report.html", "missing does not exist"),
        ("predict missing run/settings.json", "not a run directory"),
        ("data missing", "missing does not exist"),
        ("audit missing", "missing does not exist"),
        ("models --classes 1", "--classes"),
    ],
)
def test_invalid_option_is_rejected_without_importing_torch(arguments, expected_error, tmp_path):
    RunDirectory(tmp_path / "run").write_settings(RunSettings(Recipe(), (), None, {}))
    command = [sys.executable, "-c", PROBE_SCRIPT, *shlex.split(arguments)]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert expected_error in process.stderr
    assert (process.returncode, process.stdout.strip()) == (2, "False")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
