import pytest


@pytest.fixture
def disabled_latency_estimate(monkeypatch):
    """Make builds skip the latency estimate. The estimate emulates every kernel, and does not affect the firmware."""
    monkeypatch.setattr("firmware_gen.project.generate.estimate_latency", lambda *_arguments: None)
