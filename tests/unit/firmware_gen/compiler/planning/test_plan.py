"""The plan that `compile_model` returns: the schedule of kernel calls, and the arena regions that they use."""

import pytest

from firmware_gen.compiler.isa import INSTRUCTION_SETS
from firmware_gen.compiler.planning.plan import compile_model
from firmware_gen.model.model import Model
from firmware_gen.tflite.graph import make_activation
from firmware_gen.utils.errors import UnsupportedModelError
from tests.support.oracle import run_tflm_reference
from tests.support.random_graphs import RandomGraphBuilder, build_deep_model, generate_test_inputs


def test_plan_has_no_duplicate_or_unused_computation(trained_run):
    plan = compile_model(Model.load(trained_run / "model.tflite"), INSTRUCTION_SETS["dsp"], tile_sizes=(512,))
    # The reduction kernel `reduce_down` is excluded, because it accumulates into one region over several calls.
    output_regions = [call.output_region for call in plan.calls if call.layer.kernel != "reduce_down"]
    assert len(set(output_regions)) == len(output_regions)
    # This layer's consumer has stride 2 and dilation 2, and reads only a quarter of the pixels. The layer therefore
    # computes 2x2 pixels instead of 4x4.
    (expansion,) = (layer for layer in plan.layers if layer.name == "block5.expand.0")
    assert expansion.description.startswith("4x4x16 to 2x2x32")
    # No activation function needs a separate lookup-table layer.
    assert "table" not in {layer.kernel for layer in plan.layers}


@pytest.mark.parametrize("seed", [300, 301])
def test_live_regions_at_peak_memory_are_disjoint_and_sum_to_peak_bytes(seed):
    model = build_deep_model(seed)
    plan = compile_model(model, INSTRUCTION_SETS["dsp"], tile_sizes=(256,))
    regions, get_offset = plan.memory.get_live_regions(plan.peak_call_index), plan.memory.get_offset
    assert sum(region.size for region in regions) == max(plan.memory.live_bytes)
    previous_ends = [0, *(get_offset(region) + region.size for region in regions)]
    assert all(end <= get_offset(region) for end, region in zip(previous_ends, regions, strict=False))
    # Check that the random model is not degenerate: its five test inputs must give five different outputs.
    assert len(set(run_tflm_reference(model, generate_test_inputs(model)))) == 5


def test_division_that_overflows_in_tflm_is_rejected():
    builder = RandomGraphBuilder(0, extreme=False)
    dividend, divisor = (make_activation(name, (1, 4), 0.1, 0) for name in ("dividend", "divisor"))
    quotient = builder.add_operator("DIV", [dividend, divisor], (1, 4))
    model = builder.build_model(dividend, [quotient], other_inputs=[divisor])
    with pytest.raises(UnsupportedModelError, match=r"DIV.*wrong quotients"):
        compile_model(model, INSTRUCTION_SETS["portable"])
