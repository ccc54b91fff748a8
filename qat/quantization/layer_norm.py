"""Nodes of the quantized graph for a LayerNorm whose epsilon is too large to ignore.

LayerNorm is exported as TFLite's L2_NORMALIZATION, which has no epsilon. To include epsilon, one extra element,
`epsilon_element = sqrt(width * epsilon)`, is appended to each mean-centered vector. The sum of squares is then exactly
`width * (variance + epsilon)`. The element is sliced off after the normalization.
"""

import numpy as np
import torch
from torch.nn import functional

from firmware_gen.tflite import graph
from qat.quantization.nodes import L2_NORMALIZATION_QPARAMS, Node, OperatorNode
from qat.quantization.quantizers import INT8_MAX, ActivationQuantizer
from qat.quantization.tflite_builder import TfliteBuilder


class MeanSubtraction(OperatorNode):
    """Computes `source - mean`, with an output scale that is large enough to represent `epsilon_element`."""

    def __init__(self, name: str, source: Node, mean: Node, epsilon_element: float) -> None:
        super().__init__(name, source.shape, [source, mean], ActivationQuantizer(), "SUB", torch.sub)
        self.epsilon_element = epsilon_element

    def compute_min_scale(self) -> float:
        return max(super().compute_min_scale(), self.epsilon_element / INT8_MAX)


class PaddedL2Normalization(Node):
    """Appends `epsilon_element` to the last axis, L2-normalizes that axis, and removes the element again."""

    def __init__(self, name: str, source: Node, epsilon_element: float) -> None:
        super().__init__(name, source.shape, [source], ActivationQuantizer(L2_NORMALIZATION_QPARAMS))
        self.epsilon_element = epsilon_element

    def compute(self, *inputs: torch.Tensor) -> torch.Tensor:
        element, input_scale = self.epsilon_element, self.inputs[0].output_quantizer.host_scale
        if self.output_quantizer.fake_quant_enabled:
            element = input_scale * round(element / input_scale)
        return functional.normalize(functional.pad(inputs[0], (0, 1), value=element), dim=-1, eps=1e-6)[..., :-1]

    def emit(self, builder: TfliteBuilder, *inputs: graph.Tensor) -> graph.Tensor:
        source, (*outer_shape, width) = inputs[0], self.shape
        # The element is squared, so its sign does not matter. Use the side of the zero point with more int8 levels.
        level = round(self.epsilon_element / float(source.scale)) * (1 if source.zero_point <= 0 else -1)
        pad_value = source.derive_activation(f"{self.name}/pad/value", (1,))
        pad_value.data = np.array([source.zero_point + level], np.int8)
        pad_widths = graph.make_int32_constant(f"{self.name}/pad/widths", [*[(0, 0)] * len(outer_shape), (0, 1)])
        padded = source.derive_activation(f"{self.name}/pad", (*outer_shape, width + 1))
        normalized = self.make_output_tensor().derive_activation(f"{self.name}/padded", padded.shape)
        builder.add_operator("PADV2", [source, pad_widths, pad_value], padded)
        builder.add_operator("L2_NORMALIZATION", [padded], normalized)
        begin = [0] * len(self.shape)
        return builder.add_data_movement("SLICE", normalized, self.name, self.shape, begin=begin, size=self.shape)
