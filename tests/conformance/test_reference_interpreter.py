"""The NumPy reference interpreter is bit-exact with TFLite Micro (TFLM) on random graphs of all supported operators."""

from functools import cache

import pytest

from firmware_gen.backends.tflm.arena import estimate_tflm_arena_bytes
from firmware_gen.reference.interpreter import run_graph
from firmware_gen.tflite.supported_operators import SIGNATURES
from tests.support import oracle
from tests.support.oracle import describe_output_mismatches, run_tflm_reference
from tests.support.random_graphs import build_random_model, generate_test_inputs

SEEDS = range(40)
get_random_model = cache(build_random_model)


@pytest.mark.parametrize("seed", SEEDS)
def test_reference_matches_tflm_running_in_the_estimated_arena(seed):
    model = get_random_model(seed)
    inputs = generate_test_inputs(model)
    expected_outputs = run_tflm_reference(model, inputs, estimate_tflm_arena_bytes(model.graph))
    for values, expected in zip(inputs, expected_outputs, strict=True):
        assert describe_output_mismatches(model, expected, run_graph(model.graph, values)) == []


def test_random_graphs_cover_every_supported_operator():
    assert {operator.kind for seed in SEEDS for operator in get_random_model(seed).graph.operators} == set(SIGNATURES)


@pytest.mark.parametrize(
    ("machine", "expected"), [("x86_64", pytest.fail.Exception), ("aarch64", pytest.skip.Exception)]
)
def test_missing_tflm_wheel_fails_on_x86_64_linux_and_skips_elsewhere(machine, expected, monkeypatch):
    monkeypatch.setattr(oracle, "find_spec", lambda _name: None)
    monkeypatch.setattr(oracle.platform, "system", lambda: "Linux")
    monkeypatch.setattr(oracle.platform, "machine", lambda: machine)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as outcome:
        run_tflm_reference(get_random_model(0), [])
    assert outcome.type is expected
