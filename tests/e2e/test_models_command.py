"""`qat models`, which exports every built-in network and reports its size."""

import json
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from qat.cli import app
from qat.models import ARCHITECTURES, build_network
from qat.runs.recipe import Recipe

# The multiply-accumulate counts in the UtVAA paper, at 256 px.
PUBLISHED_MACS = {"utvaa-tiny": 52.1e6, "utvaa-medium": 156.6e6, "utvaa-large": 218.0e6}


def count_float_macs(model_name):
    with FlopCounterMode(display=False) as counter:
        build_network(Recipe(model=model_name), 10).eval()(torch.zeros(1, 256, 256, 3))
    return counter.get_total_flops() / 2


def test_listed_sizes_match_published_sizes(tmp_path, monkeypatch):
    # Compile the full CvT at 32 px. At 224 px it would double this test's time, and it has no published size to check.
    # test_exported_networks.py covers its last stage at 224 px, because that stage differs from Swift-Lite-CvT's.
    monkeypatch.setitem(ARCHITECTURES, "cvt", replace(ARCHITECTURES["cvt"], get_default_size=lambda: 32))
    monkeypatch.setenv("QAT_CACHE", str(tmp_path / "cache"))
    result = CliRunner().invoke(app, ["models", "--json", str(tmp_path / "models.json")], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    rows = {row["name"]: row for row in json.loads((tmp_path / "models.json").read_text())}
    assert rows.keys() == ARCHITECTURES.keys()
    assert rows["utvaa-tiny"]["parameters"] == 178_663
    for model_name, published_macs in PUBLISHED_MACS.items():
        assert count_float_macs(model_name) == pytest.approx(published_macs, rel=0.005)
        # The optimization passes make the exported graph cheaper than the float network.
        assert 0.8 * published_macs < rows[model_name]["macs"] < 0.91 * published_macs
    assert rows["swift-lite-cvt"]["size"] == 224
    assert rows["swift-lite-cvt"]["arena_bytes"] < 1_400_000
