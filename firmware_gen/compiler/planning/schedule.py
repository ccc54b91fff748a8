"""Orders the kernel calls, and drops those that no output depends on. A call computes one row or tile of a layer.

The default order is a depth-first traversal from the outputs: each call runs just before the first call that needs
its result. The example below has a 3x3 convolution A, then a 1x1 convolution B, and an input of four rows. The right
column is the resulting order. The call A0 computes row 0 of A, and the call in0 receives input row 0.

    B0 reads A0, which reads input rows 0 and 1     in0 in1 A0 B0
    B1 reads A1, which also reads row 2             in2 A1 B1
    B2 reads A2, which also reads row 3             in3 A2 B2
    B3 reads A3, which reads no further row         A3 B3

Each row of A is consumed immediately, and at most three input rows are live at once. These short live ranges let
memory.py allocate an arena that is smaller than the tensors.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from firmware_gen.compiler.ir.program import Buffer, KernelCall, LoweredOp, Region
from firmware_gen.compiler.lowering.reduction import ReduceOuterAxisCall
from firmware_gen.compiler.lowering.strided_copy import CopyCall


class DependencyIndex:
    """Finds the producers of a region or of a call's inputs among `calls`, which are in topological order."""

    def __init__(self, calls: list[KernelCall]) -> None:
        self._producers: dict[Buffer, list[KernelCall]] = defaultdict(list)
        for call in calls:
            self._producers[call.output_region.buffer].append(call)
        # For each buffer, the start and the end of each producer's output region, with shape [2, producers].
        self._output_bounds = {
            buffer: np.array([(call.output_region.start, call.output_region.end) for call in producers]).T
            for buffer, producers in self._producers.items()
        }
        self._call_indices = {call: index for index, call in enumerate(calls)}
        self._visited_regions: set[Region] = set()

    def find_producers(self, region: Region) -> list[KernelCall]:
        """Return the calls whose output overlaps `region`."""
        starts, ends = self._output_bounds[region.buffer]
        overlapping_indices = np.flatnonzero((starts < region.end) & (ends > region.start))
        return [self._producers[region.buffer][index] for index in overlapping_indices]

    def iterate_dependencies(self, call: KernelCall) -> Iterator[KernelCall]:
        """Yield the calls that must run before `call`, skipping regions whose producers have all been yielded before.

        The caller must schedule each yielded call before it requests the next one.
        """
        for region in call.input_regions:
            if region in self._visited_regions:
                continue
            producers = self.find_producers(region)
            # If `region` is an accumulator buffer, later calls write it too. Only the earlier ones are dependencies.
            earlier = [producer for producer in producers if self._call_indices[producer] < self._call_indices[call]]
            yield from earlier
            if len(earlier) == len(producers):
                self._visited_regions.add(region)


def schedule_depth_first(
    input_calls: list[KernelCall], calls: list[KernelCall], outputs: list[Region]
) -> list[KernelCall]:
    """Return `input_calls` and those `calls` that `outputs` depend on, in depth-first order."""
    index = DependencyIndex(input_calls + calls)
    # An insertion-ordered set.
    scheduled: dict[KernelCall, None] = {}
    pending_input_calls = iter(input_calls)
    roots = [call for region in outputs if region.buffer.constant is None for call in index.find_producers(region)]
    # The application supplies the entire input, even if no call reads the last rows.
    roots.append(input_calls[-1])
    # Each entry is a call and its remaining dependencies. A recursive traversal would exceed Python's recursion limit.
    stack: list[tuple[KernelCall | None, Iterator[KernelCall]]] = [(None, iter(roots))]
    while stack:
        call, dependencies = stack[-1]
        dependency = next((candidate for candidate in dependencies if candidate not in scheduled), None)
        if dependency is None:
            stack.pop()
            if call:
                scheduled[call] = None
        elif dependency.layer is input_calls[0].layer:
            # Input rows arrive in order, so all earlier rows come first.
            while dependency not in scheduled:
                scheduled[next(pending_input_calls)] = None
        else:
            stack.append((dependency, index.iterate_dependencies(dependency)))
    return _hoist_copies(_hoist_global_reductions(list(scheduled), index), index)


def _hoist_global_reductions(calls: list[KernelCall], index: DependencyIndex) -> list[KernelCall]:
    """Return `calls` with each call of a reduction to one vector moved to just after its last producer.

    In depth-first order, the mean of an early feature map for a second output runs after the whole network, and all
    rows of that map stay live until then. After the move, only the accumulators do.
    """
    sort_keys = {call: (time, time) for time, call in enumerate(calls)}
    result_counts = Counter(
        call.layer for call in calls if isinstance(call.arguments, ReduceOuterAxisCall) and call.arguments.is_last
    )
    for time, call in enumerate(calls):
        if result_counts[call.layer] == 1 and call.input_regions:
            producers = (producer for region in call.input_regions for producer in index.find_producers(region))
            # Later calls write the accumulators too.
            earlier_keys = (sort_keys[producer] for producer in producers if sort_keys[producer][1] < time)
            sort_keys[call] = max(earlier_keys)[0], time
    return sorted(calls, key=sort_keys.__getitem__)


def _hoist_copies(calls: list[KernelCall], index: DependencyIndex) -> list[KernelCall]:
    """Return `calls` with each `CopyCall` moved to just after its last producer, if the move needs no extra RAM.

    In depth-first order, a transpose reads a small part of each input row at a time, which keeps every row live until
    the transpose ends. A copy is hoisted if no other layer reads its input buffer, and it writes contiguous bytes.
    """
    consumers: dict[Buffer, set[LoweredOp]] = defaultdict(set)
    for call in calls:
        for region in call.input_regions:
            consumers[region.buffer].add(call.layer)
    # A call's time is its index in `calls`. A hoisted copy sorts by its last producer's time, then by its own time.
    sort_keys = {call: (time, time) for time, call in enumerate(calls)}
    for time, call in enumerate(calls):
        copy = call.arguments
        if not (isinstance(copy, CopyCall) and call.input_regions):
            continue
        if len(consumers[copy.input.buffer]) == 1 and copy.has_contiguous_output:
            sort_keys[call] = max(sort_keys[producer][0] for producer in index.find_producers(copy.input)), time
    return sorted(calls, key=sort_keys.__getitem__)


def schedule_layer_by_layer(
    input_calls: list[KernelCall], calls: list[KernelCall], outputs: list[Region]
) -> list[KernelCall]:
    """Return `input_calls` and those `calls` that `outputs` depend on, in layer order, for multithreaded execution."""
    required_calls = set(schedule_depth_first(input_calls, calls, outputs))
    return input_calls + [call for call in calls if call in required_calls]
