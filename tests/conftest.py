import os
import signal
import subprocess

import pytest
from filelock import FileLock

# Several pytest workers run at a time, so each is limited to one core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from tests.support.commands import run_command
from tests.support.object_cache import CACHE_VARIABLE, remove_unused_objects, run_with_object_cache

pytest_plugins = ["tests.support.fast_training"]

# A shell starts background jobs with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_sessionstart(session):
    # This runs only in the controlling process, before the workers use the cache.
    if not hasattr(session.config, "workerinput"):
        remove_unused_objects(session.config.cache.mkdir("objects"))


@pytest.fixture(scope="session")
def session_directory(tmp_path_factory, worker_id):
    """A temporary directory that all pytest workers share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory if worker_id == "master" else base_directory.parent


@pytest.fixture(scope="session", autouse=True)
def configured_caches(session_directory, pytestconfig):
    """Give the product an empty QAT_CACHE, and keep compiled C objects in pytest's cache between sessions."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QAT_CACHE", str(session_directory / "cache"))
        patch.setenv(CACHE_VARIABLE, str(pytestconfig.cache.mkdir("objects")))
        patch.setattr(subprocess, "run", run_with_object_cache)
        yield


@pytest.fixture(scope="session")
def trained_run(session_directory):
    """The directory of a short `qat train` run on the built-in digits, trained once for all workers."""
    run_directory = session_directory / "a digits run"
    with FileLock(f"{run_directory}.lock"):
        if not run_directory.exists():
            options = "--bits", 8, "--size", 32, "--epochs", 6, "--qat-epochs", 1
            assert "built-in" in run_command("qat", "train", *options, "--out", run_directory)
    return run_directory
