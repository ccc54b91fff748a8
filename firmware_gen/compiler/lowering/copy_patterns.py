"""Compresses a list of memory copies into a few strided loop nests. A copy is an (output, input) pair of offsets."""

from typing import NamedTuple

import numpy as np

from firmware_gen.compiler.ir.tiling import split_into_progressions
from firmware_gen.utils.arrays import Array


class CopyLoop(NamedTuple):
    iterations: int = 1
    output_stride: int = 0
    input_stride: int = 0


class CopyPattern(NamedTuple):
    """Two nested loops, and the offsets of their first copy. No stride is negative."""

    output_offset: int
    input_offset: int
    inner: CopyLoop
    outer: CopyLoop = CopyLoop()


def find_copy_patterns(offsets: Array) -> list[CopyPattern]:
    """Return patterns that together perform each copy exactly once.

    `offsets` has one row per copy, with the output offset and the input offset. It is sorted by output offset.
    """
    patterns: list[CopyPattern] = []
    while len(offsets):
        period, repeat_count = _find_periodic_prefix(offsets)
        if repeat_count == 1:
            return patterns + _find_single_loop_patterns(offsets)
        outer_loop = CopyLoop(repeat_count, *(offsets[period] - offsets[0]).tolist())
        patterns += _repeat_in_loop(offsets[:period], outer_loop)
        offsets = offsets[period * repeat_count :]
    return patterns


def _find_periodic_prefix(offsets: Array) -> tuple[int, int]:
    """Return the length of the shortest prefix of `offsets` that repeats at a constant stride, and its repeat count.

    The count includes the prefix itself, so it is 1 if no prefix repeats.
    """
    differences = np.diff(offsets, axis=0)
    # The candidate period is the first shift at which the first half of `differences` occurs again. `bytes.find`
    # finds that shift in linear time.
    encoded, row_bytes = differences.tobytes(), 2 * differences.itemsize
    first_half = encoded[: max(len(differences) // 2, 1) * row_bytes]
    period, misalignment = divmod(encoded.find(first_half, row_bytes), row_bytes)
    if period < 1 or misalignment or (offsets[period] < offsets[0]).any():
        return len(offsets), 1
    is_periodic = (offsets[period:] - offsets[:-period] == offsets[period] - offsets[0]).all(1)
    return period, 1 + int(np.append(is_periodic, False).argmin()) // period


def _repeat_in_loop(offsets: Array, loop: CopyLoop) -> list[CopyPattern]:
    """Return patterns that perform the copies in `offsets` once per iteration of `loop`."""
    patterns = find_copy_patterns(offsets)
    # A pattern that already has two loops cannot take a third, so `loop` is unrolled around it.
    unrolled = [
        pattern._replace(
            output_offset=pattern.output_offset + iteration * loop.output_stride,
            input_offset=pattern.input_offset + iteration * loop.input_stride,
        )
        for pattern in patterns
        if pattern.outer.iterations > 1
        for iteration in range(loop.iterations)
    ]
    single_loops = [pattern for pattern in patterns if pattern.outer.iterations == 1]
    if unrolled and len(unrolled) + len(single_loops) > len(alternative := _find_single_loop_patterns(offsets)):
        unrolled, single_loops = [], alternative
    # The loop with more iterations becomes the inner one.
    return unrolled + [
        CopyPattern(pattern.output_offset, pattern.input_offset, *sorted((pattern.inner, loop), reverse=True))
        for pattern in single_loops
    ]


def _find_single_loop_patterns(offsets: Array) -> list[CopyPattern]:
    """Return patterns of one loop each.

    The copies are sorted by output offset or by input offset, whichever gives fewer patterns. For example, sorting by
    input offset gives far fewer patterns for a channel shuffle.
    """
    candidates = []
    for sorted_offsets in (offsets, offsets[offsets[:, 1].argsort(kind="stable")]):
        output_offsets, input_offsets = sorted_offsets.T.tolist()
        segments = split_into_progressions(output_offsets, input_offsets)
        candidates.append(
            [CopyPattern(output_offsets[start], input_offsets[start], CopyLoop(*loop)) for start, *loop in segments]
        )
    return min(candidates, key=len)
