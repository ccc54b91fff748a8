"""Implements ONNX's MaxPool and AveragePool, including the asymmetric padding that PyTorch's pools lack."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from qat.models.from_onnx.attributes import NodeAttributes


@dataclass(frozen=True)
class _PoolAxis:
    """The geometry of a pool along one spatial axis."""

    input_size: int
    kernel_size: int
    stride: int
    pad_before: int
    pad_after: int
    output_size: int

    @property
    def covered_pad_after(self) -> int:
        """The number of positions that the last window extends past the input. `ceil_mode` can increase it."""
        return max(0, (self.output_size - 1) * self.stride + self.kernel_size - self.pad_before - self.input_size)

    @property
    def has_same_padding(self) -> bool:
        """Whether the windows are those of TFLite's SAME padding mode."""
        is_centered = self.covered_pad_after - self.pad_before in (0, 1)
        return is_centered and self.output_size == math.ceil(self.input_size / self.stride)

    def count_windows(self, pad_before: int, pad_after: int, ceil_mode: bool) -> int:
        max_window_start = self.input_size + pad_before + pad_after - self.kernel_size
        count = (math.ceil if ceil_mode else math.floor)(max_window_start / self.stride) + 1
        # `ceil_mode` adds no window that would start in the padding.
        return count - (ceil_mode and (count - 1) * self.stride >= self.input_size + pad_before)


def build_pool(attributes: NodeAttributes, is_average: bool) -> Callable[[Tensor], Tensor]:
    kernel_size, strides = attributes.get("kernel_shape"), attributes.get("strides", (1, 1))
    if len(kernel_size) != 2 or max(attributes.get("dilations", [1])) > 1:
        raise NotImplementedError("it must be over two axes, with no dilation")

    def pool(x: Tensor) -> Tensor:
        pads, axes = attributes.compute_pads(x, kernel_size), []
        for index, size in enumerate(x.shape[2:]):
            axis = _PoolAxis(int(size), kernel_size[index], strides[index], pads[index], pads[index + 2], 0)
            output_size = axis.count_windows(axis.pad_before, axis.pad_after, bool(attributes.get("ceil_mode")))
            if output_size < 1:
                raise ValueError(f"a pool's kernel, {kernel_size}, is larger than its input, {list(x.shape[2:])}")
            axes.append(replace(axis, output_size=output_size))
        return _average_pool(x, axes, bool(attributes.get("count_include_pad"))) if is_average else _max_pool(x, axes)

    return pool


def _try_torch_pool(pool: Callable[..., Tensor], x: Tensor, axes: list[_PoolAxis]) -> Tensor | None:
    """Return the result of one PyTorch pool with exactly the windows of `axes`, or None if there is no such pool."""
    padding = [axis.pad_before for axis in axes]
    if any(2 * axis.pad_before > axis.kernel_size for axis in axes):
        return None
    for ceil_mode in (False, True):
        if all(axis.count_windows(axis.pad_before, axis.pad_before, ceil_mode) == axis.output_size for axis in axes):
            return pool(x, *_get_geometry(axes), padding, ceil_mode=ceil_mode)
    return None


def _get_geometry(axes: list[_PoolAxis]) -> tuple[list[int], list[int]]:
    """Return the `kernel_size` and `stride` arguments of a PyTorch pool."""
    return [axis.kernel_size for axis in axes], [axis.stride for axis in axes]


def _max_pool(x: Tensor, axes: list[_PoolAxis]) -> Tensor:
    if (pooled := _try_torch_pool(functional.max_pool2d, x, axes)) is not None:
        return pooled
    # A window that overlaps the padding also contains the edge, so repeating the edge leaves its maximum unchanged.
    for dimension, axis in enumerate(axes, 2):
        first, last = x.narrow(dimension, 0, 1), x.narrow(dimension, axis.input_size - 1, 1)
        x = torch.cat([*[first] * axis.pad_before, x, *[last] * axis.covered_pad_after], dimension)
    return functional.max_pool2d(x, *_get_geometry(axes))


def _average_pool(x: Tensor, axes: list[_PoolAxis], count_include_pad: bool) -> Tensor:
    if count_include_pad:
        x = _pad_with_zeros(x, [(axis.pad_before, min(axis.pad_after, axis.covered_pad_after)) for axis in axes])
        sizes = zip(axes, map(int, x.shape[2:]), strict=True)
        axes = [replace(axis, input_size=size, pad_before=0, pad_after=0) for axis, size in sizes]
    widths = [(axis.pad_before, axis.covered_pad_after) for axis in axes]
    # TFLite's average pool can exclude padding only in SAME mode. For any other padding, average the zero-padded input
    # and divide by the fraction of each window that is not padding.
    if not any(map(any, widths)) or all(axis.has_same_padding for axis in axes):
        pooled = _try_torch_pool(partial(functional.avg_pool2d, count_include_pad=False), x, axes)
        if pooled is not None:
            return pooled
    ones = torch.ones(1, 1, *(axis.input_size for axis in axes), device=x.device)
    means, valid_fractions = (
        functional.avg_pool2d(_pad_with_zeros(values, widths), *_get_geometry(axes)) for values in (x, ones)
    )
    return means / valid_fractions


def _pad_with_zeros(x: Tensor, widths: list[tuple[int, int]]) -> Tensor:
    return functional.pad(x, [*widths[1], *widths[0]]) if any(map(any, widths)) else x
