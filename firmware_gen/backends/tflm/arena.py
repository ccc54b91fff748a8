"""Computes an upper bound on the tensor arena that TFLite Micro (TFLM) needs for a model, without running TFLM."""

import math

from firmware_gen.compiler.planning.arena_packing import LiveRange, pack_buffers
from firmware_gen.tflite.graph import Graph, Operator
from firmware_gen.tflite.supported_operators import WEIGHTED_KINDS

BUFFER_ALIGNMENT = 16
# Upper bounds on the interpreter's persistent allocations, with 64-bit pointers.
INTERPRETER_BYTES = 2048
BYTES_PER_OPERATOR = 320
BYTES_PER_TENSOR = 32
BYTES_PER_CHANNEL = 12
LOOKUP_TABLE_BYTES = 256
# An upper bound on the memory planner's temporary allocations.
PLANNER_BYTES_PER_TENSOR = 128
# A safety margin that is added to the size of every kernel's scratch buffer.
MIN_SCRATCH_BYTES = 1024
# CMSIS-NN's depthwise kernel sizes its scratch buffer for blocks of this many channels.
CMSIS_CHANNEL_BLOCK = 128


def estimate_tflm_arena_bytes(graph: Graph) -> int:
    """Return an arena size, rounded up to 1 KiB, that is sufficient for `graph` in any likely TFLM build.

    The kernels' scratch requirements vary between TFLM builds. For a safe bound, the largest scratch buffer is assumed
    to be live during the whole inference.
    """
    tensor_count = len(graph.list_tensors())
    scratch_bytes = max(map(_estimate_scratch_bytes, graph.operators), default=0)
    temporary_bytes = max(_estimate_activation_bytes(graph) + scratch_bytes, PLANNER_BYTES_PER_TENSOR * tensor_count)
    persistent_bytes = INTERPRETER_BYTES + BYTES_PER_TENSOR * tensor_count
    persistent_bytes += sum(map(_estimate_persistent_bytes, graph.operators))
    return math.ceil((temporary_bytes + persistent_bytes) / 1024) * 1024


def _estimate_activation_bytes(graph: Graph) -> int:
    """Return the size of the activation buffers after packing them largest first, like TFLM's memory planner.

    TFLM builds differ in how they order tensors of equal size, so both tie-breaking orders are tried, and the larger
    result is returned.
    """
    operators = list(enumerate(graph.operators))
    first_use = dict.fromkeys(graph.inputs, 0) | {
        tensor: index for index, operator in operators for tensor in operator.outputs
    }
    last_use = first_use | {tensor: index for index, operator in operators for tensor in operator.inputs}
    last_use |= dict.fromkeys(graph.outputs, len(operators))
    live_ranges = [LiveRange(tensor.nbytes, first, last_use[tensor]) for tensor, first in first_use.items()]
    orders = (
        sorted(range(len(live_ranges)), key=lambda index: (-live_ranges[index].size, tie_direction * index))
        for tie_direction in (1, -1)
    )
    return max(
        pack_buffers([[live_range] for live_range in live_ranges], order, BUFFER_ALIGNMENT)[0] for order in orders
    )


def _estimate_persistent_bytes(operator: Operator) -> int:
    if operator.kind == "BATCH_MATMUL":
        # The kernel allocates persistent buffers for transposed copies of both operands.
        return 2 * BYTES_PER_OPERATOR + sum(tensor.nbytes for tensor in operator.inputs)
    if operator.kind == "ELU":
        return BYTES_PER_OPERATOR + LOOKUP_TABLE_BYTES
    return BYTES_PER_OPERATOR + (
        BYTES_PER_CHANNEL * operator.output.shape[-1] if operator.kind in WEIGHTED_KINDS else 0
    )


def _estimate_scratch_bytes(operator: Operator) -> int:
    output = operator.output
    accumulator_bytes = 4 * output.size
    if operator.kind == "TRANSPOSE_CONV":
        # Besides the int32 accumulators, CMSIS-NN needs either a few extra accumulator rows or a reversed filter.
        weights = operator.inputs[1]
        _, kernel_height, kernel_width, _ = weights.shape
        stride = int(max(operator.options["strideH"], operator.options["strideW"]))
        buffered_pixels = max(kernel_height, stride) * (output.shape[2] + kernel_width + stride)
        return accumulator_bytes + 4 * buffered_pixels * output.shape[3] + 5 * weights.size + MIN_SCRATCH_BYTES
    if operator.kind in WEIGHTED_KINDS:
        # The returned sum covers unpacked int4 weights, CMSIS-NN's im2col buffer, and temporary copies of the scales.
        weights = operator.inputs[1]
        min_channels = CMSIS_CHANNEL_BLOCK if operator.kind == "DEPTHWISE_CONV_2D" else 0
        reduction_size = math.prod(weights.shape[1:-1]) * max(weights.shape[-1], min_channels)
        return weights.size * weights.is_int4 + 4 * reduction_size + 16 * output.shape[-1] + MIN_SCRATCH_BYTES
    if operator.kind in ("MEAN", "SUM", "AVERAGE_POOL_2D"):
        return accumulator_bytes + MIN_SCRATCH_BYTES
    return MIN_SCRATCH_BYTES
