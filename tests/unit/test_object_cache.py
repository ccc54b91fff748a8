"""The tests' cache of compiled C objects must never return an object that was built from other code."""

import subprocess

import pytest

from tests.support.object_cache import CACHE_VARIABLE
from tests.support.paths import require_programs

pytestmark = require_programs("gcc")


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    for name in ("cache", "project"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    (tmp_path / "project/main.c").write_text('#include "outer.h"\nint value = VALUE;\n')
    (tmp_path / "project/outer.h").write_text('#include "inner.h"\n')
    return tmp_path / "project"


def compile_object(project_directory, *flags):
    subprocess.run(["gcc", *flags, "-c", "main.c", "-o", "main.o"], cwd=project_directory, check=True)
    return (project_directory / "main.o").read_bytes()


def test_identical_compilation_returns_the_cached_object(project_directory, tmp_path):
    (project_directory / "inner.h").write_text("#define VALUE 1\n")
    compile_object(project_directory)
    (cached_path,) = (tmp_path / "cache").iterdir()
    cached_path.write_bytes(b"cached")
    assert compile_object(project_directory) == b"cached"
    assert compile_object(project_directory, "-O1") != b"cached"


@pytest.mark.parametrize("is_outside_project", [False, True])
def test_changed_header_causes_recompilation(project_directory, tmp_path, is_outside_project):
    header_path = (tmp_path if is_outside_project else project_directory) / "inner.h"
    flags = [f"-I{tmp_path}"] if is_outside_project else []
    header_path.write_text("#define VALUE 1\n")
    first_object = compile_object(project_directory, *flags)
    header_path.write_text("#define VALUE 2\n")
    assert compile_object(project_directory, *flags) != first_object
