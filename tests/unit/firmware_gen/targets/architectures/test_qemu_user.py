"""Verification of a Raspberry Pi firmware on a QEMU that was built without plugin support."""

import os
import shutil

from firmware_gen import api
from tests.support.commands import run_command
from tests.support.firmware import get_small_firmware

QEMU_WITHOUT_PLUGINS = """#!/bin/sh
case "$*" in *-plugin*) echo "unknown option 'plugin'"; exit 1; esac
exec {qemu} "$@"
"""


def test_outputs_are_checked_and_no_latency_is_reported_without_plugins(tmp_path, tmp_path_factory, monkeypatch):
    firmware = get_small_firmware("rpi4", tmp_path_factory)
    (tmp_path / "qemu-aarch64").write_text(QEMU_WITHOUT_PLUGINS.format(qemu=shutil.which("qemu-aarch64")))
    (tmp_path / "qemu-aarch64").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    output = run_command("firmware_gen", "verify", firmware.directory, "--limit", 2)
    assert "0 of 2 outputs differ" in output
    assert "not measured: this QEMU cannot load the plugin" in output
    assert "Instructions, emulated" not in firmware.verification_page.read_text()
    metrics = api.verify(firmware, limit=1).figures
    assert metrics["emulated"]
    assert not {"instructions", "microseconds"} & set(metrics)
