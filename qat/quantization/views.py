"""Strided views, which track layout changes during lowering without emitting operators.

TFLite tensors are channels-last and PyTorch tensors are usually channels-first. A traced reshape or permute therefore
changes only a `View` of a graph node's output. A transpose is emitted only if no existing node stores the elements in
the order that an operator needs.

For example, a convolution's node has the shape [1, 4, 6, 8], and PyTorch sees [1, 8, 4, 6]. That view has two strided
dimensions: 8 channels at stride 1, and 24 pixels at stride 8. The next convolution permutes the view to channels-last,
and the two dimensions merge into one of 192 elements at stride 1. The result is contiguous, so no transpose is needed.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch

from firmware_gen.tflite.graph import Shape
from qat.quantization.nodes import Node


class StridedDim(NamedTuple):
    size: int
    # In elements of the node's output.
    stride: int


@dataclass(frozen=True)
class View:
    """A PyTorch tensor of `shape`, whose elements are stored in the output of `node`."""

    node: Node
    shape: Shape
    # The loop nest, outermost first, that reads the node's elements in the row-major order of `shape`.
    dims: tuple[StridedDim, ...]

    @classmethod
    def from_node(cls, node: Node) -> View:
        """Return the contiguous view with the shape of `node`."""
        return cls(node, node.shape, _coalesce_dims([StridedDim(math.prod(node.shape), 1)]))

    @property
    def is_contiguous(self) -> bool:
        return len(self.dims) <= 1

    @property
    def storage_dims(self) -> list[StridedDim]:
        """`dims` in the node's storage order, which is by decreasing stride."""
        return sorted(self.dims, key=lambda dim: -dim.stride)

    def reshape(self, shape: Sequence[int]) -> View:
        return replace(self, shape=tuple(shape))

    def expand_to_rank(self, rank: int) -> View:
        """Prepend axes of size 1 until the view has `rank` axes."""
        return self.reshape((1,) * (rank - len(self.shape)) + self.shape)

    def permute(self, axis_order: Sequence[int]) -> View:
        """Return the view with its axes in `axis_order`. Call this only if `split_dims_by_axis()` is not None."""
        dims_by_axis = self.split_dims_by_axis()
        assert dims_by_axis is not None
        dims = _coalesce_dims(dim for axis in axis_order for dim in dims_by_axis[axis])
        return View(self.node, tuple(self.shape[axis] for axis in axis_order), dims)

    def split_dims_by_axis(self) -> list[list[StridedDim]] | None:
        """Return the strided dimensions that make up each axis of `shape`.

        Return None if an axis boundary does not divide a dimension evenly. For example, that happens if a 2x3 matrix is
        transposed and then reshaped to 2x3.
        """
        pending_dims, dims_by_axis = list(self.dims), []
        for remaining_size in self.shape:
            axis_dims: list[StridedDim] = []
            while remaining_size > 1:
                size, stride = pending_dims.pop(0)
                split_size = min(size, remaining_size)
                if size % split_size or remaining_size % split_size:
                    return None
                if split_size < size:
                    pending_dims.insert(0, StridedDim(size // split_size, stride))
                axis_dims.append(StridedDim(split_size, stride * size // split_size))
                remaining_size //= split_size
            dims_by_axis.append(axis_dims)
        return dims_by_axis

    def find_storage_axis_order(self) -> list[int]:
        """Return the axis order that matches the node's storage order, or the identity if no order does."""
        dims_by_axis, identity = self.split_dims_by_axis(), list(range(len(self.shape)))
        if dims_by_axis is None:
            return identity
        strides = [[dim.stride for dim in dims] for dims in dims_by_axis]
        strided_axes = sorted((axis for axis in identity if strides[axis]), key=lambda axis: -max(strides[axis]))
        if any(min(strides[outer]) < max(strides[inner]) for outer, inner in pairwise(strided_axes)):
            return identity
        # An axis of size 1 can go anywhere. Placing it where the node's shape also has a 1 avoids a reshape.
        unit_axes = [axis for axis in identity if not strides[axis]]
        matches_node = len(self.node.shape) == len(identity) and self.node.shape.count(1) == len(unit_axes)
        target_shape = self.node.shape if matches_node else self.shape
        return [(unit_axes if size == 1 else strided_axes).pop(0) for size in target_shape]

    def to_storage_order(self, rows: torch.Tensor) -> torch.Tensor:
        """Reorder the values in each of `rows` from the view's element order to the node's storage order.

        Each row has one value for each element of the view. The result has the shape [row count, element count].
        """
        split_rows = rows.reshape(-1, *(dim.size for dim in self.dims))
        permutation = 0, *(1 + self.dims.index(dim) for dim in self.storage_dims)
        return split_rows.permute(permutation).reshape(len(split_rows), -1)


def _coalesce_dims(dims: Iterable[StridedDim]) -> tuple[StridedDim, ...]:
    """Merge adjacent dimensions that are contiguous with each other, and drop those of size 1."""
    merged: list[StridedDim] = []
    for dim in dims:
        if merged and merged[-1].stride == dim.size * dim.stride:
            merged[-1] = StridedDim(merged[-1].size * dim.size, dim.stride)
        elif dim.size > 1:
            merged.append(dim)
    return tuple(merged)
