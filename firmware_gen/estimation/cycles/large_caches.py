"""Models the stalls of large CPU caches, for the latency estimate.

`CostModel` simulates caches on trace segments, which are short samples of a kernel's executed instructions. A segment
is too short to warm up a large cache. This module therefore tracks the contents of large caches across all the kernel
calls of an inference, in pages of PAGE_BYTES rather than in cache lines.
"""

import math
from collections.abc import Sequence

from firmware_gen.compiler.ir.program import KernelCall, LoweredOp, Region, count_array_bytes
from firmware_gen.compiler.planning.plan import Plan
from firmware_gen.estimation.cycles.caches import LruCache, get_line_indices
from firmware_gen.estimation.cycles.emulator import TraceSegment
from firmware_gen.targets.board import Timing

# `CostModel` simulates caches of up to this size line by line.
MAX_SMALL_CACHE_BYTES = 2048
PAGE_BYTES = 256


class LargeCacheModel:
    """Counts the cycles for which the kernel calls of `plan` stall on misses in large caches.

    A cache of `timing` is large if its size exceeds `MAX_SMALL_CACHE_BYTES`.
    """

    def __init__(self, plan: Plan, timing: Timing) -> None:
        self._plan, self._timing = plan, timing
        self._has_large_code_cache = (
            timing.effective_code_cache_bytes > MAX_SMALL_CACHE_BYTES and not timing.code_in_ram
        )
        self._has_large_data_cache = timing.data_cache_bytes > MAX_SMALL_CACHE_BYTES
        self._data_cache = LruCache(timing.data_cache_bytes // PAGE_BYTES)
        self._code_cache = self._data_cache if timing.shared_cache else LruCache(timing.code_cache_bytes // PAGE_BYTES)
        self._weight_bytes = {layer: count_array_bytes(layer.parameters) for layer in plan.layers}

    def get_residual_timing(self, layer: LoweredOp) -> Timing:
        """Return the timing that `CostModel` must use for `layer`, so that it omits the stalls counted here."""
        changes = {
            "code_in_ram": self._timing.code_in_ram or self._has_large_code_cache,
            "data_cache_bytes": min(self._timing.data_cache_bytes, MAX_SMALL_CACHE_BYTES),
        }
        if self._can_cache_weights(layer) and changes["code_in_ram"]:
            changes["flash_wait_states"] = 0
        return self._timing.model_copy(update=changes)

    def count_stall_cycles(self, call: KernelCall, code_pages: Sequence[int]) -> int:
        """Return the stall cycles of `call`, whose code is in `code_pages`. Calls must be passed in execution order."""
        timing, layer = self._timing, call.layer
        flash_miss_count = ram_miss_count = 0
        if self._has_large_code_cache:
            flash_miss_count += len(self._code_cache.access(("code", page) for page in code_pages))
        if timing.ram_wait_states:
            for region in call.input_regions:
                ram_miss_count += len(self._data_cache.access(self._get_arena_pages(region)))
            # A write miss goes to the write buffer, and does not stall.
            self._data_cache.access(self._get_arena_pages(call.output_region))
        if self._has_large_data_cache:
            weight_pages = range(math.ceil(self._weight_bytes[layer] / PAGE_BYTES))
            missed_pages = self._data_cache.access((layer, page) for page in weight_pages)
            flash_miss_count += len(missed_pages) if self._can_cache_weights(layer) else 0
        wait_states = flash_miss_count * timing.flash_wait_states + ram_miss_count * timing.ram_wait_states
        # Every line of a missed page stalls.
        return wait_states * PAGE_BYTES // timing.line_bytes

    def _can_cache_weights(self, layer: LoweredOp) -> bool:
        """Return whether the weights fit a large data cache. If they do not, `CostModel` counts their misses."""
        return self._has_large_data_cache and self._weight_bytes[layer] <= self._timing.data_cache_bytes

    def _get_arena_pages(self, region: Region) -> range:
        return get_line_indices(self._plan.memory.get_offset(region), region.size, PAGE_BYTES)


def list_code_pages(segments: Sequence[TraceSegment]) -> list[int]:
    """Return the indices of the pages that hold the code executed in `segments`, in ascending order."""
    blocks = {block for segment in segments for block in segment.measured.blocks}
    return sorted({page for block in blocks for page in get_line_indices(*block, PAGE_BYTES)})
