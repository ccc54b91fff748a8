"""Rules that lower traced PyTorch convolutions, linear layers, BatchNorm and LayerNorm to nodes of the quantized graph.

A `Call` is a traced ATen call that depends on the image. A `View` is a PyTorch tensor stored in a node's output.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from qat.quantization.convolution import ConvNode, ConvParams
from qat.quantization.layer_norm import MeanSubtraction, PaddedL2Normalization
from qat.quantization.lowering import Lowering, UnsupportedOperatorError, permute_shape, register_rule
from qat.quantization.nodes import (
    L2_NORMALIZATION_QPARAMS,
    MAX_TRANSPOSE_RANK,
    Node,
    OperatorNode,
    make_quantized_operator,
    make_reduction,
)
from qat.quantization.quantizers import ActivationQuantizer
from qat.quantization.rules.data_movement import make_zero_padding
from qat.quantization.tracing import Call
from qat.quantization.views import View

# The axis order that converts NCHW to NHWC.
CHANNELS_LAST = (0, 2, 3, 1)
# Exporting a LayerNorm's epsilon costs two tensor copies, so an epsilon up to this value is dropped. PyTorch's
# default (1e-5) is below this threshold, and Keras's default (1e-3) is above it.
MAX_DROPPED_EPSILON = 2e-5


def to_size_pair(sizes: Sequence[int]) -> tuple[int, int]:
    """Return (height, width) from an ATen size argument, which can have one value for both."""
    return sizes[0], sizes[-1]


def _get_weight_and_bias(call: Call) -> tuple[Tensor, Tensor]:
    weight, bias = call.arguments["weight"], call.arguments["bias"]
    if isinstance(weight, Call) or isinstance(bias, Call):
        raise UnsupportedOperatorError("its weights depend on the image")
    return weight, torch.zeros(len(weight)) if bias is None else bias


@register_rule("conv2d", "conv1d")
def _lower_convolution(lowering: Lowering, call: Call) -> View:
    source, shape, (weight, bias) = lowering.get_input_view(), call.shape, _get_weight_and_bias(call)
    stride, dilation, padding = (call.arguments[name] for name in ("stride", "dilation", "padding"))
    if call.op_name == "conv1d":
        # Treat the call as a 2-D convolution on an input of height 1.
        source, shape = source.reshape((*source.shape[:2], 1, source.shape[2])), (*shape[:2], 1, shape[2])
        weight, stride, dilation = weight[:, :, None], [1, *stride], [1, *dilation]
        padding = padding if isinstance(padding, str) else [0, *padding]
    node, dilation = lowering.materialize_view(source, CHANNELS_LAST), to_size_pair(dilation)
    if isinstance(padding, str):
        totals = [dilation[axis] * (weight.shape[2 + axis] - 1) if padding == "same" else 0 for axis in (0, 1)]
        padding = [total // 2 for total in totals]
        if any(total % 2 for total in totals):
            # The padding is asymmetric, which `ConvParams` cannot represent.
            pad_widths = [(0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)]
            node, padding = lowering.add_node(make_zero_padding(f"{call.name}/pad", node, pad_widths)), [0, 0]
    params = ConvParams(weight, bias, to_size_pair(stride), dilation, to_size_pair(padding), call.arguments["groups"])
    return lowering.add_result(ConvNode(call.name, permute_shape(shape, CHANNELS_LAST), node, params), CHANNELS_LAST)


@register_rule("linear")
def _lower_linear(lowering: Lowering, call: Call) -> View:
    return add_linear(lowering, lowering.get_input_view(), *_get_weight_and_bias(call))


def add_linear(lowering: Lowering, source: View, weight: Tensor, bias: Tensor) -> View:
    """Add `source @ weight.T + bias` as a 1x1 convolution, and return a view of the result."""
    if math.prod(source.shape[:-1]) == 1:
        # After a flatten, permuting the weight's columns avoids a transpose of the input at run time.
        weight, source = source.to_storage_order(weight), View.from_node(source.node).reshape(source.shape)
    (node,), axis_order = lowering.materialize_operands([source], last_axis=-1)
    params = ConvParams(weight[:, :, None, None], bias)
    return lowering.add_result(ConvNode.create_pointwise(lowering.current_call.name, node, params), axis_order)


@register_rule("batch_norm")
def _lower_batch_norm(lowering: Lowering, call: Call) -> View:
    mean, variance, weight, bias = (call.arguments[name] for name in ("running_mean", "running_var", "weight", "bias"))
    if variance is None or call.arguments["training"]:
        raise UnsupportedOperatorError("it uses batch statistics, not running statistics")
    scale = (1 if weight is None else weight) * torch.rsqrt(variance + call.arguments["eps"])
    offset = (0 if bias is None else bias) - mean * scale
    channel_shape = -1, *[1] * (len(call.shape) - 2)
    return add_channel_affine(
        lowering, lowering.get_input_view(), scale.view(channel_shape), offset.view(channel_shape)
    )


def add_channel_affine(lowering: Lowering, source: View, scale: Tensor, offset: Tensor) -> View:
    """Add `source * scale + offset` as a 1x1 depthwise convolution. A later pass may fold it into a neighbor."""
    node = source.node
    coefficients = torch.stack([scale.expand(source.shape), offset.expand(source.shape)]).float()
    coefficients = source.to_storage_order(coefficients).view(2, *node.shape[1:])
    # Drop the leading axes along which the coefficients are constant, and merge the others into the channel axis.
    while coefficients.ndim > 2 and (coefficients == coefficients[:, :1]).all():
        coefficients = coefficients[:, 0]
    if coefficients.ndim > 2:
        node = lowering.reshape_node(node, (*node.shape[: 1 - coefficients.ndim], coefficients[0].numel()))
    affine = ConvNode(lowering.current_call.name, node.shape, node, ConvParams.from_channel_affine(*coefficients))
    return replace(source, node=lowering.add_node(affine))


@register_rule("layer_norm")
def _lower_layer_norm(lowering: Lowering, call: Call) -> View:
    """Lower LayerNorm with the identity `(x - mean) / std == sqrt(width) * l2_normalize(x - mean)`.

    This form is more precise: TFLite Micro's L2_NORMALIZATION accumulates the squares in 32 bits, whereas an explicit
    variance would be an int8 tensor.
    """
    if len(call.arguments["normalized_shape"]) != 1:
        raise UnsupportedOperatorError("it normalizes more than the last axis")
    (source,), axis_order = lowering.materialize_operands([lowering.get_input_view()], last_axis=-1)
    shape, width = source.shape, source.shape[-1]
    weight, bias, epsilon = (call.arguments[name] for name in ("weight", "bias", "eps"))
    mean = lowering.add_node(make_reduction(f"{call.name}/mean", source, "mean", [len(shape) - 1], keepdim=True))
    # These suffixes are parts of checkpoint keys, so they must not change.
    centered_name, normalized_name = f"{call.name}/centre", f"{call.name}/unit"
    centered: Node
    normalized: Node
    if epsilon > MAX_DROPPED_EPSILON and len(shape) <= MAX_TRANSPOSE_RANK:
        # Appending this element to the centered vector adds `width * epsilon` to its sum of squares.
        epsilon_element = math.sqrt(width * epsilon)
        centered = MeanSubtraction(centered_name, source, mean, epsilon_element)
        normalized = PaddedL2Normalization(normalized_name, centered, epsilon_element)
    else:
        centered = make_quantized_operator(centered_name, shape, [source, mean], "SUB", torch.sub)
        quantizer = ActivationQuantizer(L2_NORMALIZATION_QPARAMS)
        normalize = partial(functional.normalize, dim=-1, eps=1e-6)
        normalized = OperatorNode(normalized_name, shape, [centered], quantizer, "L2_NORMALIZATION", normalize)
    lowering.add_node(centered)
    lowering.add_node(normalized)
    scale = (torch.ones(width) if weight is None else weight) * math.sqrt(width)
    params = ConvParams.from_channel_affine(scale, torch.zeros(width) if bias is None else bias)
    return lowering.add_result(ConvNode(call.name, shape, normalized, params), axis_order)
