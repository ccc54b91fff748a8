"""The base class of a quantized network's nodes, and the general-purpose nodes.

A node simulates its quantization in `forward` and writes its TFLite operators in `emit`, so that training and export
share one definition.

Node names are stored as checkpoint keys and as .tflite tensor names. That includes the suffixes, such as `/centred`,
that are appended during graph construction and in `emit`. Changing a name or a suffix breaks existing training runs.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from firmware_gen.tflite import graph
from firmware_gen.tflite.graph import Shape
from qat.quantization.quantizers import ActivationQuantizer
from qat.quantization.tflite_builder import TfliteBuilder

# The output (scale, zero point) that TensorFlow Lite Micro (TFLM) requires of each of these operators.
SIGMOID_QPARAMS = SOFTMAX_QPARAMS = (1 / 256, -128)
L2_NORMALIZATION_QPARAMS = TANH_QPARAMS = (1 / 128, 0)
INT16_SOFTMAX_QPARAMS = (1 / 65536, -32768)
# The (scale, zero point) of probabilities that feed an int16 BATCH_MATMUL. That operator requires zero points of 0.
INT16_PROBABILITY_QPARAMS = (1 / 32768, 0)
# An int8 value minus its zero point still fits in int16 after it is multiplied by this.
INT8_TO_INT16_FACTOR = 128
# Above this rank, TFLM's CMSIS-NN TRANSPOSE kernel returns wrong values without an error.
MAX_TRANSPOSE_RANK = 4
# The minimum ratio of an output scale to the accumulator's scale. The fastest kernels need a ratio above 2. The
# extra factor of 2 is a margin, because the weight scales change during QAT.
MIN_OUTPUT_TO_ACCUMULATOR_RATIO = 4
# The maximum ratio of the largest input scale to the output scale, for an operator without multiplications.
MAX_INPUT_TO_OUTPUT_RATIO = 32
FUSED_ACTIVATIONS: dict[int, Callable[[torch.Tensor], torch.Tensor]] = {
    graph.NO_ACTIVATION: lambda x: x,
    graph.RELU: functional.relu,
    graph.RELU6: functional.relu6,
}


class Node(nn.Module):
    """An operation with one output, whose shape for a batch of one image is `shape`.

    The base class is the identity, and represents the network's input.
    """

    def __init__(self, name: str, shape: Shape, inputs: Sequence[Node], quantizer: ActivationQuantizer | None) -> None:
        super().__init__()
        self.name, self.shape, self.inputs = name, shape, tuple(inputs)
        # None if the output has the scale and zero point of the first input, as for a reshape or a pool.
        self.quantizer = quantizer
        # True if the only consumer is an `Activation` node. Its lookup table then does this node's fake quantization.
        self.is_quantized_by_consumer = False

    @property
    def quantizer_owner(self) -> Node:
        """This node if it has a quantizer, and otherwise the nearest upstream node that has one."""
        return self if self.quantizer else self.inputs[0].quantizer_owner

    @property
    def output_quantizer(self) -> ActivationQuantizer:
        """The quantizer that holds the scale and zero point of this node's output."""
        assert self.quantizer_owner.quantizer is not None
        return self.quantizer_owner.quantizer

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        output = self.compute(*inputs)
        return self.quantizer(output) if self.quantizer and not self.is_quantized_by_consumer else output

    def compute(self, *inputs: torch.Tensor) -> torch.Tensor:
        """Return the output before fake quantization."""
        return inputs[0]

    def compute_min_scale(self) -> float:
        """Return the smallest useful output scale. The inputs are quantized, so a smaller one adds no precision."""
        return max(float(source.output_quantizer.scale) for source in self.inputs) / MAX_INPUT_TO_OUTPUT_RATIO

    def emit(self, builder: TfliteBuilder, *inputs: graph.Tensor) -> graph.Tensor:
        """Add this node's operators to `builder`, and return their output tensor."""
        return self.make_output_tensor()

    def make_output_tensor(self) -> graph.Tensor:
        """Return a new int8 TFLite tensor with this node's name, shape, scale and zero point."""
        quantizer = self.output_quantizer
        return graph.make_activation(self.name, self.shape, float(quantizer.scale), quantizer.zero_point, np.int8)


class OperatorNode(Node):
    """A node that runs `function` in PyTorch, and is exported as the single TFLite operator `kind`.

    `constants` become int32 inputs of the operator, and `options` are its builtin options.
    """

    def __init__(
        self,
        name: str,
        shape: Shape,
        inputs: Sequence[Node],
        quantizer: ActivationQuantizer | None,
        kind: str,
        function: Callable[..., torch.Tensor],
        constants: dict[str, object] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(name, shape, inputs, quantizer)
        self.kind, self.function, self.constants, self.options = kind, function, constants or {}, options

    def compute(self, *inputs: torch.Tensor) -> torch.Tensor:
        activation = FUSED_ACTIVATIONS[self.options.get("fusedActivationFunction", graph.NO_ACTIVATION)]
        return activation(self.function(*inputs))

    def compute_min_scale(self) -> float:
        if self.kind in ("MUL", "BATCH_MATMUL"):
            accumulator_scale = math.prod(float(source.output_quantizer.scale) for source in self.inputs)
            return MIN_OUTPUT_TO_ACCUMULATOR_RATIO * accumulator_scale
        return super().compute_min_scale()

    def emit(self, builder: TfliteBuilder, *inputs: graph.Tensor) -> graph.Tensor:
        constants = [graph.make_int32_constant(f"{self.name}/{key}", values) for key, values in self.constants.items()]
        return builder.add_operator(self.kind, [*inputs, *constants], self.make_output_tensor(), **self.options)


def make_quantized_operator(
    name: str, shape: Shape, inputs: Sequence[Node], kind: str, function: Callable[..., torch.Tensor], **options: Any
) -> Node:
    """Return an `OperatorNode` with a new output quantizer."""
    return OperatorNode(name, shape, inputs, ActivationQuantizer(), kind, function, **options)


def make_reduction(name: str, source: Node, kind: str, axes: list[int], keepdim: bool) -> Node:
    """Return a node that reduces `source` over the non-negative `axes`. `kind` is "mean" or "sum"."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape) if keepdim or axis not in axes)
    function = partial(getattr(torch, kind), dim=axes, keepdim=keepdim)
    constants = {"axes": axes}
    return make_quantized_operator(name, shape, [source], kind.upper(), function, constants=constants, keepDims=keepdim)


def make_matmul(name: str, left: Node, right: Node) -> Node:
    shape = _compute_matmul_shape(left, right)
    return make_quantized_operator(name, shape, [left, right], "BATCH_MATMUL", torch.matmul)


def _compute_matmul_shape(left: Node, right: Node) -> Shape:
    return *np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]


def is_operator(node: Node, *kinds: str) -> bool:
    """Return whether `node` is an `OperatorNode` for one of the TFLite operators `kinds`."""
    return isinstance(node, OperatorNode) and node.kind in kinds


class ParameterNode(Node):
    """A trainable tensor that is the same for every image, such as a position embedding.

    `batch_source` is an input only so that `compute` can read the batch size from it.
    """

    def __init__(self, name: str, value: torch.Tensor, batch_source: Node) -> None:
        super().__init__(name, tuple(value.shape), [batch_source], ActivationQuantizer())
        # The parameter is stored flat, so that the optimizers treat it like a bias.
        self.value = nn.Parameter(value.flatten().clone())

    def compute(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.value.view(self.shape).expand(len(inputs[0]), *self.shape[1:])

    def compute_min_scale(self) -> float:
        return 0.0

    def emit(self, builder: TfliteBuilder, *inputs: graph.Tensor) -> graph.Tensor:
        output = self.make_output_tensor()
        output.data = self.output_quantizer.quantize_to_int8(self.value).reshape(self.shape)
        return output


class Reshape(Node):
    def compute(self, *inputs: torch.Tensor) -> torch.Tensor:
        return inputs[0].reshape(-1, *self.shape[1:])

    def emit(self, builder: TfliteBuilder, *inputs: graph.Tensor) -> graph.Tensor:
        return builder.add_reshape(inputs[0], self.name, self.shape)


class Transpose(Node):
    def __init__(self, name: str, shape: Shape, source: Node, permutation: Sequence[int]) -> None:
        super().__init__(name, shape, [source], None)
        self.permutation = tuple(permutation)

    def compute(self, *inputs: torch.Tensor) -> torch.Tensor:
        return inputs[0].permute(self.permutation)

    def emit(self, builder: TfliteBuilder, *inputs: graph.Tensor) -> graph.Tensor:
        tensor, input_shape = inputs[0], inputs[0].shape
        if len(self.permutation) <= MAX_TRANSPOSE_RANK:
            return builder.add_data_movement("TRANSPOSE", tensor, self.name, self.shape, order=self.permutation)
        # Move one axis at a time to its final index. A move swaps the axis with the block of axes that it skips, so
        # each move is a rank-4 transpose of [outer, skipped, moved, inner].
        axes = list(range(len(self.permutation)))
        for target_index, axis in enumerate(self.permutation):
            current_index = axes.index(axis)
            groups = axes[:target_index], axes[target_index:current_index], [axis], axes[current_index + 1 :]
            outer, skipped, moved, inner = (math.prod(input_shape[index] for index in group) for group in groups)
            if skipped > 1 and moved > 1:
                grouped_shape = outer, skipped, moved, inner
                grouped = builder.add_reshape(tensor, f"{self.name}/grouped{target_index}", grouped_shape)
                name, shape = f"{self.name}/step{target_index}", (outer, moved, skipped, inner)
                tensor = builder.add_data_movement("TRANSPOSE", grouped, name, shape, order=(0, 2, 1, 3))
            axes.insert(target_index, axes.pop(current_index))
        return builder.add_reshape(tensor, self.name, self.shape)


class Int16Attention(Node):
    """Computes `softmax(beta * scores) @ values` with int16 probabilities.

    It is used for long sequences, where most int8 probabilities would round to zero.
    """

    def __init__(self, name: str, scores: Node, values: Node, beta: float) -> None:
        super().__init__(name, _compute_matmul_shape(scores, values), [scores, values], ActivationQuantizer())
        self.beta = beta
        self.softmax_quantizer = ActivationQuantizer(INT16_SOFTMAX_QPARAMS, bits=16)
        self.probability_quantizer = ActivationQuantizer(INT16_PROBABILITY_QPARAMS, bits=16)

    def compute(self, *inputs: torch.Tensor) -> torch.Tensor:
        scores, values = inputs
        softmax = self.softmax_quantizer((scores * self.beta).softmax(-1))
        probabilities: torch.Tensor = self.probability_quantizer(softmax)
        return probabilities @ values

    def compute_min_scale(self) -> float:
        return float(self.inputs[1].output_quantizer.scale) / MAX_INPUT_TO_OUTPUT_RATIO

    def emit(self, builder: TfliteBuilder, *inputs: graph.Tensor) -> graph.Tensor:
        scores, values = inputs
        output = self.make_output_tensor()

        def make_int16_tensor(suffix: str, shape: Shape, scale: float, zero_point: int = 0) -> graph.Tensor:
            return graph.make_activation(f"{self.name}/{suffix}", shape, scale, zero_point, np.int16)

        softmax = make_int16_tensor("softmax", scores.shape, *INT16_SOFTMAX_QPARAMS)
        # TFLM's softmax output has a nonzero zero point, and BATCH_MATMUL needs 0. The conversion goes through int32,
        # because desktop LiteRT can remove that zero point only in a QUANTIZE to int32.
        int32_softmax = graph.make_activation(
            f"{self.name}/centred", scores.shape, INT16_SOFTMAX_QPARAMS[0], 0, np.int32
        )
        probabilities = make_int16_tensor("probabilities", scores.shape, *INT16_PROBABILITY_QPARAMS)
        int16_values = make_int16_tensor("values", values.shape, float(values.scale) / INT8_TO_INT16_FACTOR)
        product = make_int16_tensor("product", output.shape, float(output.scale) / INT8_TO_INT16_FACTOR)
        builder.add_operator("SOFTMAX", [scores], softmax, beta=self.beta)
        builder.add_operator("QUANTIZE", [softmax], int32_softmax)
        builder.add_operator("QUANTIZE", [int32_softmax], probabilities)
        builder.add_operator("QUANTIZE", [values], int16_values)
        builder.add_operator("BATCH_MATMUL", [probabilities, int16_values], product)
        return builder.add_operator("QUANTIZE", [product], output)
