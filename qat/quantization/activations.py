"""Nodes for activation functions.

An int8 input has only 256 possible values. To speed up training, each node computes its fake-quantized output
once for each value, and applies the results to the tensor as a lookup table (LUT).
"""

import copy
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch.nn import functional

from firmware_gen.tflite import graph
from qat.quantization.nodes import SIGMOID_QPARAMS, TANH_QPARAMS, Node
from qat.quantization.quantizers import INT8_MAX, INT8_MIN, ActivationQuantizer, QParams
from qat.quantization.tflite_builder import TfliteBuilder

type UnaryFunction = Callable[[torch.Tensor], torch.Tensor]

# The training LUT covers the 256 int8 levels, plus one entry at each end for inputs that saturate.
LUT_MIN_LEVEL, LUT_SIZE = INT8_MIN - 1, 258
# The inputs on which two unary functions are compared: dense in [-16, 16], and logarithmic from there to +-1024.
_LARGE_INPUTS = torch.logspace(4.125, 10, 48, base=2)
PROBE_INPUTS = torch.cat([-_LARGE_INPUTS.flip(0), torch.linspace(-16, 16, 513), _LARGE_INPUTS])
# A function counts as saturated where its value changes by no more than this.
SATURATION_TOLERANCE = 2e-4


class UnaryOp(Node):
    """A float elementwise function of one tensor. The `fuse_unary` pass replaces it with a quantized node."""

    def __init__(self, name: str, source: Node, function: UnaryFunction) -> None:
        super().__init__(name, source.shape, [source], None)
        self.function = function


class _ApplyLut(torch.autograd.Function):
    """Looks up the output in `values` and the derivative in `derivatives`. Entry 0 is for x = min_level * scale."""

    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, scale: float, min_level: int, values: torch.Tensor, derivatives: torch.Tensor
    ) -> torch.Tensor:
        offset = x.new_full((), 0.5 - min_level)
        indices = torch.add(offset, x, alpha=1 / scale).clamp_(0, LUT_SIZE - 1).int().flatten()
        context.save_for_backward(indices, derivatives)
        return values.index_select(0, indices).view(x.shape)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        indices, derivatives = context.saved_tensors
        return derivatives.index_select(0, indices).view(gradient.shape).mul_(gradient), None, None, None, None


class Activation(Node):
    """The base class of quantized activation functions."""

    # The function saturates outside [input_min, input_max]: its output changes by less than 1 LSB there.
    input_min, input_max = -math.inf, math.inf
    # The output's scale and zero point if TensorFlow Lite Micro (TFLM) requires fixed values, and otherwise None.
    fixed_qparams: QParams | None = None

    def __init__(self, name: str, source: Node) -> None:
        super().__init__(name, source.shape, [source], ActivationQuantizer(self.fixed_qparams))
        # The most recent LUT, and the state that it was computed from.
        self._lut: tuple[torch.Tensor, ...] = ()
        self._lut_key: object = None

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        x, input_quantizer = inputs[0], self.inputs[0].output_quantizer
        if not input_quantizer.fake_quant_enabled:
            return self.forward_without_lut(x)
        min_level = LUT_MIN_LEVEL - input_quantizer.zero_point
        lut = self._get_lut(min_level, x.device)
        output: torch.Tensor = _ApplyLut.apply(x, input_quantizer.host_scale, min_level, *lut)
        return output

    def copy_with_input(self, name: str, source: Node) -> Self:
        """Return a node that applies the same function to `source`, and has its own quantizers."""
        # The memo keeps `deepcopy` from copying the upstream nodes.
        node = copy.deepcopy(self, {id(self.inputs[0]): source})
        node.name, node.shape = name, source.shape
        return node

    def forward_without_lut(self, x: torch.Tensor) -> torch.Tensor:
        """Fake-quantize `x`, apply the function, and fake-quantize the result."""
        return super().forward(self.inputs[0].output_quantizer(x))

    def _get_lut(self, min_level: int, device: torch.device) -> tuple[torch.Tensor, ...]:
        """Return the LUT's values and derivatives. They are recomputed only if a quantizer or `device` has changed."""
        input_quantizer = self.inputs[0].output_quantizer
        quantizers = [input_quantizer, *(child for child in self.children() if isinstance(child, ActivationQuantizer))]
        states = [
            (quantizer.host_scale, quantizer.zero_point, quantizer.fake_quant_enabled) for quantizer in quantizers
        ]
        if (key := (device, states)) != self._lut_key:
            with torch.enable_grad():
                levels = torch.arange(min_level, min_level + LUT_SIZE, device=device)
                lut_inputs = (levels * input_quantizer.scale).requires_grad_()
                values = self.forward_without_lut(lut_inputs)
                (derivatives,) = torch.autograd.grad(values.sum(), lut_inputs)
            self._lut, self._lut_key = (values.detach(), derivatives), key
        return self._lut


class Silu(Activation):
    """TFLM has no SiLU operator, so this is exported as LOGISTIC and MUL, and both outputs are quantized."""

    input_min = -8.0

    def __init__(self, name: str, source: Node) -> None:
        super().__init__(name, source)
        self.gate_quantizer = ActivationQuantizer(SIGMOID_QPARAMS)

    def compute(self, *inputs: torch.Tensor) -> torch.Tensor:
        gate: torch.Tensor = self.gate_quantizer(inputs[0].sigmoid())
        return inputs[0] * gate

    def emit(self, builder: TfliteBuilder, *inputs: graph.Tensor) -> graph.Tensor:
        gate = graph.make_activation(f"{self.name}/sigmoid", self.shape, *SIGMOID_QPARAMS)
        builder.add_operator("LOGISTIC", [*inputs], gate)
        return builder.add_operator("MUL", [*inputs, gate], self.make_output_tensor())


class HardSwish(Activation):
    input_min = -3.0

    def compute(self, *inputs: torch.Tensor) -> torch.Tensor:
        return functional.hardswish(inputs[0])

    def emit(self, builder: TfliteBuilder, *inputs: graph.Tensor) -> graph.Tensor:
        return builder.add_operator("HARD_SWISH", [*inputs], self.make_output_tensor())


class Sigmoid(Activation):
    input_min, input_max = -8.0, 8.0
    fixed_qparams = SIGMOID_QPARAMS

    def compute(self, *inputs: torch.Tensor) -> torch.Tensor:
        return inputs[0].sigmoid()

    def emit(self, builder: TfliteBuilder, *inputs: graph.Tensor) -> graph.Tensor:
        return builder.add_operator("LOGISTIC", [*inputs], self.make_output_tensor())


class Tanh(Activation):
    input_min, input_max = -4.0, 4.0
    fixed_qparams = TANH_QPARAMS

    def compute(self, *inputs: torch.Tensor) -> torch.Tensor:
        return inputs[0].tanh()

    def emit(self, builder: TfliteBuilder, *inputs: graph.Tensor) -> graph.Tensor:
        return builder.add_operator("TANH", [*inputs], self.make_output_tensor())


class LeakyRelu(Activation):
    def __init__(self, name: str, source: Node, negative_slope: float) -> None:
        super().__init__(name, source)
        self.negative_slope = negative_slope

    def compute(self, *inputs: torch.Tensor) -> torch.Tensor:
        return functional.leaky_relu(inputs[0], self.negative_slope)

    def emit(self, builder: TfliteBuilder, *inputs: graph.Tensor) -> graph.Tensor:
        return builder.add_operator("LEAKY_RELU", [*inputs], self.make_output_tensor(), alpha=self.negative_slope)


class LutActivation(Activation):
    """A function that has no TFLM operator, exported as a 256-entry LUT.

    CAST and ADD convert the int8 input to int32 indices, and GATHER reads the LUT.
    """

    def __init__(self, name: str, source: Node, function: UnaryFunction) -> None:
        super().__init__(name, source)
        self.function = function
        values = function(PROBE_INPUTS)
        self.input_min = _find_lower_saturation_point(PROBE_INPUTS, values)
        self.input_max = -_find_lower_saturation_point(-PROBE_INPUTS.flip(0), values.flip(0))

    def compute(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(inputs[0])

    def emit(self, builder: TfliteBuilder, *inputs: graph.Tensor) -> graph.Tensor:
        input_quantizer = self.inputs[0].output_quantizer
        levels = torch.arange(INT8_MIN, INT8_MAX + 1, device=input_quantizer.scale.device) - input_quantizer.zero_point
        lut = self.make_output_tensor().derive_activation(f"{self.name}/table", (len(levels),))
        lut.data = self.output_quantizer.quantize_to_int8(self.compute(levels * input_quantizer.scale))
        int32_input = graph.Tensor(f"{self.name}/wide", self.shape, np.dtype(np.int32))
        indices = graph.Tensor(f"{self.name}/index", self.shape, np.dtype(np.int32))
        builder.add_operator("CAST", [*inputs], int32_input)
        builder.add_operator(
            "ADD", [int32_input, graph.make_int32_constant(f"{self.name}/offset", [-INT8_MIN])], indices
        )
        return builder.add_operator("GATHER", [lut, indices], self.make_output_tensor())


def _find_lower_saturation_point(inputs: torch.Tensor, values: torch.Tensor) -> float:
    """Return the last of the ascending `inputs` in the constant prefix of `values`, or -inf if there is none."""
    constant_count = int(((values - values[0]).abs() <= SATURATION_TOLERANCE).int().cumprod(0).sum())
    return float(inputs[constant_count - 1]) if constant_count > 1 else -math.inf
