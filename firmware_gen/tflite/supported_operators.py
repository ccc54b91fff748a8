"""The operators, dtypes and options that the engines run bit-exactly, and the validation that rejects all others.

The engines are the generated C code and TFLM. Each error message completes the sentence "FILE cannot be used: ...".
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from firmware_gen.tflite.graph import NO_ACTIVATION, RELU6, Graph, Operator, Tensor
from firmware_gen.tflite.hints import FULL_INT8_HINT, POSTPROCESSING_HINT, get_dtype_hint, get_operator_hint
from firmware_gen.utils.errors import InputError, UnsupportedModelError

MAX_TENSOR_ELEMENTS = 2**26
# TFLM accumulates the exponentials in a fixed-point format with 12 integer bits.
MAX_SOFTMAX_LENGTH = 4095

# Tuples of (input dtype, output dtype) pairs.
INT8 = (("int8", "int8"),)
INT8_OR_INT16 = (*INT8, ("int16", "int16"))
INT8_TO_INT32 = (("int8", "int32"),)
# Data-movement operators also accept float32, because converters may put them before QUANTIZE or after DEQUANTIZE.
INT8_OR_FLOAT = (*INT8, ("float32", "float32"))
SIGNED_OR_FLOAT = (*INT8_OR_FLOAT, ("int16", "int16"))
ANY_DTYPE = (*SIGNED_OR_FLOAT, ("uint8", "uint8"), ("int32", "int32"))


@dataclass(frozen=True)
class Signature:
    # The name of the MicroMutableOpResolver method that registers the operator, without its prefix `Add`.
    resolver_name: str
    # The (start, stop) slice of the data inputs. Only data inputs may be activations: all others must be constants.
    data_input_range: tuple[int, int | None] = (0, 1)
    dtype_pairs: tuple[tuple[str, str], ...] = INT8


FIRST_TWO_INPUTS, ALL_INPUTS = (0, 2), (0, None)
SIGNATURES = {
    "ABS": Signature("Abs"),
    "ADD": Signature("Add", FIRST_TWO_INPUTS, (*INT8, ("int32", "int32"))),
    "ARG_MAX": Signature("ArgMax", dtype_pairs=INT8_TO_INT32),
    "ARG_MIN": Signature("ArgMin", dtype_pairs=INT8_TO_INT32),
    "AVERAGE_POOL_2D": Signature("AveragePool2D"),
    "BATCH_MATMUL": Signature("BatchMatMul", FIRST_TWO_INPUTS, INT8_OR_INT16),
    "BROADCAST_TO": Signature("BroadcastTo"),
    "CAST": Signature("Cast", dtype_pairs=INT8_TO_INT32),
    "CONCATENATION": Signature("Concatenation", ALL_INPUTS, SIGNED_OR_FLOAT),
    "CONV_2D": Signature("Conv2D"),
    "DEPTHWISE_CONV_2D": Signature("DepthwiseConv2D"),
    "DEPTH_TO_SPACE": Signature("DepthToSpace"),
    "DEQUANTIZE": Signature("Dequantize", dtype_pairs=(("int8", "float32"), ("uint8", "float32"))),
    "DIV": Signature("Div", FIRST_TWO_INPUTS),
    "ELU": Signature("Elu"),
    "EXPAND_DIMS": Signature("ExpandDims", dtype_pairs=INT8_OR_FLOAT),
    "FULLY_CONNECTED": Signature("FullyConnected"),
    "GATHER": Signature("Gather", (1, 2), (*INT8, ("int32", "int8"))),
    "GATHER_ND": Signature("GatherNd"),
    "HARD_SWISH": Signature("HardSwish"),
    "L2_NORMALIZATION": Signature("L2Normalization"),
    "LEAKY_RELU": Signature("LeakyRelu"),
    "LOGISTIC": Signature("Logistic"),
    "LOG_SOFTMAX": Signature("LogSoftmax"),
    "MAXIMUM": Signature("Maximum", FIRST_TWO_INPUTS),
    "MAX_POOL_2D": Signature("MaxPool2D"),
    "MEAN": Signature("Mean"),
    "MINIMUM": Signature("Minimum", FIRST_TWO_INPUTS),
    "MIRROR_PAD": Signature("MirrorPad"),
    "MUL": Signature("Mul", FIRST_TWO_INPUTS),
    "PACK": Signature("Pack", ALL_INPUTS),
    "PAD": Signature("Pad"),
    "PADV2": Signature("PadV2"),
    "PRELU": Signature("Prelu"),
    "QUANTIZE": Signature(
        "Quantize",
        dtype_pairs=(
            *INT8_OR_INT16,
            *((other, "int8") for other in ("float32", "uint8", "int16")),
            *(("int8", other) for other in ("uint8", "int16")),
            ("int16", "int32"),
            ("int32", "int16"),
        ),
    ),
    "REDUCE_MAX": Signature("ReduceMax"),
    "REDUCE_MIN": Signature("ReduceMin"),
    "RELU": Signature("Relu"),
    "RELU6": Signature("Relu6"),
    "RESHAPE": Signature("Reshape", dtype_pairs=ANY_DTYPE),
    "RESIZE_BILINEAR": Signature("ResizeBilinear"),
    "RESIZE_NEAREST_NEIGHBOR": Signature("ResizeNearestNeighbor"),
    "REVERSE_V2": Signature("ReverseV2"),
    "RSQRT": Signature("Rsqrt"),
    "SLICE": Signature("Slice", dtype_pairs=SIGNED_OR_FLOAT),
    "SOFTMAX": Signature("Softmax", dtype_pairs=(*INT8, ("int8", "int16"))),
    "SPACE_TO_DEPTH": Signature("SpaceToDepth"),
    "SPLIT": Signature("Split", (1, 2)),
    "SPLIT_V": Signature("SplitV"),
    "SQUARED_DIFFERENCE": Signature("SquaredDifference", FIRST_TWO_INPUTS),
    "SQUEEZE": Signature("Squeeze", dtype_pairs=ANY_DTYPE),
    "STRIDED_SLICE": Signature("StridedSlice", dtype_pairs=SIGNED_OR_FLOAT),
    "SUB": Signature("Sub", FIRST_TWO_INPUTS),
    "SUM": Signature("Sum"),
    "TANH": Signature("Tanh"),
    "TRANSPOSE": Signature("Transpose", dtype_pairs=SIGNED_OR_FLOAT),
    "TRANSPOSE_CONV": Signature("TransposeConv", (2, 3)),
    "UNPACK": Signature("Unpack"),
}
WEIGHTED_KINDS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
# No engine runs these operators. They are accepted only where model/constant_folding.py removes them from the graph.
FOLDED_KINDS = (
    "BATCH_TO_SPACE_ND",
    "FILL",
    "FLOOR_DIV",
    "FLOOR_MOD",
    "REDUCE_PROD",
    "SHAPE",
    "SPACE_TO_BATCH_ND",
    "TILE",
    "ZEROS_LIKE",
)


def get_data_inputs(operator: Operator) -> list[Tensor]:
    """Return the inputs of `operator` that may be activations, as opposed to constant weights, axes or shapes."""
    if operator.kind == "GATHER" and not is_table_lookup(operator):
        return operator.inputs[:1]
    if has_computed_weights(operator):
        return operator.inputs[:2]
    return operator.inputs[slice(*SIGNATURES[operator.kind].data_input_range)]


def has_computed_weights(operator: Operator) -> bool:
    """Return whether `operator` is a FULLY_CONNECTED whose weights are an activation.

    Converters use this form for some products of two activations, such as those in YOLO11's attention.
    """
    return operator.kind == "FULLY_CONNECTED" and any(weights.data is None for weights in operator.inputs[1:2])


def is_table_lookup(operator: Operator) -> bool:
    """Return whether `operator` is a GATHER from a constant table, rather than from an activation."""
    return operator.kind == "GATHER" and any(table.data is not None for table in operator.inputs[:1])


def is_quantize_to_int32(operator: Operator) -> bool:
    """Return whether `operator` is the first of two QUANTIZE operators that convert int16 to int32 and back.

    LiteRT needs both operators to remove the zero point of an int16 tensor.
    """
    return operator.kind == "QUANTIZE" and operator.output.dtype == np.int32


def find_quantized_tensor(graph: Graph, tensor: Tensor) -> Tensor:
    """Return `tensor` if it is quantized, or else the first quantized tensor that is computed from it."""
    descendants = [tensor]
    for operator in graph.operators:
        if descendants[-1].is_quantized:
            break
        if set(operator.inputs) & set(descendants):
            descendants += operator.outputs
    if quantized_tensor := next((descendant for descendant in descendants if descendant.is_quantized), None):
        return quantized_tensor
    raise UnsupportedModelError(f"its input {tensor} is never quantized. {FULL_INT8_HINT}")


def require_known_operators(kinds: Iterable[str], extra_kinds: Iterable[str] = ()) -> None:
    """Raise `UnsupportedModelError` if any of `kinds` is in neither `SIGNATURES` nor `extra_kinds`."""
    if unknown_kinds := sorted(set(kinds) - {*SIGNATURES, *extra_kinds}):
        hints = " ".join(dict.fromkeys(map(get_operator_hint, unknown_kinds)))
        raise UnsupportedModelError(f"it uses unsupported operators: {', '.join(unknown_kinds)}. {hints}")


def require_supported(graph: Graph) -> None:
    """Raise `InputError` if `graph` is malformed, or `UnsupportedModelError` if an engine cannot run it bit-exactly."""
    require_known_operators(operator.kind for operator in graph.operators)
    for tensor in graph.list_tensors():
        _require_supported_tensor(tensor)
    for tensor in graph.inputs:
        if tensor.dtype in (np.int32, np.int64):
            raise UnsupportedModelError(f"its input {tensor.name!r} is {tensor.dtype}, which is not supported")
    defined_tensors, producers = set(graph.inputs), graph.find_producers()
    if len(defined_tensors) < len(graph.inputs) or any(tensor.data is not None for tensor in graph.inputs):
        raise InputError("it is corrupt: an input tensor is listed twice, or is a constant")
    for operator in graph.operators:
        has_undefined_input = any(tensor.data is None and tensor not in defined_tensors for tensor in operator.inputs)
        if not (get_data_inputs(operator) and operator.outputs) or has_undefined_input:
            raise InputError(f"it is corrupt: {operator} lacks an input or an output")
        if any(tensor.data is not None or tensor in defined_tensors for tensor in operator.outputs):
            raise InputError(f"it is corrupt: {operator} overwrites a tensor")
        defined_tensors.update(operator.outputs)
        if reason := (
            _find_dtype_error(operator)
            or _find_constant_input_error(operator)
            or _find_table_lookup_error(operator, producers)
            or _find_option_error(operator)
            or _find_int32_quantize_error(operator, graph)
        ):
            raise UnsupportedModelError(f"its {operator} {reason}")
    if not graph.outputs or not defined_tensors.issuperset(graph.outputs):
        raise InputError("it is corrupt: no operator computes its output")
    for tensor in graph.inputs:
        find_quantized_tensor(graph, tensor)


def _require_supported_tensor(tensor: Tensor) -> None:
    if tensor.data is None and not (min(tensor.shape, default=1) > 0 and tensor.size <= MAX_TENSOR_ELEMENTS):
        raise UnsupportedModelError(f"its tensor {tensor} is empty, or has more than {MAX_TENSOR_ELEMENTS:,} elements")
    if tensor.is_quantized:
        if not (len(tensor.scales) and np.isfinite(tensor.scales).all() and tensor.scales.min() > 0):
            raise UnsupportedModelError(f"its tensor {tensor} does not have a positive, finite scale")
        limits = np.iinfo(tensor.dtype)
        if not (tensor.zero_points.ndim and len(tensor.zero_points) and limits.min <= tensor.zero_point <= limits.max):
            raise UnsupportedModelError(
                f"its tensor {tensor} does not have a zero point from {limits.min} to {limits.max}"
            )


# Each of the following functions returns the reason why `operator` is unsupported, or None. The reason completes the
# sentence "its OPERATOR ..." in the error message.


def _find_dtype_error(operator: Operator) -> str | None:
    for source in get_data_inputs(operator):
        for target in operator.outputs:
            if (source.dtype.name, target.dtype.name) not in SIGNATURES[operator.kind].dtype_pairs:
                hint = get_dtype_hint(source.dtype, target.dtype)
                return f"has input dtype {source.dtype} and output dtype {target.dtype}. {hint}"
            if source.is_int4 or target.is_int4 or max(len(source.scales), len(target.scales)) > 1:
                return "has int4 or per-channel activations"
    return None


def _find_constant_input_error(operator: Operator) -> str | None:
    activation_count = sum(tensor.data is None for tensor in operator.inputs)
    if activation_count > sum(tensor.data is None for tensor in get_data_inputs(operator)):
        return "takes its weights, axes or shape from a tensor that is not constant"
    if has_computed_weights(operator):
        if any(bias.values.any() for bias in operator.inputs[2:]) or operator.options["fusedActivationFunction"]:
            return "has non-constant weights together with a bias or a fused activation"
    elif operator.kind in WEIGHTED_KINDS:
        weights, biases = operator.inputs[1:2], operator.inputs[3 if operator.kind == "TRANSPOSE_CONV" else 2 :]
        if not weights or weights[0].dtype != np.int8 or weights[0].zero_points.any():
            return "does not have symmetric int8 or int4 weights"
        if biases and biases[0].dtype != np.int32:
            return f"has a bias of dtype {biases[0].dtype}, not int32"
    elif operator.kind == "PRELU":
        slope_formats = [(slopes.dtype.name, len(slopes.scales)) for slopes in operator.inputs[1:]]
        if slope_formats != [("int8", 1)]:
            return "does not have int8 slopes with a per-tensor scale"
    return None


def _find_table_lookup_error(operator: Operator, producers: dict[Tensor, Operator]) -> str | None:
    """Check that int32 arithmetic occurs only in the sequence CAST, ADD, GATHER, which applies a lookup table."""
    first_input, *other_inputs = operator.inputs
    index_producers = [
        producers[tensor] for tensor in operator.inputs if tensor.dtype == np.int32 and tensor in producers
    ]
    if operator.kind in ("ADD", "GATHER") and any(producer.kind not in ("CAST", "ADD") for producer in index_producers):
        return f"computes with the int32 result of {index_producers[0]}. {POSTPROCESSING_HINT}"
    if operator.kind == "ADD" and first_input.dtype == np.int32:
        has_scalar_addend = len(other_inputs) == 1 and other_inputs[0].data is not None and other_inputs[0].size == 1
        if first_input.data is not None or not has_scalar_addend or operator.options.get("fusedActivationFunction"):
            return "is int32, which is supported only for adding a scalar constant to an activation"
    if is_table_lookup(operator):
        is_int8_table = first_input.dtype == np.int8 and len(first_input.shape) == 1
        if not is_int8_table or len(index_producers) != 1 or operator.options.get("axis") not in (0, -1):
            return "is not a lookup in a constant 1-D int8 table"
    return None


def _find_int32_quantize_error(operator: Operator, graph: Graph) -> str | None:
    source, target = operator.inputs[0], operator.output
    if is_quantize_to_int32(operator):
        is_lossless = target.scales.tolist() == source.scales.tolist() and target.zero_points.tolist() == [0]
        consumer_kinds = {consumer.kind for consumer in graph.operators if target in consumer.inputs}
        if not is_lossless or consumer_kinds != {"QUANTIZE"} or target in graph.outputs:
            return "converts to int32, which is supported only for removing a zero point before another QUANTIZE"
    elif operator.kind == "QUANTIZE" and source.dtype == np.int32:
        producers = [producer for producer in graph.operators if source in producer.outputs]
        if not any(map(is_quantize_to_int32, producers)):
            return "reads an int32 tensor that is not the output of a QUANTIZE"
    return None


def _find_option_error(operator: Operator) -> str | None:
    options = operator.options
    activation = options.get("fusedActivationFunction", NO_ACTIVATION)
    max_activation = NO_ACTIVATION if operator.kind in ("CONCATENATION", "L2_NORMALIZATION") else RELU6
    if not NO_ACTIVATION <= activation <= max_activation:
        return f"has an unsupported fused activation (fusedActivationFunction={activation})"
    for name in ("weightsFormat", "ellipsisMask", "newAxisMask", "offset", "batchDims"):
        if options.get(name):
            return f"has the unsupported option {name}={options[name]}"
    if operator.kind in ("SOFTMAX", "LOG_SOFTMAX") and operator.output.shape[-1:] > (MAX_SOFTMAX_LENGTH,):
        return f"has length {operator.output.shape[-1]}, and TFLM's accumulator can overflow above {MAX_SOFTMAX_LENGTH}"
    return None
