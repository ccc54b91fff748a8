"""Lowers data movement to strided copies. Each call reads one input tile and writes one output tile.

A tile is a range of consecutive positions (pixels or tokens, with all their channels).
A segment is a range of elements that is contiguous in both the input and the output.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from firmware_gen.compiler.ir.nodes import GatherNode
from firmware_gen.compiler.ir.program import LoweredOp, Operand, Region
from firmware_gen.compiler.ir.tiling import get_channel_count, split_tensor_into_tiles
from firmware_gen.compiler.lowering.context import LoweringContext, register_lowering
from firmware_gen.compiler.lowering.copy_patterns import find_copy_patterns
from firmware_gen.utils.arrays import Array

# A transpose can need a call for every pair of input and output tiles. If the call count of a copy reaches both of
# these limits, the copy is lowered again with tiles that are TILE_GROWTH_FACTOR times as large.
MAX_CALLS_PER_TILE, MAX_CALL_COUNT = 8, 256
TILE_GROWTH_FACTOR = 4
# Segments are split into equal lengths only if the segment count grows by less than this factor.
MAX_SEGMENT_SPLIT_RATIO = 1.4


class CopyCall(NamedTuple):
    """Copies `segment_count` segments, `repeat_count` times. All strides are in bytes."""

    output: Region
    input: Region
    segment_count: int
    segment_bytes: int
    output_stride: int
    input_stride: int
    repeat_count: int
    output_repeat_stride: int
    input_repeat_stride: int

    @property
    def is_strided(self) -> bool:
        """Whether the call copies several segments, so that it may skip bytes of its output region."""
        return self.segment_count * self.repeat_count > 1

    @property
    def has_contiguous_output(self) -> bool:
        """Whether the call writes every byte of its output region."""
        return self.output.size == self.segment_bytes * self.segment_count * self.repeat_count


@register_lowering("MOVE")
def lower_data_movement(node: GatherNode, context: LoweringContext) -> LoweredOp | None:
    """Lower `node` to copies. If no element moves, alias the output to the input's buffer and return None."""
    sources, source_indices = [context.get_operand(tensor) for tensor in node.inputs], node.source_indices
    if source_indices is None:
        context.buffers[node.output] = sources[0].buffer
        return None
    target = context.get_operand(node.output)
    return LoweredOp(
        kernel="copy",
        header="copy",
        function_name="run_copy",
        parameters=None,
        generate_calls=lambda tile_bytes: _build_copy_calls(sources, target, source_indices, tile_bytes),
    )


def _build_copy_calls(
    sources: list[Operand], target: Operand, source_indices: Array, tile_bytes: int
) -> list[CopyCall]:
    """Return the calls that fill `target` from `sources`, in tiles of about `tile_bytes`.

    `source_indices` has, for each element of `target`, its index in the concatenation of the flattened `sources`.
    """
    # The start of each source in that concatenation, followed by the size of the concatenation.
    source_offsets = np.cumsum([0, *(source.tensor.size for source in sources)])
    source_tile_starts = np.concatenate(
        [
            _compute_tile_starts(source, tile_bytes) + offset
            for source, offset in zip(sources, source_offsets, strict=False)
        ]
    )
    target_tile_starts = _compute_tile_starts(target, tile_bytes)

    # A segment must not cross a tile boundary of the input or of the output.
    is_segment_start = np.concatenate([[True], np.diff(source_indices) != 1])
    is_segment_start |= np.isin(source_indices, source_tile_starts)
    is_segment_start[target_tile_starts] = True
    segment_starts = _equalize_segments(np.flatnonzero(is_segment_start), len(source_indices))
    segment_lengths = np.diff(segment_starts, append=len(source_indices))

    # Segments can share a call if they have the same length, input tile and output tile.
    source_tiles = source_tile_starts.searchsorted(source_indices[segment_starts], "right")
    target_tiles = target_tile_starts.searchsorted(segment_starts, "right")
    keys = np.stack([segment_lengths, source_tiles, target_tiles])
    order = np.lexsort(keys)
    groups = np.split(order, np.flatnonzero(np.diff(keys[:, order]).any(0)) + 1)
    element_bytes = target.tensor.dtype.itemsize

    def generate_group_calls(segment_indices: Array) -> Iterator[CopyCall]:
        output_starts = segment_starts[segment_indices]
        input_starts = source_indices[output_starts]
        source_index = int(source_offsets.searchsorted(input_starts[0], "right")) - 1
        length = int(segment_lengths[segment_indices[0]])
        start_pairs = np.stack([output_starts, input_starts - source_offsets[source_index]], 1)
        for output_start, input_start, inner_loop, outer_loop in find_copy_patterns(start_pairs):
            segment_count, output_stride, input_stride = inner_loop
            repeat_count, output_repeat_stride, input_repeat_stride = outer_loop
            output_extent = (repeat_count - 1) * output_repeat_stride + (segment_count - 1) * output_stride + length
            input_extent = (repeat_count - 1) * input_repeat_stride + (segment_count - 1) * input_stride + length
            yield CopyCall(
                output=target.get_region(output_start, output_extent),
                input=sources[source_index].get_region(input_start, input_extent),
                segment_count=segment_count,
                segment_bytes=length * element_bytes,
                output_stride=output_stride * element_bytes,
                input_stride=input_stride * element_bytes,
                repeat_count=repeat_count,
                output_repeat_stride=output_repeat_stride * element_bytes,
                input_repeat_stride=input_repeat_stride * element_bytes,
            )

    lazy_calls = chain.from_iterable(map(generate_group_calls, groups))
    if tile_bytes >= source_offsets[-1]:
        return list(lazy_calls)
    call_limit = max(MAX_CALLS_PER_TILE * (len(source_tile_starts) + len(target_tile_starts)), MAX_CALL_COUNT)
    calls = list(islice(lazy_calls, call_limit))
    if len(calls) < call_limit:
        return calls
    return _build_copy_calls(sources, target, source_indices, TILE_GROWTH_FACTOR * tile_bytes)


def _compute_tile_starts(operand: Operand, tile_bytes: int) -> Array:
    """Return the flat element index at which each tile of `operand` starts."""
    return np.array(
        [start * get_channel_count(operand.tensor) for start, _ in split_tensor_into_tiles(operand.tensor, tile_bytes)]
    )


def _equalize_segments(segment_starts: Array, element_count: int) -> Array:
    """Return the segment starts after splitting the segments to one length, if MAX_SEGMENT_SPLIT_RATIO allows that.

    In a channel shuffle, one position's last segment merges with the next position's first, because they are
    contiguous. Splitting the merged segments restores a constant stride.
    """
    common_length = int(np.gcd.reduce(np.diff(segment_starts, append=element_count)))
    if element_count / len(segment_starts) < MAX_SEGMENT_SPLIT_RATIO * common_length:
        return np.arange(0, element_count, common_length)
    return segment_starts
