"""Runs one node of an ONNX graph on a batch.

A graph is interpreted as a function of one image, for two reasons: its constants usually assume a batch size of 1, and
its batch axis can move. For a batch of several images, every tensor gets an extra leading axis, and each
node is mapped over that axis.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator
from torch import Tensor, nn

from qat.models.from_onnx.graph import describe_node, get_dependencies, widen_float16
from qat.models.from_onnx.operators import BATCH_INDEPENDENT_OPERATORS, SHAPE_OPERATORS


class NodeError(RuntimeError):
    """A node cannot be imported, or fails on its inputs."""


@dataclass(frozen=True)
class Operation:
    """An executable ONNX node. `inputs` and `outputs` are the names of values in the graph."""

    op_type: str
    # Names the node in an error message.
    description: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # A function, or the name of a layer with weights.
    target: Callable[..., Any] | str


@contextmanager
def report_node_failure(description: str) -> Iterator[None]:
    """Convert an exception to a NodeError that names the node. The caller prefixes the message with the file name."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A malformed node can raise any exception in NumPy, PyTorch or ONNX's evaluator.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise NodeError(f"its {description} cannot be used: {cause}") from error


def build_array_operation(node: onnx.NodeProto, opsets: dict[str, int]) -> Operation:
    """Return an operation that runs `node` in ONNX's reference evaluator. `node` reads only constants and shapes."""
    input_names = tuple(get_dependencies(node))
    inputs, outputs = (list(map(helper.make_empty_tensor_value_info, names)) for names in (input_names, node.output))
    evaluator = ReferenceEvaluator(helper.make_graph([node], "node", inputs, outputs), opsets=opsets)

    def evaluate(*values: Any) -> list[Any]:
        results = evaluator.run(None, dict(zip(input_names, values, strict=True)))
        return [widen_float16(np.asarray(result)) for result in results]

    return Operation(node.op_type, describe_node(node), input_names, tuple(node.output), evaluate)


def call_operator(op_type: str, function: Callable[..., Any], arguments: Sequence[Any], is_batch: bool) -> Any:
    """Return `function(*arguments)`. If `is_batch` is set, every tensor has the extra leading batch axis."""
    if isinstance(function, nn.Linear) and arguments[0].ndim == 1 + is_batch:
        # A Squeeze has removed the graph's own batch axis. Forward hooks expect that axis, so restore it. A Gemm's
        # output keeps the restored axis, as it does in ONNX Runtime.
        rows = call_operator(op_type, function, [arguments[0].unsqueeze(-2)], is_batch)
        return rows if op_type == "Gemm" else rows.squeeze(-2)
    return _call_on_batch(op_type, function, arguments) if is_batch else function(*arguments)


def _call_on_batch(op_type: str, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Apply `function` to each image. Every tensor argument and result has the extra leading batch axis."""
    tensor_indices = [index for index, argument in enumerate(arguments) if isinstance(argument, Tensor)]
    if not tensor_indices:
        return function(*arguments)
    x, *other_arguments = arguments
    if op_type in SHAPE_OPERATORS:
        return function(x[0])
    if isinstance(function, nn.Module) or op_type in BATCH_INDEPENDENT_OPERATORS:
        # These run without vmap, so that a BatchNorm computes statistics over the batch, and hooks see the whole batch.
        if x.ndim <= 2:
            return function(*arguments)
        return function(x.flatten(0, 1), *other_arguments).unflatten(0, x.shape[:2])
    # Avoid the overhead of vmap where ordinary broadcasting gives the same result.
    if op_type in ("Add", "Sub", "Mul", "Div") and _have_aligned_batch_axes(arguments):
        return function(*arguments)

    def call_on_image(*tensors: Tensor) -> Any:
        by_index = dict(zip(tensor_indices, tensors, strict=True))
        return function(*(by_index.get(index, argument) for index, argument in enumerate(arguments)))

    result = torch.vmap(call_on_image)(*(arguments[index] for index in tensor_indices))
    if op_type in ("Concat", "Pad") and _is_channels_last(x):
        # vmap drops the channels-last format for these two operators, which would slow every later convolution.
        return result.flatten(0, 1).contiguous(memory_format=torch.channels_last).unflatten(0, result.shape[:2])
    return result


def _is_channels_last(batch: Any) -> bool:
    """Return whether `batch` has the shape [extra batch axis, N, C, H, W] and the channels-last memory format."""
    return isinstance(batch, Tensor) and batch.ndim == 5 and batch.stride(2) == 1


def _have_aligned_batch_axes(operands: Sequence[Any]) -> bool:
    """Return whether the batch axes align: all tensors have the same rank, and all constants have a lower rank."""
    rank = max(operand.ndim + (not isinstance(operand, Tensor)) for operand in operands)
    return all(operand.ndim == rank for operand in operands if isinstance(operand, Tensor))
