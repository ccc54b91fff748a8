"""Assigns arena offsets to buffers with known live ranges, by first-fit allocation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class LiveRange(NamedTuple):
    """One part of a buffer: `size` bytes at `offset`. The part is live from `first_use` to `last_use` inclusive."""

    size: int
    first_use: int
    last_use: int
    offset: int = 0


def pack_buffers(buffers: Sequence[Sequence[LiveRange]], order: Sequence[int], alignment: int) -> tuple[int, list[int]]:
    """Return the arena's size and each buffer's offset, in bytes.

    A buffer consists of contiguous parts, each with its own live range. `order` lists the buffer indices in the order
    of allocation. Each buffer takes the lowest multiple of `alignment` at which none of its parts overlaps an allocated
    part that is live at the same time.
    """
    parts = np.array([part for index in order for part in buffers[index]], np.int64)
    sizes, first_uses, last_uses, starts = parts.T.copy()
    ends, offsets, allocated_count = starts + sizes, [0] * len(buffers), 0
    for index in order:
        current = slice(allocated_count, allocated_count + len(buffers[index]))
        first_use, last_use = first_uses[current], last_uses[current]
        live = np.flatnonzero(
            (first_uses[:allocated_count] <= last_use.max()) & (last_uses[:allocated_count] >= first_use.min())
        )
        if len(live):
            # If an allocated part overlaps in time with every part of this buffer, it conflicts with the whole buffer.
            # Only the other allocated parts need a pairwise comparison.
            is_always_live = (first_uses[live] <= last_use.min()) & (last_uses[live] >= first_use.max())
            always_live, partly_live = live[is_always_live], live[~is_always_live]
            part_indices, columns = np.nonzero(
                (first_uses[partly_live] <= last_use[:, None]) & (last_uses[partly_live] >= first_use[:, None])
            )
            conflicts = partly_live[columns]
            # Each conflict forbids the offsets strictly between its lower and its upper bound.
            lower_bounds = np.concatenate(
                [starts[always_live] - ends[current].max(), starts[conflicts] - ends[current][part_indices]]
            )
            upper_bounds = np.concatenate(
                [ends[always_live] - starts[current].min(), ends[conflicts] - starts[current][part_indices]]
            )
            offsets[index] = _find_lowest_free_offset(lower_bounds, upper_bounds, alignment)
        starts[current] += offsets[index]
        ends[current] += offsets[index]
        allocated_count = current.stop
    return -(-int(ends.max()) // alignment) * alignment, offsets


def _find_lowest_free_offset(lower_bounds: np.ndarray, upper_bounds: np.ndarray, alignment: int) -> int:
    """Return the lowest non-negative multiple of `alignment` outside all the open intervals (lower, upper)."""
    ascending = lower_bounds.argsort()
    candidates = np.maximum.accumulate(np.concatenate([[0], -(-upper_bounds[ascending] // alignment) * alignment]))
    return int(candidates[np.append(candidates[:-1] <= lower_bounds[ascending], True).argmax()])
