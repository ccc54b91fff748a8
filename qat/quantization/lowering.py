"""Lowers traced ATen calls to nodes on channels-last tensors.

The `rules` package has a lowering function (a rule) for each operator. A `View` describes a PyTorch tensor as a shape
and strides over a node's output, so a reshape or a permutation adds no node until the view is materialized.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from firmware_gen.tflite.graph import Shape
from firmware_gen.utils.errors import InputError
from qat.quantization.convolution import ConvNode
from qat.quantization.node_graph import NodeGraph
from qat.quantization.nodes import Node, ParameterNode, Reshape, Transpose
from qat.quantization.tracing import Call
from qat.quantization.views import View


class UnsupportedOperatorError(Exception):
    """A call has no int8 lowering. The message completes the sentence "The layer X cannot be exported: ..."."""


class Lowering(NodeGraph):
    """The graph under construction, and the methods with which a rule converts between views and nodes.

    A rule gets a `View` of each argument, materializes the views as nodes, and returns a view of its result node.
    An `axis_order` lists, for each axis of a node, the corresponding axis of the PyTorch tensor.
    """

    def __init__(self, calls: list[Call]) -> None:
        super().__init__()
        self.calls, self.current_call = calls, calls[0]
        # The view of each lowered call, or a list of views for a call that returns several tensors.
        self.results: dict[Call, Any] = {}
        self._transpose_cache: dict[View, Node] = {}

    def add_node[NodeT: Node](self, node: NodeT) -> NodeT:
        if isinstance(node, ConvNode):
            node.module_path = self.current_call.module_path
        return super().add_node(node)

    def get_view(self, argument: object) -> View:
        """Return the view of a call's `argument`. For a constant tensor, this adds a `ParameterNode`."""
        if isinstance(argument, torch.Tensor):
            batched = argument if argument.shape[:1] == (1,) else argument[None]
            constant = ParameterNode(f"{self.current_call.name}/constant", batched.float(), self.nodes[0])
            return View.from_node(self.add_node(constant)).reshape(argument.shape)
        if not (isinstance(argument, Call) and isinstance(view := self.results[argument], View)):
            raise UnsupportedOperatorError("it has an operand that is not a tensor")
        return view

    def get_input_view(self) -> View:
        """Return the view of the current call's first argument."""
        return self.get_view(self.current_call.source)

    def permute_view(self, view: View, axis_order: Sequence[int]) -> View:
        """Permute the axes of `view`. A transpose node is added only if strides alone cannot express the result."""
        if view.split_dims_by_axis() is None:
            view = self._make_contiguous(view)
        return view.permute(axis_order)

    def materialize_view(self, view: View, axis_order: Sequence[int] | None = None) -> Node:
        """Return a node that holds the values of `view`, with its axes in `axis_order` if that is given."""
        view = self._make_contiguous(view if axis_order is None else self.permute_view(view, axis_order))
        if view.shape[:1] != (1,):
            raise UnsupportedOperatorError("it does not keep the batch as the first axis")
        return self.reshape_node(view.node, view.shape)

    def materialize_operands(self, views: Sequence[View], last_axis: int | None = None) -> tuple[list[Node], list[int]]:
        """Return a node for each operand of one operator, and the axis order that the nodes share.

        The order is the storage order of the largest operand, with `last_axis` moved to the end if it is given.
        Every node must start with a batch axis of size 1. If an operand or the result lacks that axis, it is prepended
        to all operands. Prepending it shifts the non-negative axis indices, so callers use negative indices.
        """
        shapes = [self.current_call.shape, *(view.shape for view in views)]
        rank = max(len(view.shape) for view in views)
        rank += any(len(shape) == rank and shape[:1] != (1,) for shape in shapes)
        views = [view.expand_to_rank(rank) for view in views]
        variable_views = [view for view in views if not isinstance(view.node, ParameterNode)]
        axis_order = max(variable_views, key=lambda view: math.prod(view.shape)).find_storage_axis_order()
        if last_axis is not None:
            axis_order.append(axis_order.pop(axis_order.index(last_axis % rank)))
        return [self.materialize_view(view, axis_order) for view in views], axis_order

    def add_result(self, node: Node, axis_order: Sequence[int], shape: Shape | None = None) -> View:
        """Add `node`, whose axes are in `axis_order`, and return a view of it with PyTorch's axis order.

        The view's shape is `shape`, which defaults to that of the current call. If `shape` is given, adjacent axes
        may be merged in `node`.
        """
        inverse_order = sorted(range(len(axis_order)), key=axis_order.__getitem__)
        storage_shape = node.shape if shape is None else permute_shape(shape, axis_order)
        view = View.from_node(self.add_node(node)).reshape(storage_shape).permute(inverse_order)
        return view.reshape(self.current_call.shape if shape is None else shape)

    def reshape_node(self, node: Node, shape: Shape) -> Node:
        if node.shape == shape:
            return node
        return self.add_node(Reshape(f"{self.current_call.name}/reshape", shape, [node], None))

    def _make_contiguous(self, view: View) -> View:
        """Return a contiguous view with the values of `view`. A constant is rearranged now, not at run time."""
        if view.is_contiguous:
            return view
        if isinstance(view.node, ParameterNode):
            sizes, strides = zip(*view.dims, strict=True)
            return self.get_view(view.node.value.detach().as_strided(sizes, strides).reshape(view.shape))
        # The transpose depends only on the node and the strided dimensions, so the key omits the shape.
        if (key := view.reshape(())) not in self._transpose_cache:
            storage_dims = view.storage_dims
            source = self.reshape_node(view.node, (1, *(dim.size for dim in storage_dims)))
            shape = 1, *(dim.size for dim in view.dims)
            permutation = 0, *(1 + storage_dims.index(dim) for dim in view.dims)
            transpose = Transpose(f"{self.current_call.name}/transpose", shape, source, permutation)
            self._transpose_cache[key] = self.add_node(transpose)
        return View.from_node(self._transpose_cache[key]).reshape(view.shape)


type Rule = Callable[[Lowering, Call], View | list[View]]
RULES: dict[str, Rule] = {}


def register_rule(*op_names: str) -> Callable[[Rule], Rule]:
    """Return a decorator that registers a function as the lowering rule for the ATen operators `op_names`."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_names, function))
        return function

    return register


def lower_calls(calls: list[Call]) -> Lowering:
    """Apply the rule of each call in order. Raise InputError, naming the layer, for a call that is unsupported."""
    lowering = Lowering(calls)
    try:
        for call in calls:
            lowering.current_call = call
            if call.op_name not in RULES:
                raise UnsupportedOperatorError("it has no int8 lowering")
            lowering.results[call] = RULES[call.op_name](lowering, call)
        lowering.remove_dead_nodes(lowering.materialize_view(lowering.get_view(calls[-1])))
    except UnsupportedOperatorError as error:
        call = lowering.current_call
        raise InputError(
            f"The layer {call.name} ({call.module_type or call.op_name}) cannot be exported: {error}."
        ) from error
    return lowering


def permute_shape(shape: Shape, axis_order: Sequence[int]) -> Shape:
    """Return `shape` with its axes in `axis_order`, after prepending axes of size 1 to reach that rank."""
    padded_shape = (1,) * (len(axis_order) - len(shape)) + shape
    return tuple(padded_shape[axis] for axis in axis_order)


def to_negative_axis(axis: int, rank: int) -> int:
    """Return `axis` as an index from -`rank` to -1."""
    return axis % rank - rank
