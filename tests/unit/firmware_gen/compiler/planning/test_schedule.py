"""Tests the order of the kernel calls."""

from firmware_gen.compiler.isa import INSTRUCTION_SETS
from firmware_gen.compiler.planning.plan import compile_model
from firmware_gen.model.model import Model


def test_means_of_early_feature_maps_for_a_second_output_run_before_the_later_layers(trained_run):
    """Otherwise those feature maps would stay in RAM until the first output is complete."""
    plan = compile_model(Model.load(trained_run / "model.tflite"), INSTRUCTION_SETS["dsp"], tile_sizes=(128,))
    layer_names = [call.layer.name for call in plan.calls]
    mean_indices = [index for index, name in enumerate(layer_names) if name.startswith("known/mean")]
    assert mean_indices
    assert max(mean_indices) < layer_names.index("block7.expand.0")
