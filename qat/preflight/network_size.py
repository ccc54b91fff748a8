"""Measures a built-in network's parameters, MACs, file size and tensor arena size, for `qat models`."""

from typing import Any

from firmware_gen.deployment import estimate_min_memory
from firmware_gen.tflite.graph import Operator
from qat.export.tflite import export_tflite_model
from qat.models import ARCHITECTURES, build_network
from qat.quantization.network import QuantizedNetwork
from qat.runs.recipe import Recipe
from qat.tasks.classification.ood_head import build_placeholder_confidence


def measure_network(name: str, class_count: int) -> dict[str, Any]:
    """Return the JSON record of network `name`, for an untrained export at its default input size."""
    recipe = Recipe(model=name, size=ARCHITECTURES[name].get_default_size())
    network = build_network(recipe, class_count)
    # The sizes do not depend on the quantization ranges, so fixed ranges replace calibration.
    quantized = QuantizedNetwork(network, recipe.input_spec, recipe.bits)
    for quantizer in quantized.get_quantizers():
        if not quantizer.is_fixed:
            quantizer.set_range(-1, 1)
    # `build_placeholder_confidence` supplies placeholder weights for the out-of-distribution head, which adds to the
    # sizes.
    model = export_tflite_model(quantized, list(map(str, range(class_count))), build_placeholder_confidence(quantized))
    return {
        "name": name,
        "size": recipe.size,
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "macs": sum(map(_count_macs, model.graph.operators)),
        "tflite_bytes": len(model.content),
        "arena_bytes": estimate_min_memory(model).arena_bytes,
    }


def _count_macs(operator: Operator) -> int:
    if operator.kind in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        return operator.output.size * operator.inputs[1].size // operator.output.shape[-1]
    return operator.output.size * operator.inputs[0].shape[-1] if operator.kind == "BATCH_MATMUL" else 0
