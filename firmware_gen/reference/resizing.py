"""Reference kernels for nearest-neighbor and bilinear resizing."""

import numpy as np

from firmware_gen.reference import fixed_point as fp
from firmware_gen.reference.registry import register_kernel
from firmware_gen.tflite.graph import Operator
from firmware_gen.tflite.supported_operators import MAX_TENSOR_ELEMENTS
from firmware_gen.utils.arrays import Array

# Bilinear resizing uses fixed-point pixel coordinates with this many fraction bits.
FRACTION_BITS = 10
ONE_PIXEL = 1 << FRACTION_BITS


def _list_resized_axes(x: Array, size: Array) -> list[tuple[int, int, int]]:
    """Return the axis, the input size and the output size, for the height and then for the width."""
    batch_size, _, _, channel_count = x.shape
    if size.min() < 1 or batch_size * channel_count * size.prod(dtype=np.float64) > MAX_TENSOR_ELEMENTS:
        raise ValueError(f"its size {size.tolist()} is out of range")
    return list(zip((1, 2), x.shape[1:3], size.tolist(), strict=True))


@register_kernel("RESIZE_NEAREST_NEIGHBOR")
def run_resize_nearest(operator: Operator, x: Array, size: Array) -> Array:
    aligns_corners, has_half_pixel_centers = operator.options["alignCorners"], operator.options["halfPixelCenters"]
    for axis, input_size, output_size in _list_resized_axes(x, size):
        corner_offset = int(aligns_corners and output_size > 1)
        ratio = np.float32(input_size - corner_offset) / np.float32(output_size - corner_offset)
        coordinates = (np.arange(output_size, dtype=np.float32) + np.float32(has_half_pixel_centers / 2)) * ratio
        indices = fp.round_half_away_from_zero(coordinates) if aligns_corners else coordinates.astype(np.intp)
        x = x.take(np.minimum(indices, input_size - 1), axis)
    return x


@register_kernel("RESIZE_BILINEAR")
def run_resize_bilinear(operator: Operator, x: Array, size: Array) -> Array:
    aligns_corners, has_half_pixel_centers = operator.options["alignCorners"], operator.options["halfPixelCenters"]
    if aligns_corners and has_half_pixel_centers:
        raise ValueError("it sets both alignCorners and halfPixelCenters")
    values = x.astype(np.int64)
    for axis, input_size, output_size in _list_resized_axes(x, size):
        corner_offset = int(aligns_corners and output_size > 1)
        input_span, output_span = input_size - corner_offset, output_size - corner_offset
        ratio = (ONE_PIXEL * input_span + output_span // 2) // output_span
        coordinates = np.arange(output_size) * ratio + (ratio // 2 - ONE_PIXEL // 2 if has_half_pixel_centers else 0)
        lower_indices = np.maximum(coordinates // ONE_PIXEL, 0)
        upper_indices = np.minimum(-(-coordinates // ONE_PIXEL), input_size - 1)
        if lower_indices.max() >= input_size:
            raise ValueError(f"TFLM would read past its input when resizing from {input_size} to {output_size}")
        weights = (coordinates - ONE_PIXEL * lower_indices).reshape(-1, *[1] * (3 - axis))
        values = values.take(lower_indices, axis) * (ONE_PIXEL - weights) + values.take(upper_indices, axis) * weights
    return fp.divide_by_power_of_two(values, 2 * FRACTION_BITS).astype(np.int8)
