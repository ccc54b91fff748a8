"""Describes which bytes each layer's kernel calls write. That description is the layer's output trace.

The device uses the trace to checksum the layer's output while the calls produce it. `firmware_gen verify` compares
those checksums with the reference interpreter's, to find the first layer that differs.
"""

from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

from firmware_gen.compiler.ir.program import KernelCall, LoweredOp
from firmware_gen.compiler.lowering.strided_copy import CopyCall


@dataclass(frozen=True)
class OutputTrace:
    """Each call writes `bytes_per_count * count` bytes. The default value means that the layer is not traced.

    `count` is the call's argument at `count_argument_index`, or 1 if that index is 0. (Argument 0 is never a count: it
    is the output.)
    """

    bytes_per_count: int = 0
    count_argument_index: int = 0
    # The (start, end) byte ranges of the output tensor, in the order in which the calls write them.
    spans: tuple[tuple[int, int], ...] = ()


def compute_output_trace(layer: LoweredOp, calls: list[KernelCall]) -> OutputTrace:
    """Return the trace of `layer` from its `calls`, which are in execution order.

    A layer is not traced if it writes with a stride, accumulates across calls, or produces a tensor that exists only
    in the compiler and not in the .tflite file.
    """
    regions = [call.output_region for call in calls]
    is_strided = any(isinstance(call.arguments, CopyCall) and call.arguments.is_strided for call in calls)
    has_overlap = any(left.end > right.start for left, right in pairwise(sorted(regions, key=attrgetter("start"))))
    if layer.tensor_index is None or is_strided or has_overlap or len({region.buffer for region in regions}) > 1:
        return OutputTrace()
    spans: list[tuple[int, int]] = []
    for region in regions:
        extends_last_span = spans and spans[-1][1] == region.start
        spans.append((spans.pop()[0] if extends_last_span else region.start, region.end))
    sizes = [region.size for region in regions]
    for argument_index, counts in _collect_count_candidates(calls).items():
        bytes_per_count = sizes[0] // max(counts[0], 1)
        if sizes == [bytes_per_count * count for count in counts]:
            return OutputTrace(bytes_per_count, argument_index, tuple(spans))
    return OutputTrace()


def _collect_count_candidates(calls: list[KernelCall]) -> dict[int, list[int]]:
    """Return the per-call values of each integer argument, by argument index. Index 0 maps to the constant 1."""
    candidates = {0: [1] * len(calls)}
    for index, values in enumerate(zip(*(call.argument_values for call in calls), strict=True)):
        if isinstance(values[0], int):
            candidates[index] = list(values)
    return candidates
