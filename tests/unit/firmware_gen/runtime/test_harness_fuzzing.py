"""Fuzzes the harness, which is the device's protocol parser, under AddressSanitizer and UndefinedBehaviorSanitizer.

A short seeded run is always included. If FUZZ_SECONDS is set and clang is installed, libFuzzer runs too.
"""

import os
import subprocess
from pathlib import Path

import pytest

from firmware_gen.targets.catalog import load_board
from tests.support.firmware import build_firmware, skip_compilation
from tests.support.paths import require_programs
from tests.support.small_models import build_small_model

REQUEST_TYPE_COUNT = 7


def build_fuzzer(directory, monkeypatch, compiler, *flags):
    """Build the fuzzer and return its path. The model's first label and its output each exceed one frame's payload."""
    board = load_board("host").model_copy(update={"payload_bytes": 300, "isa": "portable"})
    model = build_small_model(shape=(1, 6, 5, 3), labels=("x" * 400, *map(str, range(350))))
    skip_compilation(monkeypatch)
    firmware, executable = build_firmware(model, board, directory), directory / "fuzzer"
    sources = Path(__file__).with_name("fuzz_harness.c"), "native/model.c"
    sanitizer_flags = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-g"
    include_flags = "-Iharness", "-Iinclude", "-Inative"
    command = [compiler, *sanitizer_flags, *flags, *include_flags, *sources, "-o", executable]
    subprocess.run(command, cwd=firmware.folder, check=True)
    return executable


@require_programs("gcc")
def test_seeded_frames_reach_every_request_handler_without_sanitizer_errors(tmp_path, monkeypatch):
    seed, round_count = "1", "20000"
    reply_counts = subprocess.check_output([build_fuzzer(tmp_path, monkeypatch, "gcc"), seed, round_count]).split()
    assert len(reply_counts) == REQUEST_TYPE_COUNT
    assert min(map(int, reply_counts)) > 0


@require_programs("clang")
@pytest.mark.skipif("FUZZ_SECONDS" not in os.environ, reason="set FUZZ_SECONDS to run libFuzzer")
@pytest.mark.timeout(0)
def test_libfuzzer_finds_no_crash(tmp_path, monkeypatch):
    fuzzer = build_fuzzer(tmp_path, monkeypatch, "clang", "-fsanitize=fuzzer", "-DLIBFUZZER")
    assert subprocess.run([fuzzer, f"-max_total_time={os.environ['FUZZ_SECONDS']}"], cwd=tmp_path).returncode == 0
