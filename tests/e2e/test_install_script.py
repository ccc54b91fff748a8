"""Tests scripts/install with fake python3 and uv programs, which simulate a system without the required Python."""

import shutil
import subprocess
import tomllib

import pytest
from packaging.specifiers import SpecifierSet

from tests.support.paths import PROJECT_DIRECTORY

PYTHON_VERSION = (PROJECT_DIRECTORY / ".python-version").read_text().strip()
SHELL_PROGRAMS = "bash", "cp", "dirname", "find", "ln", "mkdir", "mktemp", "rm", "touch"
# Like a pyenv shim, this python3 fails in a directory whose .python-version names a missing interpreter.
FAKE_PYTHON3 = """
[[ ! -e .python-version ]] || exit 1
[[ $3 != install ]] || { mkdir bin; cp "$FAKES/uv" bin; }
"""
FAKE_UV = """
echo "$*" >> "$FAKES/uv.log"
[[ $1 == venv ]] || exit 0
[[ -z $OFFLINE ]] || exit 1
mkdir -p .venv/bin
cp "$FAKES/uv" "$FAKES/pip" .venv/bin
"""


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{shutil.which('bash')}\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def run_install(tmp_path):
    shutil.copytree(PROJECT_DIRECTORY / "scripts", tmp_path / "project/scripts")
    shutil.copy(PROJECT_DIRECTORY / ".python-version", tmp_path / "project")
    for name, body in {"bin/python3": FAKE_PYTHON3, "uv": FAKE_UV, "pip": ""}.items():
        write_script(tmp_path / name, body)
    for program in SHELL_PROGRAMS:
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))

    def run_script(*extras, **variables):
        environment = {"PATH": str(tmp_path / "bin"), "FAKES": str(tmp_path), "TMPDIR": str(tmp_path)} | variables
        arguments = [tmp_path / "project/scripts/install", *extras]
        return subprocess.run(arguments, env=environment, capture_output=True, text=True)

    return run_script


def test_requires_python_allows_only_the_supported_version():
    specifier = SpecifierSet(
        tomllib.loads((PROJECT_DIRECTORY / "pyproject.toml").read_text())["project"]["requires-python"]
    )
    assert list(specifier.filter(f"3.{minor}" for minor in range(10, 20))) == [PYTHON_VERSION]


@pytest.mark.parametrize(("extras", "expected_requirement"), [((), "."), (("timm", "teacher"), ".[timm,teacher]")])
def test_install_gets_missing_python_through_uv(extras, expected_requirement, run_install, tmp_path):
    process = run_install(*extras)
    assert process.returncode == 0, process.stderr
    venv_arguments, install_arguments = (tmp_path / "uv.log").read_text().splitlines()
    assert f"--python {PYTHON_VERSION} " in venv_arguments and "--seed" in venv_arguments
    assert install_arguments.endswith(f"--editable {expected_requirement}")
    assert not any(tmp_path.glob("tmp.*"))


def test_install_reports_failed_python_download(run_install):
    process = run_install(OFFLINE="1")
    assert process.returncode == 2 and f"Could not get Python {PYTHON_VERSION}" in process.stderr


def test_install_rejects_venv_of_another_python_version_without_deleting_it(run_install, tmp_path):
    write_script(python := tmp_path / "project/.venv/bin/python", "echo 3.99")
    process = run_install()
    assert process.returncode == 2 and ".venv uses Python 3.99" in process.stderr and python.exists()
