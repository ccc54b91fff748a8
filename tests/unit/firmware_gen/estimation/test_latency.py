"""The latency estimate of a firmware build."""

import pytest

from firmware_gen.estimation.cycles.engine_profile import EngineProfile
from tests.support.firmware import build_firmware
from tests.support.small_models import build_small_model


@pytest.mark.parametrize("failing_method", ["__init__", "estimate_latency"])
def test_firmware_is_generated_when_the_estimate_runs_out_of_memory(failing_method, tmp_path, monkeypatch, capsys):
    def raise_memory_error(*_arguments):
        raise MemoryError

    monkeypatch.setattr(EngineProfile, failing_method, raise_memory_error)
    firmware = build_firmware(build_small_model(), "mps2-an386", tmp_path)
    assert firmware.binary.is_file()
    assert (firmware.report.estimated_ms, firmware.report.estimated_cycles) == (None, None)
    assert "The latency was not estimated, because the cycle model failed: MemoryError" in capsys.readouterr().out
