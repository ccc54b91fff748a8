"""Searches for the fastest tile size and kernel variants that fit the RAM and flash budgets.

A tile is the part of a tensor that one kernel call processes. A layer's fast variant is an alternative kernel that
takes fewer cycles, but can need more flash and more scratch RAM.
"""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple

from firmware_gen.compiler.ir.program import LoweredOp, count_array_bytes

# With a larger scratch buffer, a kernel applies each block of weights to more pixels per read from flash.
MIN_SCRATCH_BUDGET_BYTES, MAX_SCRATCH_BUDGET_BYTES = 1024, 8192


class PlanConfig(NamedTuple):
    tile_bytes: int
    # The indices of the layers that must not use their `fast_variant`.
    excluded_indices: frozenset[int] = frozenset()


class _VariantCandidate(NamedTuple):
    layer_index: int
    layer: LoweredOp
    extra_bytes: int
    saved_cycles: float

    @property
    def bytes_per_saved_cycle(self) -> float:
        return self.extra_bytes / self.saved_cycles


def compute_scratch_budget(tile_bytes: int) -> int:
    """Return the target size in bytes of each scratch buffer of a kernel, for tiles of `tile_bytes`."""
    return min(max(tile_bytes // 2, MIN_SCRATCH_BUDGET_BYTES), MAX_SCRATCH_BUDGET_BYTES)


def select_plan_config(
    tile_sizes: tuple[int, ...],
    lower_graph: Callable[[int], list[LoweredOp]],
    measure_arena_bytes: Callable[[PlanConfig], int],
    arena_budget_bytes: int | None,
) -> PlanConfig:
    """Return the fastest configuration that fits `arena_budget_bytes` or else the one with the smallest arena.

    `tile_sizes` are in descending order. `lower_graph` takes a scratch budget in bytes, and returns the layers.

    A fast kernel variant saves more time than a large tile, so the search reduces the tile size first. If the arena is
    too large even with the smallest tile, the search excludes variants in descending order of scratch size.
    """

    def find_first_fit(configs: Iterable[PlanConfig]) -> PlanConfig | None:
        for config in configs:
            if arena_budget_bytes is None or measure_arena_bytes(config) <= arena_budget_bytes:
                return config
        return None

    if fastest_config := find_first_fit([PlanConfig(tile_sizes[0])]):
        return fastest_config
    variant_scratch_bytes = {
        index: layer.fast_variant.layer.scratch_bytes
        for index, layer in enumerate(lower_graph(compute_scratch_budget(tile_sizes[-1])))
        if layer.fast_variant
    }
    baseline_configs = [PlanConfig(tile_bytes, frozenset(variant_scratch_bytes)) for tile_bytes in tile_sizes]
    baseline_config = find_first_fit(baseline_configs)
    if not baseline_config:
        return min(baseline_configs, key=measure_arena_bytes)
    # Planning is slow, and variants never shrink the arena. Skip the tile sizes that do not fit even without variants.
    tile_sizes = tile_sizes[tile_sizes.index(baseline_config.tile_bytes) :]
    for max_scratch_bytes in sorted(set(variant_scratch_bytes.values()), reverse=True):
        excluded_indices = frozenset(index for index, size in variant_scratch_bytes.items() if size > max_scratch_bytes)
        configs = [PlanConfig(tile_bytes, excluded_indices) for tile_bytes in tile_sizes]
        if smallest_config := find_first_fit(configs[-1:]):
            return find_first_fit(configs) or smallest_config
    return baseline_config


def select_kernel_variants(
    layers: list[LoweredOp], flash_budget_bytes: int, excluded_indices: frozenset[int]
) -> list[LoweredOp]:
    """Return `layers` with fast variants substituted while the total size of the weights fits `flash_budget_bytes`.

    The selection is greedy, in ascending order of extra bytes per saved cycle.
    """
    layer_bytes = [count_array_bytes(layer.parameters) for layer in layers]
    candidates = [
        _VariantCandidate(
            index, variant.layer, count_array_bytes(variant.layer.parameters) - layer_bytes[index], variant.saved_cycles
        )
        for index, layer in enumerate(layers)
        if (variant := layer.fast_variant) and index not in excluded_indices
    ]
    remaining_bytes, selected_layers = flash_budget_bytes - sum(layer_bytes), list(layers)
    for candidate in sorted(candidates, key=attrgetter("bytes_per_saved_cycle")):
        if candidate.extra_bytes <= remaining_bytes:
            remaining_bytes -= candidate.extra_bytes
            selected_layers[candidate.layer_index] = candidate.layer
    return selected_layers
