"""Builds seeded graphs whose quantization scales lie on rounding boundaries.

A rounding boundary lies between two adjacent float32 values of a scale that give different outputs. Random scales
almost never reveal whether a multiplier was computed in single or double precision, or in which order of operations.
Each operator therefore appears in pairs, with one scale on each side of a boundary. A kernel that uses a different
formula moves some of the boundaries, and so changes the output of one operator in such a pair.
"""

import copy
from dataclasses import replace
from operator import methodcaller

import numpy as np

from firmware_gen.model.model import Model
from firmware_gen.reference.interpreter import run_graph
from firmware_gen.tflite.graph import RELU6, RELU_N1_TO_1, VALID, Graph, Tensor, make_activation, make_int32_constant
from firmware_gen.tflite.writer import write_tflite
from tests.support.random_graphs import RandomGraphBuilder

SHAPE = (1, 4, 8, 8)
# Contains every int8 value once.
INT8_INPUT = np.random.default_rng(0).permutation(np.arange(-128, 128)).astype(np.int8).reshape(SHAPE)
FLOAT_INPUT = np.random.default_rng(0).uniform(-4, 4, SHAPE).astype(np.float32)
# The search range for a boundary, in float32 units in the last place (ULPs). It is a few percent of a scale.
SEARCH_RANGE_ULPS = 2**18
UNIT_STRIDE_OPTIONS = {"padding": VALID, "strideH": 1, "strideW": 1}


class BoundaryGraphBuilder(RandomGraphBuilder):
    """Each `add_*_case` method adds the operator under test, and returns the tensor whose scale is to be varied."""

    def __init__(self, seed, source):
        super().__init__(seed, False)
        self.source = source

    def add_input(self, qparams=None):
        """Return a tensor that has the source's values, but its own quantization parameters."""
        inputs = [self.source, make_int32_constant("shape", SHAPE)]
        return self.add_operator("RESHAPE", inputs, SHAPE, qparams or self.choose_qparams(0.04))

    def add_int16_conversion(self, x):
        return self.add_operator("QUANTIZE", [x], x.shape, (self.choose_qparams(float(x.scale) / 64)[0], 0), np.int16)

    def add_weighted_case(self, kind, per_channel):
        window_options = UNIT_STRIDE_OPTIONS | {"dilationHFactor": 1, "dilationWFactor": 1}
        weight_shape, channel_axis, options = {
            "CONV_2D": ((8, 1, 1, 8), 0, window_options),
            "DEPTHWISE_CONV_2D": ((1, 1, 1, 8), 3, window_options | {"depthMultiplier": 1}),
            "FULLY_CONNECTED": ((8, 8), 0, {"keepNumDims": True}),
        }[kind]
        output = self.add_weighted_operator(kind, self.add_input(), weight_shape, SHAPE, channel_axis, **options)
        x, weights, *biases = self.operators[-1].inputs
        scales = weights.scale * self.random.uniform(0.7, 1.4, 8 if per_channel else 1).astype(np.float32)
        weights.scales, weights.zero_points = scales, np.zeros(len(scales), np.int64)
        for bias in biases:
            bias.scales, bias.zero_points = scales * x.scale, weights.zero_points
        return output

    def add_matmul_case(self, dtype):
        operands, scale = [self.add_input(), self.add_input()], self.choose_qparams(0.3)[0]
        if dtype == np.int16:
            operands, scale = [self.add_int16_conversion(operand) for operand in operands], scale / 64
        return self.add_operator("BATCH_MATMUL", operands, SHAPE, (scale, 0), dtype, adjX=False, adjY=True)

    def add_binary_case(self, kind, output_scale):
        operands = [self.add_input(), self.make_random_constant(SHAPE, 0.04)]
        return self.add_operator(kind, operands, SHAPE, self.choose_qparams(output_scale))

    def add_div_case(self):
        divisor = self.make_random_constant(SHAPE, 0.04)
        divisor.data[divisor.data == divisor.zero_point] ^= 1
        return self.add_operator("DIV", [self.add_input(), divisor], SHAPE, self.choose_qparams(0.003))

    def add_transposed_convolution_case(self):
        output = self.add_weighted_case("CONV_2D", per_channel=True)
        operator = self.operators[-1]
        x, weights, bias = operator.inputs
        operator.kind, operator.inputs = "TRANSPOSE_CONV", [make_int32_constant("shape", SHAPE), weights, x, bias]
        operator.options, weights.is_int4 = UNIT_STRIDE_OPTIONS, False
        return output

    def add_output_scale_case(self, kind, dtype=np.int8, **options):
        """Add a unary operator whose output scale is varied."""
        scale, zero_point = self.choose_qparams(0.04)
        zero_point += 128 if dtype == np.uint8 else 0
        return self.add_operator(kind, [self.add_input()], SHAPE, (scale, zero_point), dtype, **options)

    def add_input_scale_case(self, kind, output_qparams=None, dtype=np.int8, **options):
        """Add a unary operator whose input scale is varied."""
        x = self.add_input()
        self.add_operator(kind, [x], SHAPE, output_qparams, dtype, **options)
        return x

    def add_fused_activation_case(self, activation):
        upper_bound = 6 if activation == RELU6 else 1
        x = self.add_input((self.choose_qparams(upper_bound / 60)[0], 0))
        options = {"filterHeight": 1, "filterWidth": 1, "fusedActivationFunction": activation} | UNIT_STRIDE_OPTIONS
        self.add_operator("MAX_POOL_2D", [x], SHAPE, **options)
        return x

    def add_rsqrt_case(self):
        x = self.add_input((self.choose_qparams(0.04)[0], -128))
        return self.add_operator("RSQRT", [x], SHAPE, (self.choose_qparams(0.005)[0], -128))

    def add_reduction_case(self, kind, output_scale):
        sliced_shape = (1, 3, 8, 8)
        bounds = make_int32_constant("begin", [0] * 4), make_int32_constant("size", sliced_shape)
        inputs = [
            self.add_operator("SLICE", [self.add_input(), *bounds], sliced_shape),
            make_int32_constant("axes", [1]),
        ]
        return self.add_operator(kind, inputs, (1, 1, 8, 8), self.choose_qparams(output_scale), keepDims=True)

    def add_from_int16_case(self, dtype):
        scale = self.choose_qparams(0.04 if dtype == np.int8 else 0.001)[0]
        return self.add_operator("QUANTIZE", [self.add_int16_conversion(self.add_input())], SHAPE, (scale, 0), dtype)

    def add_to_int16_case(self):
        return self.add_int16_conversion(self.add_input())

    def add_from_float_case(self):
        return self.add_operator("QUANTIZE", [self.source], SHAPE, self.choose_qparams(0.04))


# Each family becomes one model. It maps case names to functions that take a BoundaryGraphBuilder.
OPERATOR_FAMILIES = {
    "weighted": {
        f"{kind}, per {'channel' if per_channel else 'tensor'}": methodcaller("add_weighted_case", kind, per_channel)
        for kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
        for per_channel in (False, True)
    },
    "binary": {
        "BATCH_MATMUL": methodcaller("add_matmul_case", np.int8),
        "BATCH_MATMUL, int16": methodcaller("add_matmul_case", np.int16),
        "ADD": methodcaller("add_binary_case", "ADD", 0.06),
        "SUB": methodcaller("add_binary_case", "SUB", 0.06),
        "MUL": methodcaller("add_binary_case", "MUL", 0.15),
        "SQUARED_DIFFERENCE": methodcaller("add_binary_case", "SQUARED_DIFFERENCE", 0.3),
    },
    "vision": {
        "ABS": methodcaller("add_output_scale_case", "ABS"),
        "DIV": methodcaller("add_div_case"),
        "ELU": methodcaller("add_output_scale_case", "ELU"),
        "LOG_SOFTMAX": methodcaller("add_input_scale_case", "LOG_SOFTMAX", (1 / 16, 127)),
        "PRELU": methodcaller("add_binary_case", "PRELU", 0.1),
        "TRANSPOSE_CONV": methodcaller("add_transposed_convolution_case"),
    },
    "activations": {
        "RELU": methodcaller("add_output_scale_case", "RELU"),
        "RELU6": methodcaller("add_input_scale_case", "RELU6"),
        "LEAKY_RELU": methodcaller("add_output_scale_case", "LEAKY_RELU", alpha=0.9),
        "HARD_SWISH, output": methodcaller("add_output_scale_case", "HARD_SWISH"),
        "HARD_SWISH, gate": methodcaller("add_input_scale_case", "HARD_SWISH", (0.02, -100)),
        "LOGISTIC": methodcaller("add_input_scale_case", "LOGISTIC", (1 / 256, -128)),
        "TANH": methodcaller("add_input_scale_case", "TANH", (1 / 128, 0)),
        "RSQRT": methodcaller("add_rsqrt_case"),
    },
    "reductions": {
        "MEAN": methodcaller("add_reduction_case", "MEAN", 0.03),
        "SUM": methodcaller("add_reduction_case", "SUM", 0.08),
        "SOFTMAX": methodcaller("add_input_scale_case", "SOFTMAX", (1 / 256, -128), beta=0.6),
        "SOFTMAX, int16": methodcaller("add_input_scale_case", "SOFTMAX", (1 / 65536, -32768), np.int16, beta=0.6),
        "fused RELU6": methodcaller("add_fused_activation_case", RELU6),
        "fused RELU_N1_TO_1": methodcaller("add_fused_activation_case", RELU_N1_TO_1),
    },
    "conversions": {
        "int8 to int8": methodcaller("add_output_scale_case", "QUANTIZE"),
        "int8 to uint8": methodcaller("add_output_scale_case", "QUANTIZE", np.uint8),
        "int8 to int16": methodcaller("add_to_int16_case"),
        "int16 to int8": methodcaller("add_from_int16_case", np.int8),
        "int16 to int16": methodcaller("add_from_int16_case", np.int16),
    },
    "float input": {"float32 to int8": methodcaller("add_from_float_case")},
}


def _find_boundary_pair(add_case, seed, source, values):
    """Return two operator chains on either side of a rounding boundary, or [] if the search range has no boundary."""
    builder = BoundaryGraphBuilder(seed, source)
    # The scale is modified in place through this view, so tensors that share the array change with it.
    scale_bits = add_case(builder).scales.view(np.int32)

    def run_with_scale(bits):
        scale_bits[0] = bits
        # The operators are copied because the reference interpreter caches a lookup table for each operator object.
        return run_graph(Graph(source, builder.operators[-1].outputs, list(map(replace, builder.operators))), values)

    def copy_with_scale(bits):
        scale_bits[0] = bits
        return copy.deepcopy(builder.operators, {id(source): source})

    lower, upper = int(scale_bits[0]), int(scale_bits[0]) + SEARCH_RANGE_ULPS
    lower_output = run_with_scale(lower)
    if run_with_scale(upper) == lower_output:
        return []
    while upper - lower > 1:
        middle = (lower + upper) // 2
        lower, upper = (middle, upper) if run_with_scale(middle) == lower_output else (lower, middle)
    return [copy_with_scale(lower), copy_with_scale(upper)]


def build_boundary_model(family, pair_count):
    """Return (model, input values, case name of each output). Each case of `family` has `pair_count` pairs."""
    if family == "float input":
        source, values = Tensor("input", SHAPE, np.dtype(np.float32)), FLOAT_INPUT
    else:
        source, values = make_activation("input", SHAPE, 0.04, 0), INT8_INPUT
    case_names, chains = [], []
    for case_name, add_case in OPERATOR_FAMILIES[family].items():
        pairs = filter(None, (_find_boundary_pair(add_case, seed, source, values) for seed in range(20 * pair_count)))
        for _ in range(pair_count):
            chains += next(pairs)
            case_names += [case_name, case_name]
    operators = [operator for chain in chains for operator in chain]
    for index, operator in enumerate(operators):
        operator.output.name = f"{operator.kind.lower()}{index}"
    return Model(write_tflite(Graph(source, [chain[-1].output for chain in chains], operators))), values, case_names
