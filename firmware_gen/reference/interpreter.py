"""Runs a graph with the reference kernels, one operator at a time."""

import numpy as np

# Importing these modules registers their kernels.
from firmware_gen.reference import (  # noqa: F401
    activations,
    arithmetic,
    convolutions,
    data_movement,
    reductions,
    resizing,
)
from firmware_gen.reference.registry import KERNELS
from firmware_gen.tflite.graph import Graph, Operator, Shape, Tensor, join_inputs, split_tensor_bytes
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.errors import InputError

# The exceptions that a kernel or NumPy raises if an operator's shapes, axes or options are inconsistent.
INVALID_OPERATOR_ERRORS = (ValueError, TypeError, IndexError, KeyError, ArithmeticError)


def run_operator(operator: Operator, operands: list[Array]) -> list[Array]:
    """Return one array per output of `operator`, given one array per input."""
    result = KERNELS[operator.kind](operator, *operands)
    return result if isinstance(result, list) else [result]


def compute_activations(graph: Graph, input_values: Array) -> dict[Tensor, Array]:
    """Return the value of every activation of `graph`.

    `input_values` is the input array or, for a graph with several inputs, their concatenated bytes from `join_inputs`.
    """
    inputs = split_tensor_bytes(input_values.tobytes(), graph.inputs) if graph.other_inputs else [input_values]
    values = {tensor: array.reshape(tensor.shape) for tensor, array in zip(graph.inputs, inputs, strict=True)}
    for operator in graph.operators:
        try:
            if operator.kind in ("CONV_2D", "DEPTHWISE_CONV_2D"):
                # Check the shape before running, because a convolution with a corrupt shape can allocate gigabytes.
                _require_declared_shape(operator.output, convolutions.infer_convolution_shape(operator))
            operands = [values[tensor] if tensor.data is None else tensor.data for tensor in operator.inputs]
            for tensor, array in zip(operator.outputs, run_operator(operator, operands), strict=True):
                _require_declared_shape(tensor, array.shape)
                values[tensor] = array
        except INVALID_OPERATOR_ERRORS as error:
            # The message is a clause about the model, which the caller names.
            raise InputError(f"its {operator} is not valid: {error}") from error
    return values


def _require_declared_shape(output: Tensor, actual_shape: Shape) -> None:
    if actual_shape != output.shape:
        raise ValueError(f"it produces shape {list(actual_shape)}, not the declared {list(output.shape)}")


def run_graph(graph: Graph, input_values: Array) -> bytes:
    """Return the concatenated bytes of the output tensors of `graph`."""
    values = compute_activations(graph, input_values)
    return b"".join(values[tensor].tobytes() for tensor in graph.outputs)


def require_runnable(graph: Graph) -> None:
    """Run `graph` once, to check that its shapes, axes and options are consistent. The compiler assumes they are."""
    compute_activations(graph, join_inputs([np.zeros(tensor.shape, tensor.dtype) for tensor in graph.inputs]))
