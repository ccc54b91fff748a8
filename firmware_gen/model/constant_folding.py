"""Constant folding and shape inference for models that were converted with a dynamic batch size, the Keras default.

Such a model computes shapes at run time, stores 1 for every unknown dimension, and expresses a dilated convolution as
SPACE_TO_BATCH_ND, a convolution and BATCH_TO_SPACE_ND. Fixing the batch size at its stored value makes all these shapes
constant. This module also rewrites TILE, and CONCATENATION with many inputs, to forms that TFLite Micro (TFLM) can run.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from firmware_gen.reference.interpreter import INVALID_OPERATOR_ERRORS, run_operator
from firmware_gen.tflite.graph import VALID, Graph, Operator, Shape, Tensor, make_int32_constant
from firmware_gen.tflite.supported_operators import MAX_TENSOR_ELEMENTS
from firmware_gen.utils.arrays import Array

# TFLM's CONCATENATION kernel accepts no more inputs than this.
MAX_CONCATENATION_INPUTS = 10
# Arithmetic on unquantized integers. Data-movement operators need no entry, because `run_operator` accepts any dtype.
INTEGER_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "ADD": np.add,
    "DIV": lambda dividend, divisor: np.trunc(dividend / divisor),
    "FLOOR_DIV": np.floor_divide,
    "FLOOR_MOD": np.mod,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "MUL": np.multiply,
    "SUB": np.subtract,
}


def fold_constants(graph: Graph) -> Graph:
    """Return the folded graph, or `graph` itself if nothing can be folded.

    The tensors of `graph` are modified in place. An operator that cannot be folded is kept, and later validation
    rejects it if it is not supported.
    """
    operators: list[Operator] = []
    # The tensors that became constant or changed shape.
    changed_tensors: set[Tensor] = set()
    for original in graph.operators:
        replacements = [original]
        with suppress(*INVALID_OPERATOR_ERRORS), np.errstate(all="raise"):
            replacements = _rewrite_operator(original, operators)
        if replacements != [original]:
            changed_tensors.update(original.outputs)
        for operator in replacements:
            if (
                operator is not original
                or changed_tensors.intersection(operator.inputs)
                or _has_size_mismatch(operator)
            ):
                with suppress(*INVALID_OPERATOR_ERRORS):
                    changed_tensors.update(_update_output_shapes(operator))
            operators.append(operator)
    return replace(graph, operators=operators).prune_dead_operators() if changed_tensors else graph


def _rewrite_operator(operator: Operator, preceding_operators: list[Operator]) -> list[Operator]:
    """Return the operators that replace `operator`. The list is empty if its output became a constant."""
    if (values := _evaluate_constant(operator)) is not None:
        if values.size <= MAX_TENSOR_ELEMENTS:
            operator.output.shape, operator.output.data = values.shape, values.astype(operator.output.dtype)
            return []
    elif operator.kind == "BATCH_TO_SPACE_ND":
        return _fuse_dilated_convolution(operator, {producer.output: producer for producer in preceding_operators})
    elif operator.kind == "TILE":
        return _convert_tile_to_broadcast(operator)
    elif operator.kind == "CONCATENATION":
        return _split_concatenation(operator)
    return [operator]


def _evaluate_constant(operator: Operator) -> Array | None:
    """Return the output of `operator`, or None if it is not a foldable constant."""
    first_input, *other_inputs = operator.inputs
    if operator.kind == "SHAPE":
        return np.array(first_input.shape)
    if operator.kind == "ZEROS_LIKE":
        return np.broadcast_to(operator.output.zero_points[:1].sum(), first_input.shape)
    if len(operator.outputs) > 1 or any(tensor.data is None for tensor in operator.inputs):
        return None
    if operator.kind == "FILL":
        return np.broadcast_to(other_inputs[0].values, first_input.values.tolist())
    if operator.output.dtype not in (np.int32, np.int64):
        return None
    operands = [tensor.values for tensor in operator.inputs]
    if operator.kind == "REDUCE_PROD":
        return np.asarray(first_input.values.prod(tuple(operands[1].ravel()), keepdims=operator.options["keepDims"]))
    if operator.kind in INTEGER_ARITHMETIC:
        return np.asarray(INTEGER_ARITHMETIC[operator.kind](*operands))
    return run_operator(operator, operands)[0]


def _fuse_dilated_convolution(batch_to_space: Operator, producers: dict[Tensor, Operator]) -> list[Operator]:
    """Replace SPACE_TO_BATCH_ND, a convolution and `batch_to_space` with a PAD and a dilated convolution."""
    convolution = producers[batch_to_space.inputs[0]]
    space_to_batch, options = producers[convolution.inputs[0]], convolution.options
    source, block_shape, paddings = space_to_batch.inputs
    if any(tensor.data is None for tensor in (block_shape, paddings, *batch_to_space.inputs[1:])):
        return [batch_to_space]
    dilation_y, dilation_x = block_shape.values.tolist()
    net_paddings = paddings.values - batch_to_space.inputs[2].values
    has_same_block_shape = batch_to_space.inputs[1].values.tolist() == [dilation_y, dilation_x]
    strides_and_dilations = {options[name] for name in ("strideH", "strideW", "dilationHFactor", "dilationWFactor")}
    if not (
        space_to_batch.kind == "SPACE_TO_BATCH_ND"
        and has_same_block_shape
        and strides_and_dilations == {1}
        and options["padding"] == VALID
        and net_paddings.min() >= 0
    ):
        return [batch_to_space]
    padded = space_to_batch.output.derive_activation(space_to_batch.output.name, source.shape)
    return [
        Operator("PAD", [source, make_int32_constant("widths", [(0, 0), *net_paddings, (0, 0)])], [padded]),
        Operator(
            convolution.kind,
            [padded, *convolution.inputs[1:]],
            batch_to_space.outputs,
            options | {"dilationHFactor": dilation_y, "dilationWFactor": dilation_x},
        ),
    ]


def _convert_tile_to_broadcast(tile: Operator) -> list[Operator]:
    """Replace a TILE that repeats only axes of size 1 with a BROADCAST_TO, because TFLM has no TILE kernel.

    Keras's UpSampling2D produces such a TILE.
    """
    source, multiples = tile.inputs[0], tile.inputs[1].data
    if multiples is None or (np.minimum(source.shape, multiples) != 1).any():
        return [tile]
    return [Operator("BROADCAST_TO", [source, make_int32_constant("shape", source.shape * multiples)], tile.outputs)]


def _split_concatenation(concatenation: Operator) -> list[Operator]:
    """Return an equivalent chain of concatenations that each have at most MAX_CONCATENATION_INPUTS inputs."""
    stages: list[Operator] = []
    inputs = concatenation.inputs
    while len(inputs) > MAX_CONCATENATION_INPUTS:
        # `fold_constants` infers the shape of this tensor.
        partial_output = concatenation.output.derive_activation(f"{concatenation.output.name}/{len(stages)}", ())
        stage_inputs = inputs[:MAX_CONCATENATION_INPUTS]
        stages.append(Operator(concatenation.kind, stage_inputs, [partial_output], concatenation.options))
        inputs = [partial_output, *inputs[MAX_CONCATENATION_INPUTS:]]
    return [*stages, replace(concatenation, inputs=inputs)] if stages else [concatenation]


def _has_size_mismatch(operator: Operator) -> bool:
    """Detect a RESHAPE whose stored output size is wrong: the converter stores the shape [-1, 4] as [1, 4]."""
    return operator.kind == "RESHAPE" and len({tensor.size for tensor in operator.inputs[:1] + operator.outputs}) > 1


def _update_output_shapes(operator: Operator) -> list[Tensor]:
    """Infer the output shapes of `operator`, store them, and return the outputs whose shape changed."""
    if any(tensor.size > MAX_TENSOR_ELEMENTS for tensor in operator.inputs):
        return []
    operands = [
        np.zeros(tensor.shape, tensor.dtype) if tensor.data is None else tensor.data for tensor in operator.inputs
    ]
    inferred_shape = _infer_output_shape(operator, *operands)
    if inferred_shape is None:
        shapes = [result.shape for result in run_operator(operator, operands)]
    else:
        shapes = [inferred_shape]
    changes = {tensor: shape for tensor, shape in zip(operator.outputs, shapes, strict=True) if tensor.shape != shape}
    for tensor, shape in changes.items():
        tensor.shape = shape
    return list(changes)


def _infer_output_shape(operator: Operator, first_operand: Array, *other_operands: Array) -> Shape | None:
    """Return the output shape of `operator`, or None if the caller can get the shape by running the operator.

    That does not work for the operators below: their kernels read the stored output shape, which may be out of date.
    """
    match operator.kind:
        case "RESHAPE":
            return first_operand.reshape(other_operands[0] if other_operands else operator.options["newShape"]).shape
        case "EXPAND_DIMS":
            return np.expand_dims(first_operand, int(other_operands[0].item())).shape
        case "SQUEEZE":
            axes = operator.options["squeezeDims"]
            return first_operand.squeeze(None if axes is None or not len(axes) else tuple(axes)).shape
        case "PAD" | "PADV2":
            return tuple((other_operands[0].sum(1) + first_operand.shape).tolist())
        case "TRANSPOSE_CONV":
            return tuple(first_operand.tolist())
        case "FULLY_CONNECTED":
            output_features, input_features = other_operands[0].shape
            if operator.options["keepNumDims"]:
                return (*first_operand.shape[:-1], output_features)
            return first_operand.size // input_features, output_features
    return None
