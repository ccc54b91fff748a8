"""Builds graphs of convolutions whose scales make the model compiler select a given rounding mode.

A rounding mode is a way to requantize accumulators. firmware_gen/runtime/native/fixed_point.h describes each one.
"""

import numpy as np

from firmware_gen.compiler.ir.program import RoundingMode
from firmware_gen.model.model import Model
from firmware_gen.tflite.graph import RELU, SAME, VALID, Graph, Operator, make_activation, make_constant
from firmware_gen.tflite.writer import write_tflite


class ConvolutionGraphBuilder:
    """Adds seeded convolutions to a graph. The scales are reciprocals of small numbers, to cause rounding ties."""

    def __init__(self, seed, input_shape):
        self.random, self.operators = np.random.default_rng(seed), []
        self.input = make_activation("input", input_shape, 0.05, -3)

    def add_convolution(
        self,
        x,
        output_channels,
        rounding,
        kernel_size=1,
        stride=1,
        dilation=1,
        padding=SAME,
        has_lut=False,
        min_weight=-127,
    ):
        """Add a convolution of the tensor `x`, and return its output. `output_channels=None` makes it depthwise.

        `has_lut` appends a LEAKY_RELU, which the compiler fuses as a lookup table.
        """
        is_depthwise, name = output_channels is None, f"layer{len(self.operators)}"
        channel_count = output_channels or x.shape[3]
        weight_shape = (output_channels or 1, kernel_size, kernel_size, x.shape[3])
        values, divisors = self._generate_weights(weight_shape, channel_count, rounding, min_weight)
        weights = make_constant("weights", values, 1 / divisors, 3 if is_depthwise else 0)
        bias_values = (self.random.normal(0, 20, channel_count) * divisors).astype(np.int32)
        bias = make_constant("bias", bias_values, weights.scales * x.scale)

        valid_extent = 1 if padding == SAME else (kernel_size - 1) * dilation + 1
        output_size = [-(-(size - valid_extent + 1) // stride) for size in x.shape[1:3]]
        zero_point = int(self.random.integers(-128, 40))
        options = {"padding": padding, "strideH": stride, "strideW": stride}
        options |= {"dilationHFactor": dilation, "dilationWFactor": dilation}
        if is_depthwise:
            options["depthMultiplier"] = 1
        if rounding == RoundingMode.ROUND_POSITIVE:
            options["fusedActivationFunction"] = RELU
            # At any other zero point, the ReLU itself needs a lookup table.
            zero_point = zero_point if has_lut else -128
        output = make_activation(name, (x.shape[0], *output_size, channel_count), float(x.scale), zero_point)
        kind = "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D"
        self.operators.append(Operator(kind, [x, weights, bias], [output], options))
        if has_lut:
            activated = output.derive_activation(f"{name}/leaky", output.shape)
            self.operators.append(Operator("LEAKY_RELU", [output], [activated], {"alpha": -0.7}))
        return self.operators[-1].output

    def build_model(self):
        """Return a model that outputs the result of every layer."""
        fused_tensors = {operator.inputs[0] for operator in self.operators if operator.kind == "LEAKY_RELU"}
        outputs = [operator.output for operator in self.operators if operator.output not in fused_tensors]
        return Model(write_tflite(Graph(self.input, outputs, self.operators)))

    def _generate_weights(self, shape, channel_count, rounding, min_weight):
        """Return int8 weights of `shape`, and the reciprocal of each channel's requantization scale."""
        values = self.random.integers(-127, 128, shape).clip(min_weight).astype(np.int8)
        values.flat[::3] = np.where(values.flat[::3] < -100, min_weight, values.flat[::3])
        if rounding == RoundingMode.ROUND_ANY_SCALE:
            return values // 100, np.geomspace(0.8, 20, channel_count)
        values //= 1 if min_weight == -128 else 8
        divisors = np.sqrt(values.size / channel_count) * values.std() * self.random.uniform(0.5, 1.5, channel_count)
        if rounding in (RoundingMode.ROUND_TWICE, RoundingMode.ROUND_POSITIVE):
            # A scale of 1/3 has a right shift of 1, which rules out ROUND_BY_MULTIPLY.
            divisors[0] = 3
        if rounding == RoundingMode.ROUND_ONCE:
            divisors = (divisors // 2 + 2) * 2 * (1 + 2.0**-22)
        return values, divisors


def build_all_rounding_modes_model(seed):
    """Return a model with an im2col, a Winograd-eligible, a pointwise and a depthwise layer in each rounding mode."""
    builder = ConvolutionGraphBuilder(seed, (1, 11, 15, 3))
    choose = builder.random.choice
    depthwise_geometries = [(3, 1, 1), (3, 2, 1), (5, 1, 1), (2, 1, 2), (7, 2, 1)]
    for index, rounding in enumerate(RoundingMode):
        has_lut = bool((seed + index) % 2)
        stem = builder.add_convolution(builder.input, int(choose([21, 26, 32])), rounding, 3, has_lut=has_lut)
        x = builder.add_convolution(
            stem, int(choose([17, 24])), rounding, 3, padding=choose([SAME, VALID]), has_lut=not has_lut
        )
        # A weight of -128 next to a negative weight keeps the compiler from packing two weights into one operand.
        builder.add_convolution(x, 70, rounding, has_lut=has_lut, min_weight=-128 if seed % 2 else -127)
        kernel_size, stride, dilation = depthwise_geometries[(seed + index) % 5]
        builder.add_convolution(stem, None, rounding, kernel_size, stride, dilation, has_lut=not has_lut)
    return builder.build_model()
