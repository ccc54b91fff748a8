"""Lowering rules for the input, and for operators that reshape, permute, slice, pad or concatenate tensors.

A rule converts one `Call` (a traced ATen call that depends on the image) to nodes of the quantized graph. It returns a
`View`, which describes how the call's PyTorch result is stored in a node's output.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch.nn import functional

from firmware_gen.tflite.graph import Shape
from qat.data.batches import INPUT_SCALE
from qat.quantization.lowering import (
    Lowering,
    UnsupportedOperatorError,
    permute_shape,
    register_rule,
    to_negative_axis,
)
from qat.quantization.nodes import MAX_TRANSPOSE_RANK, Node, OperatorNode
from qat.quantization.quantizers import ActivationQuantizer
from qat.quantization.tflite_builder import compute_padded_shape
from qat.quantization.tracing import Call
from qat.quantization.views import View

RESHAPE_OPS = (
    "reshape",
    "view",
    "_unsafe_view",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
    "view_as",
    "reshape_as",
)
# In evaluation mode, these operators return the values of their input.
IDENTITY_OPS = ("contiguous", "clone", "detach", "alias", "type_as", "dropout", "feature_dropout", "alpha_dropout")
# The limit of the CONCATENATION kernel in TFLite Micro (TFLM).
MAX_CONCATENATION_INPUTS = 10


@register_rule("placeholder")
def _lower_input(lowering: Lowering, call: Call) -> View:
    return View.from_node(lowering.add_node(Node("image", call.shape, [], ActivationQuantizer((INPUT_SCALE, 0)))))


@register_rule(*RESHAPE_OPS, *IDENTITY_OPS)
def _lower_reshape(lowering: Lowering, call: Call) -> View:
    return lowering.get_input_view().reshape(call.shape)


@register_rule("to", "_to_copy")
def _lower_cast(lowering: Lowering, call: Call) -> View:
    if not (call.arguments.get("dtype") or torch.float32).is_floating_point:
        raise UnsupportedOperatorError("it converts to a type that is not float")
    return lowering.get_input_view()


@register_rule("expand", "expand_as")
def _lower_expand(lowering: Lowering, call: Call) -> View:
    """Leave the axes of size 1 unexpanded. Every consumer must be an ADD, SUB or MUL that broadcasts them."""
    source = lowering.get_input_view()
    if math.prod(source.shape) < math.prod(call.shape):
        for consumer in lowering.calls:
            operands = [value for value in consumer.arguments.values() if isinstance(value, Call)]
            has_full_size_operand = any(
                operand.shape == consumer.shape and not operand.op_name.startswith("expand") for operand in operands
            )
            if call in operands and not (consumer.op_name in ("add", "sub", "mul") and has_full_size_operand):
                raise UnsupportedOperatorError("it can only be added to, or multiplied by, a tensor of its full shape")
    return source.expand_to_rank(len(call.shape))


@register_rule("permute")
def _lower_permute(lowering: Lowering, call: Call) -> View:
    return lowering.permute_view(lowering.get_input_view(), [axis % len(call.shape) for axis in call.arguments["dims"]])


@register_rule("transpose", "swapaxes", "t", "mT")
def _lower_transpose(lowering: Lowering, call: Call) -> View:
    _, first_axis, second_axis = call.arguments.values() if len(call.arguments) == 3 else (None, -2, -1)
    axis_order = list(range(len(call.shape)))
    axis_order[first_axis], axis_order[second_axis] = axis_order[second_axis], axis_order[first_axis]
    return lowering.permute_view(lowering.get_input_view(), axis_order)


@register_rule("movedim", "moveaxis")
def _lower_movedim(lowering: Lowering, call: Call) -> View:
    _, source_axes, destination_axes = call.arguments.values()
    # The size of each axis of this tensor equals its index, so the shape after `movedim` is the permutation.
    indexed = torch.empty(tuple(range(len(call.shape))), device="meta")
    return lowering.permute_view(lowering.get_input_view(), indexed.movedim(source_axes, destination_axes).shape)


@register_rule("channel_shuffle")
def _lower_channel_shuffle(lowering: Lowering, call: Call) -> View:
    groups, channels = call.arguments["groups"], call.shape[1]
    grouped = lowering.get_input_view().reshape((call.shape[0], groups, channels // groups, math.prod(call.shape[2:])))
    return lowering.permute_view(grouped, (0, 2, 1, 3)).reshape(call.shape)


@register_rule("pixel_unshuffle")
def _lower_pixel_unshuffle(lowering: Lowering, call: Call) -> View:
    source, factor = lowering.get_input_view(), call.arguments["downscale_factor"]
    blocks = source.reshape((*source.shape[:2], call.shape[2], factor, call.shape[3], factor))
    return lowering.permute_view(blocks, (0, 1, 3, 5, 2, 4)).reshape(call.shape)


@register_rule("getitem")
def _lower_getitem(lowering: Lowering, call: Call) -> View:
    """Select one result of a call that returns several. For `max`, only the values are lowered, not the indices."""
    results: list[View] = lowering.results[call.source]
    index: int = call.arguments["1"]
    if index >= len(results):
        raise UnsupportedOperatorError("it uses the indices of a maximum (argmax)")
    return results[index]


@register_rule("slice")
def _lower_slice(lowering: Lowering, call: Call) -> View:
    bounds = slice(call.arguments["start"], call.arguments["end"], call.arguments["step"])
    return add_slice(lowering, lowering.get_input_view(), call.arguments["dim"], bounds)


@register_rule("select", "narrow")
def _lower_select(lowering: Lowering, call: Call) -> View:
    source, axis = lowering.get_input_view(), call.arguments["dim"]
    start = call.arguments.get("index", call.arguments.get("start")) % source.shape[axis]
    return add_slice(lowering, source, axis, slice(start, start + call.arguments.get("length", 1))).reshape(call.shape)


@register_rule("flip")
def _lower_flip(lowering: Lowering, call: Call) -> View:
    view = lowering.get_input_view()
    for axis in call.arguments["dims"]:
        view = _add_gather(lowering, view, axis, range(view.shape[axis])[::-1])
    return view


@register_rule("index", "index_select")
def _lower_index(lowering: Lowering, call: Call) -> View:
    # aten.index_select takes `dim` and `index`. aten.index takes `indices`, which has a tensor or None for each axis.
    indices_by_axis = {call.arguments.get("dim", 0): call.arguments.get("index")}
    indices_by_axis |= dict(enumerate(call.arguments.get("indices", ())))
    (axis, indices), *other_axes = ((axis, indices) for axis, indices in indices_by_axis.items() if indices is not None)
    if other_axes or not (isinstance(indices, torch.Tensor) and indices.ndim == 1 and indices.dtype != torch.bool):
        raise UnsupportedOperatorError("its indices must be one constant list of integers")
    return _add_gather(lowering, lowering.get_input_view(), axis, indices.tolist())


def _add_gather(lowering: Lowering, source: View, axis: int, indices: Sequence[int]) -> View:
    """Select `indices` along `axis`, by concatenating one slice for each sequence of consecutive indices."""
    slices: list[slice] = []
    for index in (index % source.shape[axis] for index in indices):
        start = slices.pop().start if slices and slices[-1].stop == index else index
        slices.append(slice(start, index + 1))
    if len(slices) > MAX_CONCATENATION_INPUTS:
        raise UnsupportedOperatorError(
            f"it needs {len(slices)} slices, and TFLM concatenates at most {MAX_CONCATENATION_INPUTS}"
        )
    return add_concatenation(lowering, [add_slice(lowering, source, axis, bounds) for bounds in slices], axis)


@register_rule("chunk", "split", "split_with_sizes", "unbind")
def _lower_split(lowering: Lowering, call: Call) -> list[View]:
    source, axis = lowering.get_input_view(), call.arguments["dim"]
    sizes = call.arguments.get("split_sizes", call.arguments.get("split_size"))
    if not isinstance(sizes, list):
        chunk_size = 1 if call.op_name == "unbind" else call.shape[axis]
        sizes = [chunk_size] * math.ceil(source.shape[axis] / chunk_size)
    chunks = [add_slice(lowering, source, axis, slice(*bounds)) for bounds in pairwise(accumulate(sizes, initial=0))]
    return [chunk.reshape(call.shape) for chunk in chunks] if call.op_name == "unbind" else chunks


def add_slice(lowering: Lowering, source: View, axis: int, bounds: slice) -> View:
    """Slice `source` by `bounds` along `axis`, and return a view of the result."""
    axis = to_negative_axis(axis, len(source.shape))
    output_size = len(range(*bounds.indices(source.shape[axis])))
    if output_size == source.shape[axis]:
        return source
    if not output_size:
        raise UnsupportedOperatorError("it returns an empty tensor")
    (node,), axis_order = lowering.materialize_operands([source])
    node_axis = axis_order.index(len(axis_order) + axis)
    if len(axis_order) > MAX_TRANSPOSE_RANK:
        # TFLM's kernels limit the rank, so merge the axes on each side of the sliced one.
        node, node_axis = isolate_axis(lowering, node, node_axis), 2
    output = _make_slice_node(lowering.current_call.name, node, node_axis, bounds)
    return lowering.add_result(output, axis_order, replace_element(source.shape, axis, output_size))


def isolate_axis(lowering: Lowering, node: Node, axis: int) -> Node:
    """Reshape `node` to [1, product of the axes before `axis`, size of `axis`, product of the axes after it]."""
    outer_size, inner_size = math.prod(node.shape[:axis]), math.prod(node.shape[axis + 1 :])
    return lowering.reshape_node(node, (1, outer_size, node.shape[axis], inner_size))


def _make_slice_node(name: str, source: Node, axis: int, bounds: slice) -> Node:
    start, stop, step = bounds.indices(source.shape[axis])
    rank, index = len(source.shape), (*[slice(None)] * axis, bounds)
    shape = replace_element(source.shape, axis, len(range(start, stop, step)))
    begin = replace_element((0,) * rank, axis, start)
    constants: dict[str, object] = {"begin": begin, "size": shape}
    if step > 1:
        end, strides = replace_element(source.shape, axis, stop), replace_element((1,) * rank, axis, step)
        constants = {"begin": begin, "end": end, "strides": strides}
    kind = "STRIDED_SLICE" if step > 1 else "SLICE"
    return OperatorNode(name, shape, [source], None, kind, lambda x: x[index], constants)


def replace_element(values: Shape, index: int, value: int) -> Shape:
    """Return a copy of the tuple `values` that has `value` at `index`."""
    elements = list(values)
    elements[index] = value
    return tuple(elements)


@register_rule("pad", "constant_pad_nd")
def _lower_pad(lowering: Lowering, call: Call) -> View:
    flat_widths = call.arguments["pad"]
    if not any(flat_widths):
        return lowering.get_input_view()
    if call.arguments.get("mode", "constant") != "constant" or call.arguments["value"] or min(flat_widths) < 0:
        raise UnsupportedOperatorError("only padding with zeros is supported")
    (node,), axis_order = lowering.materialize_operands([lowering.get_input_view()])
    # PyTorch lists (before, after) pairs starting from the last axis, and can omit the leading axes.
    reversed_widths = [tuple(flat_widths[start : start + 2]) for start in range(0, len(flat_widths), 2)]
    pad_widths = [(0, 0)] * (len(axis_order) - len(reversed_widths)) + reversed_widths[::-1]
    output = make_zero_padding(call.name, node, [pad_widths[axis] for axis in axis_order])
    return lowering.add_result(output, axis_order)


def make_zero_padding(name: str, source: Node, pad_widths: Sequence[Shape]) -> Node:
    """Return a PAD node. `pad_widths` has a (before, after) pair for each axis of `source`."""
    shape = compute_padded_shape(source.shape, pad_widths)
    function = partial(functional.pad, pad=[width for pair in reversed(pad_widths) for width in pair])
    return OperatorNode(name, shape, [source], None, "PAD", function, {"widths": pad_widths})


@register_rule("cat", "concat", "concatenate")
def _lower_concatenation(lowering: Lowering, call: Call) -> View:
    return add_concatenation(lowering, list(map(lowering.get_view, call.source)), call.arguments["dim"])


@register_rule("stack")
def _lower_stack(lowering: Lowering, call: Call) -> View:
    axis = call.arguments["dim"]
    operand_shape = replace_element(call.shape, axis, 1)
    operands = [lowering.get_view(operand).reshape(operand_shape) for operand in call.source]
    return add_concatenation(lowering, operands, axis)


def add_concatenation(lowering: Lowering, operands: list[View], axis: int) -> View:
    """Concatenate `operands` along `axis`, and return a view of the result."""
    if len(operands) == 1:
        return operands[0]
    axis = to_negative_axis(axis, len(operands[0].shape))
    shape = replace_element(operands[0].shape, axis, sum(operand.shape[axis] for operand in operands))
    nodes, axis_order = lowering.materialize_operands(operands)
    node_axis = axis_order.index(len(axis_order) + axis)

    def concatenate(*values: torch.Tensor) -> torch.Tensor:
        return torch.cat(values, node_axis)

    name, node_shape = lowering.current_call.name, permute_shape(shape, axis_order)
    output = OperatorNode(name, node_shape, nodes, None, "CONCATENATION", concatenate, axis=node_axis)
    return lowering.add_result(output, axis_order, shape)
