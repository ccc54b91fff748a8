"""Reference kernels for convolutions, matrix multiplication and pooling.

Products are accumulated in float64, which represents every possible sum exactly and lets NumPy use BLAS.
"""

from collections.abc import Iterator

import numpy as np

from firmware_gen.reference import fixed_point as fp
from firmware_gen.reference.registry import clamp_output, offset_and_clamp, register_kernel, subtract_zero_point
from firmware_gen.tflite.graph import SAME, Operator, Shape
from firmware_gen.tflite.supported_operators import get_data_inputs
from firmware_gen.utils.arrays import Array

# Limits the padding that a corrupt kernel size or dilation can make the interpreter allocate.
MAX_DILATED_KERNEL_SIZE = 2**15


def _compute_output_size(operator: Operator, input_size: int, kernel_size: int, stride: int) -> int:
    """Return the number of window positions along one axis, for the padding mode of `operator`."""
    return -(-(input_size if operator.options["padding"] == SAME else input_size - kernel_size + 1) // stride)


def _get_window_geometry(operator: Operator, axis_name: str, kernel_size: int) -> tuple[int, int, int]:
    """Return the stride, the dilation and the dilated kernel size along the axis `axis_name`, "H" or "W"."""
    stride, dilation = operator.options[f"stride{axis_name}"], operator.options.get(f"dilation{axis_name}Factor", 1)
    dilated_size = (kernel_size - 1) * dilation + 1
    if min(stride, dilation, kernel_size) < 1 or dilated_size > MAX_DILATED_KERNEL_SIZE:
        raise ValueError(f"its stride {stride}, dilation {dilation} or kernel size {kernel_size} is out of range")
    return stride, dilation, dilated_size


def infer_convolution_shape(operator: Operator) -> Shape:
    """Return the output shape of a CONV_2D or a DEPTHWISE_CONV_2D from its input shapes, without running it."""
    source, weights = operator.inputs[:2]
    output_sizes = []
    for input_size, kernel_size, axis_name in zip(source.shape[1:3], weights.shape[1:3], "HW", strict=True):
        stride, _, dilated_size = _get_window_geometry(operator, axis_name, kernel_size)
        output_sizes.append(_compute_output_size(operator, input_size, dilated_size, stride))
    return source.shape[0], *output_sizes, weights.shape[0 if operator.kind == "CONV_2D" else 3]


def _iterate_kernel_positions(operator: Operator, x: Array, kernel_shape: Shape, pad_value: int = 0) -> Iterator[Array]:
    """For each kernel position in row-major order, yield the input pixels that the output pixels read there.

    Each result has shape [batch, output height, output width, input channels].
    """
    paddings, slices = [], []
    for input_size, kernel_size, axis_name in zip(x.shape[1:3], kernel_shape, "HW", strict=True):
        stride, dilation, dilated_size = _get_window_geometry(operator, axis_name, kernel_size)
        last_window_start = (_compute_output_size(operator, input_size, dilated_size, stride) - 1) * stride
        total_padding = max(0, last_window_start + dilated_size - input_size)
        paddings.append((total_padding // 2, total_padding - total_padding // 2))
        offsets = range(0, dilated_size, dilation)
        slices.append([slice(offset, offset + last_window_start + 1, stride) for offset in offsets])
    padded = np.pad(x, [(0, 0), *paddings, (0, 0)], constant_values=pad_value)
    return (padded[:, rows, columns] for rows in slices[0] for columns in slices[1])


def _compute_real_multipliers(operator: Operator) -> Array:
    """Return the ratio of the accumulator's scale to the output's, for each scale of the weights."""
    source, weights = get_data_inputs(operator)[0], operator.inputs[1]
    return weights.scales.astype(np.float64) * float(source.scale) / float(operator.output.scale)


def _requantize_output(operator: Operator, accumulators: Array, bias: Array | int = 0) -> Array:
    scaled = fp.requantize(accumulators.astype(np.int64) + bias, _compute_real_multipliers(operator))
    return offset_and_clamp(scaled, operator)


def _center_input(operator: Operator, x: Array) -> Array:
    """Return `x` minus the zero point of the first input of `operator`, as float64."""
    return x.astype(np.float64) - operator.inputs[0].zero_point


@register_kernel("CONV_2D")
def run_convolution(operator: Operator, x: Array, weights: Array, bias: Array | int = 0) -> Array:
    group_count = x.shape[3] // weights.shape[3]
    shifted_inputs = list(_iterate_kernel_positions(operator, _center_input(operator, x), weights.shape[1:3]))
    accumulators = []
    for group, filters in enumerate(np.split(weights, group_count)):
        im2col = np.concatenate([np.split(shifted, group_count, axis=3)[group] for shifted in shifted_inputs], axis=3)
        accumulators.append(np.tensordot(im2col, filters.reshape(len(filters), -1).T.astype(np.float64), 1))
    return _requantize_output(operator, np.concatenate(accumulators, axis=3), bias)


@register_kernel("DEPTHWISE_CONV_2D")
def run_depthwise_convolution(operator: Operator, x: Array, weights: Array, bias: Array | int = 0) -> Array:
    depth_multiplier = weights.shape[3] // x.shape[3]
    repeated = np.repeat(_center_input(operator, x), depth_multiplier, axis=3)
    shifted_inputs = _iterate_kernel_positions(operator, repeated, weights.shape[1:3])
    weights_by_position = weights.reshape(-1, weights.shape[3])
    accumulators = sum(shifted * weight for shifted, weight in zip(shifted_inputs, weights_by_position, strict=True))
    return _requantize_output(operator, np.asarray(accumulators), bias)


@register_kernel("TRANSPOSE_CONV")
def run_transposed_convolution(
    operator: Operator, output_shape: Array, weights: Array, x: Array, bias: Array | int = 0
) -> Array:
    """Scatters the product of each input pixel and the kernel into a padded output, and then crops the padding."""
    if tuple(output_shape[1:]) != operator.output.shape[1:]:
        raise ValueError(f"its shape input {output_shape.tolist()} is not its output's, {list(operator.output.shape)}")
    _, kernel_height, kernel_width, _ = weights.shape
    padded_sizes, scatter_slices, crop_slices = [], [], []
    axes = zip(x.shape[1:3], output_shape[1:3].tolist(), (kernel_height, kernel_width), "HW", strict=True)
    for input_size, output_size, kernel_size, axis_name in axes:
        stride = operator.options[f"stride{axis_name}"]
        # The corresponding forward convolution must map `output_size` to `input_size`.
        if stride < 1 or _compute_output_size(operator, output_size, kernel_size, stride) != input_size:
            raise ValueError(f"its stride {stride} does not map input size {input_size} to output size {output_size}")
        last_window_start = (input_size - 1) * stride
        padding = max(0, last_window_start + kernel_size - output_size) // 2
        padded_sizes.append(max(last_window_start + kernel_size, padding + output_size))
        scatter_slices.append([slice(offset, offset + last_window_start + 1, stride) for offset in range(kernel_size)])
        crop_slices.append(slice(padding, padding + output_size))
    accumulators = np.zeros((len(x), *padded_sizes, len(weights)))
    values = subtract_zero_point(x, operator.inputs[2]).astype(np.float64)
    for row, column in np.ndindex(kernel_height, kernel_width):
        products = values @ weights[:, row, column].T.astype(np.float64)
        accumulators[:, scatter_slices[0][row], scatter_slices[1][column]] += products
    return _requantize_output(operator, accumulators[:, crop_slices[0], crop_slices[1]], bias)


@register_kernel("FULLY_CONNECTED")
def run_fully_connected(operator: Operator, x: Array, weights: Array, bias: Array | int = 0) -> Array:
    rows = _center_input(operator, x).reshape(-1, weights.shape[1])
    accumulators = rows @ subtract_zero_point(weights, operator.inputs[1]).T
    return _requantize_output(operator, accumulators, bias).reshape(*operator.output.shape[:-1], len(weights))


@register_kernel("BATCH_MATMUL")
def run_batch_matmul(operator: Operator, lhs: Array, rhs: Array) -> Array:
    lhs, rhs = _center_input(operator, lhs), subtract_zero_point(rhs, operator.inputs[1]).astype(np.float64)
    lhs = lhs.swapaxes(-1, -2) if operator.options["adjX"] else lhs
    rhs = rhs.swapaxes(-1, -2) if operator.options["adjY"] else rhs
    accumulators = lhs @ rhs
    if operator.output.dtype == np.int8:
        return _requantize_output(operator, accumulators)
    if any(tensor.zero_point for tensor in (*operator.inputs, operator.output)):
        raise ValueError("its int16 tensors have nonzero zero points")
    # For int16, TFLM multiplies the 64-bit accumulators by a 16-bit significand, and rounds once.
    significand, exponent = fp.quantize_multiplier(_compute_real_multipliers(operator)[0])
    products, shift = accumulators.astype(np.int64) * fp.round_significand_to_int16(significand), 15 - int(exponent)
    return offset_and_clamp((products + (1 << (shift - 1))) >> shift, operator)


def _get_pool_shape(operator: Operator) -> Shape:
    return operator.options["filterHeight"], operator.options["filterWidth"]


@register_kernel("MAX_POOL_2D")
def run_max_pool(operator: Operator, x: Array) -> Array:
    shifted_inputs = list(_iterate_kernel_positions(operator, x, _get_pool_shape(operator), pad_value=-128))
    return clamp_output(np.max(shifted_inputs, axis=0), operator)


@register_kernel("AVERAGE_POOL_2D")
def run_average_pool(operator: Operator, x: Array) -> Array:
    """Padding is excluded from each window's count."""
    sums, counts = (
        np.asarray(sum(_iterate_kernel_positions(operator, values.astype(np.int64), _get_pool_shape(operator))))
        for values in (x, np.ones_like(x))
    )
    return clamp_output(np.sign(sums) * ((np.abs(sums) + counts // 2) // counts), operator)
