"""Builds seeded random int8 graphs with irregular sizes, every stride, dilation and padding, and extreme scales."""

import math

import numpy as np

from firmware_gen.harness.samples import generate_random_input
from firmware_gen.model.model import Model
from firmware_gen.tflite.graph import (
    NO_ACTIVATION,
    REFLECT,
    RELU,
    RELU6,
    RELU_N1_TO_1,
    SAME,
    SYMMETRIC,
    VALID,
    Graph,
    Operator,
    Tensor,
    join_inputs,
    make_activation,
    make_constant,
    make_int32_constant,
)
from firmware_gen.tflite.writer import write_tflite

CHANNEL_COUNTS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 32, 35, 48, 67)
# Limits on a tensor's element count, which keep the graphs fast to run.
MAX_BRANCH_SIZE, MAX_SIZE_TO_UPSAMPLE = 20_000, 6_000
# The value of INT32 in the schema's TensorType enum.
INT32 = 2
# The output scale and zero point that TFLite Micro (TFLM) requires of LOGISTIC and of an int8 SOFTMAX.
PROBABILITY_QPARAMS = 1 / 256, -128


class RandomGraphBuilder:
    """Appends operators with seeded random shapes, options and quantization to `operators`.

    "Generator" here means one of the methods that `list_generators` returns, not a Python generator. Each appends
    operators that read a rank-4 tensor `x`, and returns a rank-4 tensor. If `extreme` is set, scales and zero points
    can be far from those that suit the data, in order to cause saturation and rounding ties.
    """

    def __init__(self, seed, extreme):
        self.random, self.extreme = np.random.default_rng(seed), extreme
        self.operators = []
        # Tensors that a generator does not return, and that must be graph outputs in order to be checked.
        self.extra_outputs = []

    def choose(self, *choices):
        return choices[self.random.integers(len(choices))]

    def choose_integer(self, low, high):
        """Return an integer from `low` to `high`, inclusive."""
        return int(self.random.integers(low, high + 1))

    def choose_qparams(self, scale):
        """Return a scale near `scale`, and a zero point."""
        if self.extreme and self.choose(False, True):
            # Powers of two produce exact ties, where rounding rules differ.
            power_of_two = 2.0 ** (round(math.log2(scale)) + self.choose_integer(-3, 3))
            return power_of_two, self.choose(-128, 127, 0, self.choose_integer(-128, 127))
        return scale * 2 ** self.random.uniform(-0.7, 0.7), self.choose_integer(-60, 60)

    def choose_window_options(self, x, kernel_shape, can_dilate=True):
        """Return the output shape without its channel axis, and the padding, stride and dilation options."""
        options = {"padding": self.choose(SAME, SAME, VALID)}
        dilations = [self.choose(1, 1, 2, 3) if can_dilate else 1 for _ in kernel_shape]
        dilated_sizes = [(size - 1) * dilation + 1 for size, dilation in zip(kernel_shape, dilations, strict=True)]
        if any(dilated_size > size for dilated_size, size in zip(dilated_sizes, x.shape[1:3], strict=True)):
            options["padding"] = SAME
        output_sizes = []
        for axis_name, size, dilated_size, dilation in zip("HW", x.shape[1:3], dilated_sizes, dilations, strict=True):
            stride = options[f"stride{axis_name}"] = self.choose(1, 1, 2, 3)
            options |= {f"dilation{axis_name}Factor": dilation} if can_dilate else {}
            output_sizes.append(-(-(size if options["padding"] == SAME else size - dilated_size + 1) // stride))
        return (x.shape[0], *output_sizes), options

    def make_random_constant(self, shape, scale):
        """Return an int8 constant of `shape`, with a scale near `scale`."""
        tensor = make_activation("constant", tuple(shape), *self.choose_qparams(scale))
        tensor.data = self.random.integers(-128, 128, shape).astype(np.int8)
        return tensor

    def add_operator(self, kind, inputs, shape, qparams=None, dtype=np.int8, **options):
        """Append an operator and return its output. `qparams` (scale, zero point) defaults to that of `inputs[0]`."""
        name, shape = f"{kind.lower()}{len(self.operators)}", tuple(map(int, shape))
        output = make_activation(name, shape, *qparams, dtype) if qparams else inputs[0].derive_activation(name, shape)
        self.operators.append(Operator(kind, inputs, [output], options))
        return output

    def add_int32_operator(self, kind, inputs, shape, **options):
        """Append an operator whose output is an unquantized int32 tensor, and return that output."""
        output = Tensor(f"indices{len(self.operators)}", shape, np.dtype(np.int32))
        self.operators.append(Operator(kind, inputs, [output], options))
        return output

    def add_reshape(self, x, shape):
        return self.add_operator("RESHAPE", [x, make_int32_constant("shape", shape)], shape)

    def add_permutation(self, x, permutation):
        shape = [x.shape[axis] for axis in permutation]
        return self.add_operator("TRANSPOSE", [x, make_int32_constant("permutation", permutation)], shape)

    def add_rescale(self, x, scale=None):
        """Multiply `x` by a constant, keeping its int8 values. The output scale is `scale`, or else a random one."""
        scale = scale or 2 ** self.random.uniform(-6, -3)
        factor = make_constant("factor", np.int8([64]), [scale / float(x.scale) / 64])
        return self.add_operator("MUL", [x, factor], x.shape, (scale, x.zero_point))

    def add_weighted_operator(self, kind, x, weight_shape, output_shape, channel_axis, **options):
        """Append a convolution or a FULLY_CONNECTED with random weights. `channel_axis` is their output axis."""
        channel_count, is_convolution = weight_shape[channel_axis], kind.endswith("CONV_2D")
        is_int4 = is_convolution and self.choose_integer(0, 3) == 0
        max_weight = 7 if is_int4 else self.choose(127, 1) if self.extreme else 127
        values = self.random.integers(-max_weight - self.extreme, max_weight + 1, weight_shape).astype(np.int8)
        # Approximately the norm of one filter. Dividing the scales by it keeps the outputs in range.
        filter_norm = math.sqrt(values.size / channel_count) * max_weight * 0.8
        scale_count = self.choose(channel_count, channel_count, 1)
        scales = 2 ** self.random.uniform(-1 - 8 * self.extreme, 0.5, scale_count) / filter_norm
        if self.extreme and scale_count > 2:
            scales[1] *= 2.0**-30
        weights = make_constant("weights", values, scales, channel_axis)
        weights.is_int4 = is_int4
        bias_values = self.random.normal(0, 20 * filter_norm, channel_count).astype(np.int32)
        bias = make_constant("bias", bias_values, weights.scales * x.scale)
        inputs = [x, weights, bias] if is_convolution or self.choose(False, True) else [x, weights]
        qparams = self.choose_qparams(float(x.scale))
        activation = self.choose(NO_ACTIVATION, NO_ACTIVATION, RELU, RELU_N1_TO_1, RELU6)
        return self.add_operator(kind, inputs, output_shape, qparams, fusedActivationFunction=activation, **options)

    def add_convolution(self, x, kernel_shape=None):
        kernel_shape = kernel_shape or self.choose((3, 3), (3, 3), (1, 3), (5, 2), (2, 1))
        input_channels, output_channels = x.shape[3], self.choose(*CHANNEL_COUNTS)
        group_count = 2 if input_channels % 2 == output_channels % 2 == self.choose_integer(0, 2) == 0 else 1
        shape, options = self.choose_window_options(x, kernel_shape)
        weight_shape = output_channels, *kernel_shape, input_channels // group_count
        return self.add_weighted_operator("CONV_2D", x, weight_shape, (*shape, output_channels), 0, **options)

    def add_pointwise(self, x):
        return self.add_convolution(x, (1, 1))

    def add_depthwise(self, x):
        kernel_shape = self.choose((3, 3), (3, 3), (5, 5), (2, 2), (1, 4), (1, 1))
        multiplier = self.choose(1, 1, 2) if x.shape[3] < 9 else 1
        (shape, options), channel_count = self.choose_window_options(x, kernel_shape), x.shape[3] * multiplier
        weight_shape, output_shape = (1, *kernel_shape, channel_count), (*shape, channel_count)
        return self.add_weighted_operator(
            "DEPTHWISE_CONV_2D", x, weight_shape, output_shape, 3, depthMultiplier=multiplier, **options
        )

    def add_inverted_bottleneck(self, x):
        return self.add_depthwise(self.add_pad(self.add_silu(self.add_pointwise(x)), spatial_only=True))

    def add_linear(self, x, output_channels=None):
        output_channels = output_channels or self.choose(*CHANNEL_COUNTS)
        weight_shape, output_shape = (output_channels, x.shape[3]), (*x.shape[:3], output_channels)
        return self.add_weighted_operator("FULLY_CONNECTED", x, weight_shape, output_shape, 0, keepNumDims=True)

    def add_pool(self, x):
        is_global = self.choose(False, False, True)
        if is_global:
            kernel_shape, shape = x.shape[1:3], (x.shape[0], 1, 1)
            options = {"padding": VALID, "strideH": 1, "strideW": 1}
        else:
            kernel_shape = self.choose_integer(1, 3), self.choose_integer(1, 3)
            shape, options = self.choose_window_options(x, kernel_shape, can_dilate=False)
        options["filterHeight"], options["filterWidth"] = kernel_shape
        options["fusedActivationFunction"] = self.choose(NO_ACTIVATION, NO_ACTIVATION, NO_ACTIVATION, RELU)
        kind = self.choose("MAX_POOL_2D", "AVERAGE_POOL_2D", "AVERAGE_POOL_2D")
        return self.add_operator(kind, [x], (*shape, x.shape[3]), **options)

    def add_logistic(self, x):
        return self.add_operator("LOGISTIC", [x], x.shape, PROBABILITY_QPARAMS)

    def add_silu(self, x):
        x = x if 2**-9 < x.scale < 1 else self.add_rescale(x)
        return self.add_operator("MUL", [x, self.add_logistic(x)], x.shape, self.choose_qparams(float(x.scale) / 2))

    def add_table_lookup(self, x):
        signed_indices = self.add_int32_operator("CAST", [x], x.shape)
        indices = self.add_int32_operator("ADD", [signed_indices, make_int32_constant("offset", [128])], x.shape)
        return self.add_operator("GATHER", [self.make_random_constant((256,), float(x.scale)), indices], x.shape)

    def add_unary(self, x):
        x = self.add_rescale(x)
        kinds = "TANH", "LOGISTIC", "HARD_SWISH", "RELU", "RELU6", "LEAKY_RELU", "QUANTIZE", "RSQRT", "ABS", "ELU"
        kind = self.choose(*kinds)
        if kind == "RSQRT":
            return self.add_operator(kind, [self.add_logistic(x)], x.shape, self.choose_qparams(0.03))
        if kind == "RELU6":
            x = self.add_operator("QUANTIZE", [x], x.shape, (self.random.uniform(0.04, 0.1), -30))
            return self.add_operator(kind, [x], x.shape)
        required_qparams = {"TANH": (1 / 128, 0), "LOGISTIC": PROBABILITY_QPARAMS}
        qparams = required_qparams.get(kind) or self.choose_qparams(float(x.scale))
        options = {"alpha": self.choose(0.1, 0.3, 1.5)} if kind == "LEAKY_RELU" else {}
        return self.add_operator(kind, [x], x.shape, qparams, **options)

    def add_binary(self, x):
        kind = self.choose("ADD", "ADD", "SUB", "MUL", "MUL", "SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM")
        if self.choose(False, True):
            other = (
                self.add_reduction(x, keep_dims=True) if self.choose(False, True) else self.add_linear(x, x.shape[3])
            )
        else:
            broadcast_shape = [self.choose(1, size) for size in x.shape][self.choose_integer(0, 3) :]
            other = self.make_random_constant(broadcast_shape, float(x.scale))
        operands, max_scale = self.choose([x, other], [other, x]), float(max(x.scale, other.scale))
        if kind in ("MAXIMUM", "MINIMUM"):
            return self.add_operator(kind, operands, x.shape, (float(x.scale), x.zero_point))
        if kind == "SQUARED_DIFFERENCE":
            return self.add_rescale(self.add_operator(kind, operands, x.shape, self.choose_qparams(max_scale**2 * 100)))
        if kind == "MUL":
            scale = float(x.scale * other.scale) * self.choose(60, 1 if self.extreme else 60)
        else:
            scale = 1.5 * max_scale
        qparams, activation = self.choose_qparams(scale), self.choose(NO_ACTIVATION, NO_ACTIVATION, RELU)
        output = self.add_operator(kind, operands, x.shape, qparams, fusedActivationFunction=activation)
        return self.choose(self.add_silu, self.add_rescale)(output) if kind == "MUL" else output

    def add_reduction(self, x, keep_dims=None, kinds=("MEAN", "SUM")):
        axes, kind = self.choose([1], [2], [-1], [1, 2], [3, 1], [1, 2, 3], [2, 3]), self.choose(*kinds)
        reduced_axes = {axis % 4 for axis in axes}
        rank_4_shape = [1 if axis in reduced_axes else size for axis, size in enumerate(x.shape)]
        squeezed_shape = [size for axis, size in enumerate(x.shape) if axis not in reduced_axes]
        scale_factor = (x.size / math.prod(rank_4_shape)) ** (0.8 if kind == "SUM" else -0.2)
        keep_dims = keep_dims or self.choose(True, False)
        qparams = self.choose_qparams(float(x.scale) * scale_factor) if kind in ("MEAN", "SUM") else None
        inputs, shape = [x, make_int32_constant("axes", axes)], rank_4_shape if keep_dims else squeezed_shape
        output = self.add_operator(kind, inputs, shape, qparams, keepDims=keep_dims)
        return output if keep_dims else self.add_reshape(output, rank_4_shape)

    def add_softmax(self, x):
        # TFLM aborts if the exponentials of a row sum to 512 or more.
        if x.shape[3] > 500:
            return x
        x = self.add_rescale(x, 2 ** self.random.uniform(-8, 0))
        return self.add_operator("SOFTMAX", [x], x.shape, PROBABILITY_QPARAMS, beta=self.choose(1.0, 0.6))

    def add_l2_normalization(self, x):
        return self.add_operator("L2_NORMALIZATION", [x], x.shape, (1 / 128, 0))

    def add_matmul(self, x):
        """Multiply `x` by its own ReLU, with one of the two transposed."""
        rhs = self.add_operator("RELU", [x], x.shape, self.choose_qparams(float(x.scale)))
        *batch_shape, row_count, column_count = x.shape
        transposes_lhs = self.choose(True, False)
        size, depth = (column_count, row_count) if transposes_lhs else (row_count, column_count)
        qparams = self.choose_qparams(float(x.scale * rhs.scale) * 60 * depth**0.7)
        options = {"adjX": transposes_lhs, "adjY": not transposes_lhs}
        return self.add_rescale(
            self.add_operator("BATCH_MATMUL", [x, rhs], (*batch_shape, size, size), qparams, **options)
        )

    def add_int16_attention(self, x):
        scores = self.add_matmul(x)
        values = x if scores.shape[3] == x.shape[2] else self.add_permutation(x, [0, 1, 3, 2])
        weights = self.add_operator("SOFTMAX", [scores], scores.shape, (1 / 65536, -32768), np.int16, beta=1.0)
        weights = self.add_operator("QUANTIZE", [weights], scores.shape, (1 / 32768, 0), np.int16)
        int16_values = self.add_operator("QUANTIZE", [values], values.shape, (float(x.scale) / 128, 0), np.int16)
        product_qparams = float(x.scale) / self.random.uniform(90, 300), 0
        product = self.add_operator("BATCH_MATMUL", [weights, int16_values], values.shape, product_qparams, np.int16)
        self.extra_outputs.append(product)
        return self.add_operator("QUANTIZE", [product], values.shape, self.choose_qparams(float(x.scale)))

    def add_pad(self, x, spatial_only=False):
        paddings = np.array([(0, 0), *([self.choose_integer(0, 2), self.choose_integer(0, 2)] for _ in range(3))])
        if spatial_only:
            paddings[3] = 0
        inputs, shape = [x, make_int32_constant("paddings", paddings)], x.shape + paddings.sum(1)
        if spatial_only or self.choose(False, True):
            return self.add_operator("PAD", inputs, shape)
        pad_value = x.derive_activation("value", (1,))
        pad_value.data = np.int8([self.choose_integer(-128, 127)])
        return self.add_operator("PADV2", [*inputs, pad_value], shape)

    def add_transpose(self, x):
        x = self.add_permutation(x, [0, *self.random.permutation([1, 2, 3])])
        batch_size, height, width, channel_count = x.shape
        return x if self.choose(True, False) else self.add_reshape(x, (batch_size, width, height, channel_count))

    def add_slice(self, x):
        begins = [0, *(self.choose_integer(0, size // 2) for size in x.shape[1:])]
        if self.choose(False, True):
            max_sizes = [size - begin for size, begin in zip(x.shape, begins, strict=True)]
            sizes = [self.choose_integer((max_size + 1) // 2, max_size) for max_size in max_sizes]
            inputs = [x, make_int32_constant("begin", begins), make_int32_constant("size", sizes)]
            return self.add_operator("SLICE", inputs, sizes)
        strides, begin_mask = [1, *(self.choose(1, 2, -1) for _ in range(3))], self.choose(0b0000, 0b0010, 0b1110)
        starts = [None if begin_mask >> axis & 1 else begin for axis, begin in enumerate(begins)]
        shape = [len(range(size)[start::stride]) for size, start, stride in zip(x.shape, starts, strides, strict=True)]
        arguments = [make_int32_constant("argument", values) for values in (begins, [0] * 4, strides)]
        return self.add_operator("STRIDED_SLICE", [x, *arguments], shape, beginMask=begin_mask, endMask=0b1111)

    def add_concatenation(self, x):
        """Concatenate `x` with its ReLU and, half of the time, split the result in two along a random axis."""
        axis, shape = self.choose_integer(1, 3), list(x.shape)
        shape[axis] *= 2
        concatenated = self.add_operator(
            "CONCATENATION", [self.add_operator("RELU", [x], x.shape), x], shape, axis=axis
        )
        if self.choose(False, True):
            return concatenated
        axis = self.choose(*(axis for axis in (1, 2, 3) if shape[axis] % 2 == 0))
        shape[axis] //= 2
        halves = [x.derive_activation(f"half{len(self.operators)}_{index}", tuple(shape)) for index in range(2)]
        inputs = [make_int32_constant("axis", axis), concatenated]
        self.operators.append(Operator("SPLIT", inputs, halves, {"numSplits": 2}))
        self.extra_outputs.append(halves[0])
        return halves[1]

    def add_expand_and_squeeze(self, x):
        expanded_shape = x.shape[0], 1, *x.shape[1:]
        expanded = self.add_operator("EXPAND_DIMS", [x, make_int32_constant("axis", [1])], expanded_shape)
        return self.add_operator("SQUEEZE", [expanded], x.shape, squeezeDims=[1])

    def add_transposed_convolution(self, x):
        if x.size > MAX_SIZE_TO_UPSAMPLE:
            return x
        padding, output_channels = self.choose(SAME, VALID), self.choose(*CHANNEL_COUNTS[:9])
        kernel_shape = self.choose_integer(1, 4), self.choose_integer(1, 4)
        strides = self.choose_integer(1, 3), self.choose_integer(1, 3)
        # Any output size is valid if the corresponding forward convolution maps it to the input size.
        output_sizes = [
            (size - 1) * stride + self.choose_integer(1, stride) + (kernel_size - 1) * (padding == VALID)
            for size, stride, kernel_size in zip(x.shape[1:3], strides, kernel_shape, strict=True)
        ]
        weight_shape, shape = (output_channels, *kernel_shape, x.shape[3]), (x.shape[0], *output_sizes, output_channels)
        options = {"padding": padding, "strideH": strides[0], "strideW": strides[1]}
        output = self.add_weighted_operator("TRANSPOSE_CONV", x, weight_shape, shape, 0, **options)
        # The inputs of TRANSPOSE_CONV are the output shape, the weights, the activation and the bias.
        inputs = self.operators[-1].inputs
        inputs[:2] = make_int32_constant("shape", shape), inputs[1], x
        return output

    def add_resize(self, x):
        max_ratio = 3 if x.size < MAX_SIZE_TO_UPSAMPLE else 1
        output_sizes = [
            self.choose(size * self.choose_integer(1, max_ratio), self.choose_integer(1, max_ratio * size))
            for size in x.shape[1:3]
        ]
        kind = self.choose("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        enabled_option = self.choose(None, "alignCorners", "halfPixelCenters")
        options = {name: name == enabled_option for name in ("alignCorners", "halfPixelCenters")}
        inputs = [x, make_int32_constant("size", output_sizes)]
        return self.add_operator(kind, inputs, (x.shape[0], *output_sizes, x.shape[3]), **options)

    def add_prelu(self, x):
        slope_shape = self.choose(x.shape[3:], (1, 1, x.shape[3]), x.shape[1:], (x.shape[2], 1), (1,))
        slopes = self.make_random_constant(slope_shape, 0.005)
        return self.add_operator("PRELU", [x, slopes], x.shape, self.choose_qparams(float(x.scale)))

    def add_division(self, x):
        if self.choose(False, True):
            divisor = self.make_random_constant(self.choose((1,), x.shape[3:], x.shape[1:]), 0.01)
            divisor.data[divisor.data == divisor.zero_point] ^= 1
        else:
            # The offset keeps this divisor at least 20 LSBs above zero.
            source = x if self.choose(True, False) else self.add_reduction(x, keep_dims=True)
            gate, offset = self.add_logistic(self.add_rescale(source)), make_activation("offset", (1,), 1 / 256, 0)
            offset.data = np.int8([30])
            divisor = self.add_operator("ADD", [gate, offset], gate.shape, (1.3 / 256, -128))
        qparams = float(x.scale / divisor.scale) / self.random.uniform(70, 200), self.choose_integer(-60, 60)
        activation = self.choose(NO_ACTIVATION, NO_ACTIVATION, RELU)
        return self.add_rescale(
            self.add_operator("DIV", [x, divisor], x.shape, qparams, fusedActivationFunction=activation)
        )

    def add_min_or_max(self, x):
        """Add an ARG_MAX or ARG_MIN as an extra output, and return the output of a REDUCE_MAX or REDUCE_MIN."""
        axis, kind = self.choose(1, 2, 3, -1), self.choose("ARG_MAX", "ARG_MIN")
        inputs, shape = [x, make_int32_constant("axis", axis)], tuple(np.delete(x.shape, axis).tolist())
        self.extra_outputs.append(self.add_int32_operator(kind, inputs, shape, outputType=INT32))
        return self.add_reduction(x, kinds=("REDUCE_MAX", "REDUCE_MIN"))

    def add_log_softmax(self, x):
        x = self.add_rescale(x, 2 ** self.random.uniform(-7, 0))
        return self.add_operator("LOG_SOFTMAX", [x], x.shape, (1 / 16, 127))

    def add_space_to_depth(self, x):
        """Mirror-pad `x` to a multiple of the block size, apply SPACE_TO_DEPTH and, half of the time, invert it."""
        block_size, mode = self.choose(2, 2, 3), self.choose(REFLECT, SYMMETRIC)
        if min(x.shape[1:3]) <= block_size:
            return x
        top, left = self.choose_integer(0, 2), self.choose_integer(0, 2)
        bottom, right = -(x.shape[1] + top) % block_size, -(x.shape[2] + left) % block_size
        paddings = np.array([(0, 0), (top, bottom), (left, right), (0, 0)])
        inputs = [x, make_int32_constant("paddings", paddings)]
        padded = self.add_operator("MIRROR_PAD", inputs, x.shape + paddings.sum(1), mode=mode)
        batch_size, height, width, channel_count = padded.shape
        shape = batch_size, height // block_size, width // block_size, channel_count * block_size**2
        output = self.add_operator("SPACE_TO_DEPTH", [padded], shape, blockSize=block_size)
        if self.choose(False, True):
            return output
        activated = self.add_operator("RELU", [output], shape)
        return self.add_operator("DEPTH_TO_SPACE", [activated], padded.shape, blockSize=block_size)

    def add_unpack_and_pack(self, x):
        """Split off up to three slices of `x`, unpack them, and pack them in reverse order along a random axis."""
        axis, slice_count = self.choose_integer(1, 3), self.choose_integer(1, 3)
        if x.shape[axis] <= slice_count:
            return x
        sizes = slice_count, x.shape[axis] - slice_count
        head, tail = (
            x.derive_activation(f"part{len(self.operators)}_{index}", (*x.shape[:axis], size, *x.shape[axis + 1 :]))
            for index, size in enumerate(sizes)
        )
        split_sizes = make_int32_constant("sizes", self.choose(sizes, (slice_count, -1)))
        split_axis = make_int32_constant("axis", self.choose(axis, axis - 4))
        slice_shape = x.shape[:axis] + x.shape[axis + 1 :]
        slices = [
            x.derive_activation(f"slice{len(self.operators)}_{index}", slice_shape) for index in range(slice_count)
        ]
        self.operators += [
            Operator("SPLIT_V", [x, split_sizes, split_axis], [head, tail], {"numSplits": 2}),
            Operator("UNPACK", [head], slices, {"num": slice_count, "axis": self.choose(axis, axis - 4)}),
        ]
        self.extra_outputs.append(tail)
        axis = self.choose_integer(1, 3)
        shape = *slice_shape[:axis], slice_count, *slice_shape[axis:]
        return self.add_operator("PACK", slices[::-1], shape, valuesCount=slice_count, axis=self.choose(axis, axis - 4))

    def add_reindexing(self, x):
        """Add a gather, a reversal, a broadcast or a channel shuffle."""
        axis = self.choose_integer(1, 3)
        kind = self.choose("GATHER", "GATHER_ND", "REVERSE_V2", "BROADCAST_TO", "channel shuffle")
        batch_size, _, _, channel_count = x.shape
        if kind == "GATHER":
            indices = self.random.integers(0, x.shape[axis], self.choose_integer(1, 9))
            shape = *x.shape[:axis], len(indices), *x.shape[axis + 1 :]
            return self.add_operator(kind, [x, make_int32_constant("indices", indices)], shape, axis=axis)
        if kind == "GATHER_ND":
            indices = make_int32_constant("indices", self.random.integers(0, x.shape[:3], (batch_size, 3, 4, 3)))
            return self.add_operator(kind, [x, indices], (batch_size, 3, 4, channel_count))
        if kind == "REVERSE_V2":
            return self.add_operator(kind, [x, make_int32_constant("axes", [axis])], x.shape)
        if kind == "BROADCAST_TO":
            inputs = [self.add_reduction(x, keep_dims=True), make_int32_constant("shape", x.shape)]
            return self.add_operator(kind, inputs, x.shape)
        group_count = next(count for count in (3, 2, 1) if channel_count % count == 0)
        grouped = self.add_reshape(x, (x.size // channel_count, group_count, channel_count // group_count))
        return self.add_reshape(self.add_permutation(grouped, [0, 2, 1]), x.shape)

    def list_generators(self):
        """Return methods that cover every supported operator. Those for operators with many kernels are repeated."""
        repeated_generators = [
            self.add_convolution,
            self.add_pointwise,
            self.add_depthwise,
            self.add_inverted_bottleneck,
            self.add_binary,
            self.add_binary,
        ]
        return [
            *(2 * repeated_generators),
            *(self.add_linear, self.add_pool, self.add_silu, self.add_unary, self.add_reduction, self.add_softmax),
            *(self.add_l2_normalization, self.add_matmul, self.add_prelu, self.add_division, self.add_min_or_max),
            *(self.add_log_softmax, self.add_resize, self.add_pad, self.add_transpose, self.add_slice),
            *(self.add_concatenation, self.add_expand_and_squeeze, self.add_space_to_depth, self.add_unpack_and_pack),
            *(self.add_reindexing, self.add_transposed_convolution, self.add_int16_attention, self.add_table_lookup),
        ]

    def add_graph_input(self):
        """Return an int8, uint8 or float32 graph input, and the int8 tensor that it is converted to."""
        batch_size, height, width = self.choose(1, 1, 1, 2), self.choose_integer(5, 19), self.choose_integer(5, 19)
        shape = batch_size, height, width, self.choose(1, 3, 3, 8, 19)
        dtype = self.choose(np.int8, np.int8, np.uint8, np.float32)
        if dtype == np.int8:
            graph_input = make_activation("input", shape, *self.choose_qparams(0.05))
            return graph_input, graph_input
        if dtype == np.float32:
            graph_input = Tensor("input", shape, np.dtype(dtype))
        else:
            graph_input = make_activation("input", shape, 0.05, 120, dtype)
        qparams = self.choose((0.05, -8), self.choose_qparams(0.05))
        return graph_input, self.add_operator("QUANTIZE", [graph_input], shape, qparams)

    def add_output_conversion(self, x):
        """Return `x` or, one time in four, its conversion to uint8 or float32."""
        dtype = self.choose(*[np.int8] * 6, np.uint8, np.float32)
        if dtype == np.uint8:
            return self.add_operator("QUANTIZE", [x], x.shape, (float(x.scale), x.zero_point + 128), np.uint8)
        if dtype == np.float32:
            self.operators.append(Operator("DEQUANTIZE", [x], [Tensor(f"{x.name}/float", x.shape, np.dtype(dtype))]))
            return self.operators[-1].output
        return x

    def build_model(self, graph_input, outputs, **graph_fields):
        """Return the `Model` of the operators that `outputs` depend on."""
        return Model(write_tflite(Graph(graph_input, outputs, self.operators, **graph_fields).prune_dead_operators()))


def build_random_model(seed, rounds=1):
    """Return a wide graph in which every generator is used `rounds` times. An odd `seed` gives extreme quantization.

    Each graph output comes from a chain of at most two generators, so that a generator's input is rarely saturated.
    """
    builder = RandomGraphBuilder(seed, extreme=seed % 2)
    graph_input, int8_input = builder.add_graph_input()
    channel_counts = builder.choose(16, 32, 48), builder.choose(*CHANNEL_COUNTS)
    roots = [int8_input, *(builder.add_linear(int8_input, channel_count) for channel_count in channel_counts)]
    generators, outputs = list(builder.random.permutation(builder.list_generators() * rounds)), []
    while generators:
        x = builder.choose(*roots)
        for _ in range(builder.choose_integer(1, 2)):
            x = generators.pop()(x) if generators else x
        outputs.append(builder.add_output_conversion(x))
    outputs = [output for output in dict.fromkeys(outputs + builder.extra_outputs) if output is not graph_input]
    return builder.build_model(graph_input, outputs)


def build_deep_model(seed, block_count=14):
    """Return a deep graph of `block_count` residual blocks. The residual additions keep the values varied.

    Each branch starts at a random earlier block, so that tensors have several consumers and long live ranges.
    """
    builder = RandomGraphBuilder(seed, extreme=False)
    graph_input, int8_input = builder.add_graph_input()

    def add_projection(x, channel_count):
        return builder.add_rescale(builder.add_linear(x, channel_count), 0.05)

    block_outputs, branch_outputs = [add_projection(int8_input, builder.choose(8, 12, 17))], []
    for _ in range(block_count):
        shortcut = block_outputs[-1]
        branch = builder.choose(shortcut, *block_outputs)
        for _ in range(builder.choose_integer(1, 3)):
            branch = builder.choose(*builder.list_generators())(branch) if branch.size < MAX_BRANCH_SIZE else branch
        if branch.shape[:3] != shortcut.shape[:3]:
            # The shapes differ, so add the branch's spatial mean instead. A mean could hide a wrong value, so the
            # branch itself also becomes a graph output.
            branch_outputs.append(branch)
            inputs, shape = [branch, make_int32_constant("axes", [1, 2])], (branch.shape[0], 1, 1, branch.shape[3])
            branch = builder.add_operator("MEAN", inputs, shape, keepDims=True)
        addends = [shortcut, add_projection(branch, shortcut.shape[3])]
        block_outputs.append(builder.add_operator("ADD", addends, shortcut.shape, builder.choose_qparams(0.08)))
    outputs = list(dict.fromkeys([block_outputs[-1], *branch_outputs, *builder.extra_outputs]))
    return builder.build_model(graph_input, outputs)


def build_long_attention_model(seed):
    """Return int16 attention over 390 to 600 tokens.

    At that length, the softmax kernel builds a table per row, and the matmul's sums exceed 32 bits.
    """
    builder = RandomGraphBuilder(seed, extreme=False)
    shape = 1, 1, builder.choose_integer(390, 600), builder.choose(5, 9, 20)
    tokens = make_activation("tokens", shape, 0.02, builder.choose_integer(-9, 9))
    # Always take the last choice. `add_matmul` then keeps its left-hand side untransposed, and attends over the tokens.
    builder.choose = lambda *choices: choices[-1]
    output = builder.add_int16_attention(tokens)
    return builder.build_model(tokens, [output, *builder.extra_outputs])


def generate_test_inputs(model, count=3):
    """Return `count` seeded random inputs for `model`, followed by the all-minimum and the all-maximum input."""

    def get_limits(dtype):
        return (-1e3, 1e3) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)

    def make_constant_input(limit_index):
        tensors = model.graph.inputs
        return join_inputs([np.full(x.shape, get_limits(x.dtype)[limit_index], x.dtype) for x in tensors])

    random_inputs = [generate_random_input(model, seed) for seed in range(count)]
    return [*random_inputs, make_constant_input(0), make_constant_input(1)]
