"""The commands work in a light install, which has only the packages of firmware_gen/requirements.txt."""

import json
import os
import re
import subprocess
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.commands import build_command_line
from tests.support.paths import PROJECT_DIRECTORY


def resolve_dependencies(requirement_lines):
    """Return the names of the distributions that `requirement_lines` install, including transitive dependencies."""
    pending, names = list(map(Requirement, requirement_lines)), set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        if name not in names and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            names.add(name)
            pending += map(Requirement, metadata.requires(name) or ())
    return names


def list_modules_outside_light_install():
    lines = (PROJECT_DIRECTORY / "firmware_gen/requirements.txt").read_text().splitlines()
    light_distributions = resolve_dependencies(line for line in lines if not line.startswith("#")) | {"qat-firmware"}
    return [
        module
        for module, distributions in metadata.packages_distributions().items()
        if light_distributions.isdisjoint(map(canonicalize_name, distributions))
    ]


def test_firmware_is_built_and_verified_without_training_dependencies(trained_run, tmp_path):
    hidden_modules = list_modules_outside_light_install()
    assert {"torch", "brevitas", "sklearn", "matplotlib"} <= set(hidden_modules)
    # Importing a module whose entry in sys.modules is None raises ModuleNotFoundError.
    site_code = f"import sys\nsys.modules.update(dict.fromkeys({json.dumps(hidden_modules)}))"
    (tmp_path / "sitecustomize.py").write_text(site_code)
    # Two images per class are enough to run each command.
    for path in trained_run.glob("digits/*/00[01]?.png"):
        (class_directory := tmp_path / "sample" / path.parent.name).mkdir(parents=True, exist_ok=True)
        path.copy_into(class_directory)

    def run_light_command(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = build_command_line(*arguments)
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    for arguments in (
        ("firmware_gen", "--board", "mps2-an386", "--model", trained_run),
        ("firmware_gen", "verify", "--limit", 2, "--data", trained_run / "digits"),
        ("qat", "data", "sample"),
        ("qat", "eval", trained_run),
        ("qat", "compare", trained_run, trained_run, "--board", "none", "--html", "comparison.html"),
        ("qat", "predict", trained_run, trained_run / "digits/0/0000.png"),
    ):
        process = run_light_command(*arguments)
        assert process.returncode == 0, process.stderr
    process = run_light_command("qat", "train")
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    # pip is among the hidden modules, so the error message suggests installing with uv.
    assert re.search(r"`uv pip install --python .+ \.`", process.stderr)
