"""ONNX operators with weights, as PyTorch layers.

Each builder takes the node's attributes and constant inputs, and returns the layer, or None if no layer matches.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from firmware_gen.utils.arrays import Array
from qat.models.from_onnx.attributes import NodeAttributes


class PaddedConv(nn.Conv2d):
    """A convolution whose padding can be asymmetric, and can depend on the input size."""

    attributes: NodeAttributes

    def forward(self, x: Tensor) -> Tensor:
        top, left, bottom, right = self.attributes.compute_pads(x, self.kernel_size)
        if (top, left) != (bottom, right):
            x, top, left = functional.pad(x, (left, right, top, bottom)), 0, 0
        return functional.conv2d(x, self.weight, self.bias, self.stride, (top, left), self.dilation, self.groups)


class AnyRankBatchNorm(nn.BatchNorm2d):
    def _check_input_dim(self, input: Tensor) -> None:
        """Accept an input of any rank, as ONNX's BatchNormalization does."""


class AxisLayerNorm(nn.LayerNorm):
    """Normalizes over `axis` and all later axes. The weight and bias are broadcast, so they can have fewer axes."""

    axis: int

    def forward(self, x: Tensor) -> Tensor:
        if self.axis % x.ndim == 0:
            raise NotImplementedError("it normalizes over the batch axis")
        if self.axis % x.ndim == x.ndim - 1 and self.normalized_shape == (int(x.shape[-1]),):
            return super().forward(x)
        # The int8 export can normalize only the last axis, so merge the normalized axes into one.
        flat = x.flatten(self.axis)
        return (
            functional.layer_norm(flat, [int(flat.shape[-1])], eps=self.eps).reshape(x.shape) * self.weight + self.bias
        )


def _load_weights[Layer: nn.Module](layer: Layer, **values: Array | None) -> Layer:
    for name, array in values.items():
        if array is not None:
            getattr(layer, name).data.copy_(torch.tensor(array))
    return layer


def _build_convolution(attributes: NodeAttributes, weight: Array, bias: Array | None = None) -> nn.Module:
    if weight.ndim not in (3, 4):
        raise NotImplementedError("it has more than two spatial axes")
    groups, (output_channels, group_channels, *kernel_size) = attributes.get("group", 1), weight.shape
    geometry: Any = {"stride": attributes.get("strides", 1), "dilation": attributes.get("dilations", 1)}
    geometry |= {"kernel_size": tuple(kernel_size), "groups": groups, "bias": bias is not None}
    layer: nn.Module
    if weight.ndim == 3:
        before, after = attributes.get("pads", (0, 0))
        if before != after or attributes.get("auto_pad", "NOTSET").startswith("SAME"):
            raise NotImplementedError("a one-dimensional convolution must have symmetric, explicit pads")
        layer = nn.Conv1d(group_channels * groups, output_channels, padding=before, **geometry)
    else:
        layer = PaddedConv(group_channels * groups, output_channels, **geometry)
        layer.attributes = attributes
    return _load_weights(layer, weight=weight, bias=bias)


def _build_gemm(attributes: NodeAttributes, weight: Array, bias: Array | None = None) -> nn.Module | None:
    if attributes.get("transA") or (bias is not None and math.prod(bias.shape[:-1]) > 1):
        return None
    weight = (weight if attributes.get("transB") else weight.T) * attributes.get("alpha", 1)
    bias = np.zeros(1) if bias is None else bias.ravel() * attributes.get("beta", 1)
    return _load_weights(nn.Linear(weight.shape[1], len(weight)), weight=weight, bias=bias)


def _build_matmul(attributes: NodeAttributes, weight: Array) -> nn.Module | None:
    return _build_gemm(attributes, weight) if weight.ndim == 2 else None


def _build_batch_norm(
    attributes: NodeAttributes, weight: Array, bias: Array, mean: Array, variance: Array
) -> nn.Module:
    if attributes.get("training_mode") or attributes.output_count > 1:
        raise NotImplementedError("it was exported in training mode")
    layer = AnyRankBatchNorm(len(weight), attributes.get("epsilon", 1e-5))
    return _load_weights(layer, weight=weight, bias=bias, running_mean=mean, running_var=variance)


def _build_layer_norm(attributes: NodeAttributes, weight: Array, bias: Array | None = None) -> nn.Module:
    shape = weight.shape if bias is None else np.broadcast_shapes(weight.shape, bias.shape)
    layer = AxisLayerNorm(list(shape), attributes.get("epsilon", 1e-5))
    layer.axis = attributes.get("axis", -1)
    return _load_weights(layer, weight=weight, bias=bias)


LAYER_BUILDERS: dict[str, Callable[..., nn.Module | None]] = {
    "BatchNormalization": _build_batch_norm,
    "Conv": _build_convolution,
    "Gemm": _build_gemm,
    "LayerNormalization": _build_layer_norm,
    "MatMul": _build_matmul,
}
