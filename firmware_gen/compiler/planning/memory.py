"""Assigns an arena offset to every operand of the scheduled kernel calls, by liveness analysis.

An operand is a region (a byte range) of a buffer, such as one row of a tensor. Overlapping regions of a buffer are
merged into one allocation, which is live from the first call that accesses it to the last. Two allocations can share
memory if their live ranges are disjoint. In this example, `in` is the input, A is a 3x3 convolution, and B is a 1x1
convolution after A. Each call writes one row: for example, call A0 writes row 0 of A's output. The bars are the live
ranges of those rows:

    call     in0  in1  A0   B0   in2  A1   B1
    in0      ===========================           last read by A1
    in1           ===========================...   last read by A2
    A0                 =======                     last read by B0
    in2                          ============...   can reuse the memory of A0
    A1                                =======

If calls access different segments of an allocation, each segment has its own live range.

The output of an in-place call aliases one of the call's inputs, if the call is the last consumer of that input.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter

import numpy as np

from firmware_gen.compiler.ir.program import Buffer, KernelCall, Region
from firmware_gen.compiler.planning.arena_packing import LiveRange, pack_buffers

# The initial value of `first_use`: later than any call.
NEVER = 2**62


@dataclass(eq=False)
class Allocation:
    """The bytes `start` to `end` of a buffer, which must be contiguous in the arena."""

    start: int
    end: int
    first_use: int = NEVER
    last_use: int = 0
    # The calls that access the allocation at `last_use`. None denotes the application's read of a model output.
    last_users: set[KernelCall | None] = field(default_factory=set)
    # The region and the time of every access.
    uses: list[tuple[Region, int]] = field(default_factory=list)
    # For the output of an in-place call: the allocation whose memory it reuses.
    alias_of: Allocation | None = None
    # The arena offset. It is set only if `alias_of` is None.
    offset: int = 0

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def base(self) -> Allocation:
        """The allocation that owns the memory."""
        return self.alias_of or self

    def has_same_bounds(self, region: Region) -> bool:
        return (self.start, self.end) == (region.start, region.end)

    def record_use(self, region: Region, time: int, user: KernelCall | None) -> None:
        """Record an access. Accesses must be recorded in order of `time`."""
        self.uses.append((region, time))
        self.last_users = self.last_users | {user} if time == self.last_use else {user}
        self.first_use, self.last_use = min(self.first_use, time), time

    def compute_live_ranges(self, guard_bytes: int) -> list[LiveRange]:
        """Return the live range of each segment of the allocation, with `guard_bytes` added to the segment's size."""
        bounds = sorted({bound for region, _ in self.uses for bound in (region.start, region.end)})
        if len(bounds) == 2:
            return [LiveRange(self.size + guard_bytes, self.first_use, self.last_use)]
        first_uses, last_uses = np.full(len(bounds) - 1, NEVER), np.zeros(len(bounds) - 1, int)
        for region, time in self.uses:
            segments = slice(bisect_left(bounds, region.start), bisect_left(bounds, region.end))
            first_uses[segments] = np.minimum(first_uses[segments], time)
            last_uses[segments] = np.maximum(last_uses[segments], time)
        # Merge adjacent segments with equal live ranges, because packing time is quadratic in the number of segments.
        starts_new_range = (np.diff(first_uses, prepend=-1) != 0) | (np.diff(last_uses, prepend=-1) != 0)
        return [
            LiveRange(
                bounds[end] - bounds[start] + guard_bytes,
                int(first_uses[start]),
                int(last_uses[start]),
                bounds[start] - self.start,
            )
            for start, end in pairwise([*np.flatnonzero(starts_new_range).tolist(), len(first_uses)])
        ]


class MemoryPlan:
    """The arena layout for a schedule.

    `times` holds each call's logical time step. Calls with equal times may run concurrently. `scratch_bytes` holds the
    size of each call's temporary buffer, which is always at offset 0. `outputs` stay live after the last call. Offsets
    are multiples of `alignment`, and `guard_bytes` of padding follow each allocation.
    """

    def __init__(
        self,
        calls: list[KernelCall],
        times: list[int],
        outputs: list[Region],
        scratch_bytes: list[int],
        alignment: int,
        guard_bytes: int,
    ) -> None:
        self._times, self._guard_bytes = times, guard_bytes
        uses: list[tuple[Region, int, KernelCall | None]] = [
            (region, time, call)
            for call, time in zip(calls, times, strict=True)
            for region in (*call.input_regions, call.output_region)
        ]
        uses += [(region, times[-1] + 1, None) for region in outputs if region.buffer.constant is None]
        self._allocations = _merge_overlapping_regions([region for region, _, _ in uses])
        for region, time, call in uses:
            self._find_allocation(region).record_use(region, time, call)
        for call, time in zip(calls, times, strict=True):
            if call.layer.in_place:
                self._alias_output_to_input(call, time)
        bases = self._merge_aliases()
        self._live_ranges = {base: base.compute_live_ranges(guard_bytes) for base in bases}

        # The scratch buffer, at index -1, is packed first so that it gets offset 0.
        buffers = [*self._live_ranges.values(), _compute_scratch_live_ranges(scratch_bytes, times)]
        packings = (pack_buffers(buffers, [-1, *order], alignment) for order in _list_packing_orders(bases))
        self.size, offsets = min(packings)
        for base, offset in zip(bases, offsets[:-1], strict=True):
            base.offset = offset
        # The number of live bytes during each call, excluding scratch.
        self.live_bytes = _count_live_bytes([segment for segments in buffers[:-1] for segment in segments], times)

    def get_offset(self, region: Region) -> int:
        """Return the arena offset of the first byte of `region`."""
        allocation = self._find_allocation(region)
        return allocation.base.offset + region.start - allocation.start

    def get_live_regions(self, call_index: int) -> list[Region]:
        """Return the regions that are live during call `call_index`, in order of arena offset."""
        time = self._times[call_index]
        written = [
            (buffer, allocation)
            for buffer, allocations in self._allocations.items()
            for allocation in allocations
            if allocation.first_use <= time
        ]
        written.sort(key=lambda pair: pair[1].first_use)
        # Among allocations that alias each other, the memory holds the one that was written last.
        contents = {allocation.base: (buffer, allocation.start) for buffer, allocation in written}
        live_regions = [
            Region(buffer, start + segment.offset, start + segment.offset + segment.size - self._guard_bytes)
            for base, (buffer, start) in contents.items()
            for segment in self._live_ranges[base]
            if segment.first_use <= time <= segment.last_use
        ]
        return sorted(live_regions, key=self.get_offset)

    def _find_allocation(self, region: Region) -> Allocation:
        allocations = self._allocations[region.buffer]
        return allocations[bisect_right(allocations, region.start, key=attrgetter("start")) - 1]

    def _alias_output_to_input(self, call: KernelCall, time: int) -> None:
        """Let the output of `call` overwrite an input of the same size, if `call` is that input's last consumer."""
        target = self._find_allocation(call.output_region)
        if not target.has_same_bounds(call.output_region) or target.first_use != time:
            return
        for source in map(self._find_allocation, call.input_regions):
            regions = (region for region in call.input_regions if self._find_allocation(region) is source)
            is_read_entirely = all(map(source.has_same_bounds, regions))
            if is_read_entirely and source.last_users == {call} and source.size == target.size:
                target.alias_of = source.base
                return

    def _merge_aliases(self) -> list[Allocation]:
        """Add the accesses of each alias to its base allocation, and return the base allocations."""
        allocations = [allocation for group in self._allocations.values() for allocation in group]
        for alias in allocations:
            if base := alias.alias_of:
                base.last_use = max(base.last_use, alias.last_use)
                shift = base.start - alias.start
                base.uses += [
                    (Region(buffer, start + shift, end + shift), time) for (buffer, start, end), time in alias.uses
                ]
        return [allocation for allocation in allocations if not allocation.alias_of]


def _merge_overlapping_regions(regions: list[Region]) -> dict[Buffer, list[Allocation]]:
    """Return each buffer's allocations in ascending order, such that every region lies within one allocation."""
    allocations_by_buffer: dict[Buffer, list[Allocation]] = defaultdict(list)
    for buffer, start, end in sorted(regions, key=attrgetter("start")):
        allocations = allocations_by_buffer[buffer]
        if allocations and start < allocations[-1].end:
            allocations[-1].end = max(allocations[-1].end, end)
        else:
            allocations.append(Allocation(start, end))
    return allocations_by_buffer


def _compute_scratch_live_ranges(scratch_bytes: list[int], times: list[int]) -> list[LiveRange]:
    """Split the scratch buffer into segments, each live from the first call that needs it to the last."""
    live_ranges = []
    for start, end in pairwise([0, *sorted(set(scratch_bytes))]):
        use_times = [time for size, time in zip(scratch_bytes, times, strict=True) if size >= end]
        live_ranges.append(LiveRange(end - start, use_times[0], use_times[-1], start))
    return live_ranges


def _list_packing_orders(allocations: list[Allocation]) -> list[list[int]]:
    """Return several orders of the indices of `allocations`. Packing is greedy, and no order is always the best."""
    sizes, first_uses, last_uses = np.array(list(map(attrgetter("size", "first_use", "last_use"), allocations))).T
    durations = last_uses - first_uses + 1
    # np.lexsort sorts by its last key, and breaks ties with the key before it.
    largest_first = np.lexsort((first_uses, -sizes))
    longest_lived_first = np.lexsort((-sizes, -durations))
    largest_area_first = np.lexsort((-sizes * durations,))
    # Durations within the same power of two count as equal.
    longest_then_latest_first = np.lexsort((-last_uses, -np.log2(durations).astype(int)))
    orders = largest_first, longest_lived_first, largest_area_first, longest_then_latest_first
    return [order.tolist() for order in orders]


def _count_live_bytes(live_ranges: list[LiveRange], times: list[int]) -> list[int]:
    """Return the total size of the ranges that are live at each of `times`."""
    sizes, first_uses, last_uses, _ = np.array(live_ranges).T
    # The outputs are live at times[-1] + 1, and are freed at times[-1] + 2.
    time_count = times[-1] + 3
    allocated, freed = np.bincount(first_uses, sizes, time_count), np.bincount(last_uses + 1, sizes, time_count)
    return list((allocated - freed).cumsum()[times].astype(int).tolist())
