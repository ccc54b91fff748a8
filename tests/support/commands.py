"""Runs the `qat` and `firmware_gen` commands in a separate process."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile

from tests.support.object_cache import run_with_object_cache

# These imports take several seconds, so each command is forked from a server process that has already done them.
_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(["qat.api", "qat.pipeline.train", "torch._dynamo", __name__])

# PyTorch creates so many objects that garbage collection at the default rate takes about 8% of the CPU time. This
# setting applies to the pytest workers and to the fork server, because both import this module.
gc.set_threshold(200_000)


def build_command_line(program, *arguments):
    """Return the arguments that start `program` in a new interpreter, for tests of startup, signals and rlimits."""
    return [sys.executable, "-m", program, *map(str, arguments)]


def start_command(program, *arguments, log_path, cwd=None):
    """Start `program` with its stdout and stderr appended to `log_path`, and return its `multiprocessing.Process`."""
    process = _FORK_SERVER.Process(
        target=_run_program, args=(program, [*map(str, arguments)], log_path, cwd, dict(os.environ))
    )
    process.start()
    return process


def run_command(program, *arguments, status=0, cwd=None):
    """Run `program`, assert that it exits with `status` and without a traceback, and return its stdout and stderr."""
    with tempfile.NamedTemporaryFile("r") as log_file:
        process = start_command(program, *arguments, log_path=log_file.name, cwd=cwd)
        try:
            process.join()
        finally:
            process.kill()
        output = log_file.read()
    assert process.exitcode == status, output
    assert "Traceback" not in output
    return output


def _run_program(program, arguments, log_path, cwd, environment):
    log_descriptor = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log_descriptor, stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    os.chdir(cwd or ".")
    sys.argv = [program, *arguments]
    subprocess.run = run_with_object_cache
    runpy.run_module(program, run_name="__main__", alter_sys=True)
