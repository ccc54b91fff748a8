"""Searches for the input size, pruning ratio and weight bit width that meet a latency, flash and RAM budget.

The search runs before training. Each candidate is a `Recipe` (the training settings), and is measured by building an
untrained model. `keep_channels` is the fraction of the hidden channels that pruning keeps. Hidden channels are the
classifier's input features, and the channels inside bottleneck, feed-forward and attention blocks.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from firmware_gen.deployment import (
    ESTIMATE_ERRORS,
    Board,
    FrontEndEstimate,
    describe_front_end,
    dry_run_build_allowing_flash_overflow,
    explain_missing_estimate,
    format_milliseconds,
)
from firmware_gen.model.model import Model
from firmware_gen.utils.errors import DoesNotFitError, InputError
from firmware_gen.utils.terminal import print_status
from qat.layers import InputSizeError
from qat.models import find_architecture
from qat.preflight.board_fit import FLASH_MARGIN_BYTES, export_dummy_model, list_smaller_inputs
from qat.quantization.quantized_convolution import PACKED_WEIGHT_BITS
from qat.runs.recipe import Recipe

# Pairs of (keep_channels, bits), in order of increasing accuracy loss.
SEARCH_SPACE = ((1.0, 8), (0.75, 8), (1.0, 4), (0.75, 4), (0.5, 4), (0.375, 4), (0.25, 4))
# The trained model can be slower than the untrained candidate by up to this factor.
LATENCY_MARGIN = 1.03
# The trained model's kernels can need slightly more scratch memory than the untrained candidate's.
RAM_MARGIN_BYTES = 512
# If the next smaller input size is below this fraction of the current size, moderate pruning is tried first.
LARGE_SIZE_REDUCTION = 0.8
# The lowest `keep_channels` that counts as moderate pruning, and the largest speedup that such pruning gives.
MODERATE_KEEP_FRACTION, MODERATE_PRUNING_SPEEDUP = 0.5, 1.3
MIN_INPUT_SIZE, INPUT_SIZE_MULTIPLE = 32, 8


@dataclass(frozen=True)
class ResourceUsage:
    # None if the board has no latency estimate.
    latency_ms: float | None
    flash_bytes: int
    ram_bytes: int
    # The camera front end's part of the other fields, or None if they do not include it.
    front_end: FrontEndEstimate | None = None

    def __str__(self) -> str:
        latency = f"an estimated {format_milliseconds(self.latency_ms)} ms, " if self.latency_ms else ""
        flash_kib, ram_kib = math.ceil(self.flash_bytes / 1024), math.ceil(self.ram_bytes / 1024)
        return f"{latency}{flash_kib} KiB of flash and {ram_kib} KiB of RAM"


def has_budget(recipe: Recipe) -> bool:
    return bool(recipe.max_latency_ms or recipe.max_flash or recipe.max_ram)


def warn_about_unpacked_bits(weight_bits: int) -> None:
    """Print a note if weights of `weight_bits` are stored in a wider type, and so save no flash."""
    if weight_bits < (storage_bits := _get_storage_bits(weight_bits)):
        print_status(
            f"Note: --bits {weight_bits} saves no flash over --bits {storage_bits}, because each weight is stored in "
            f"{storage_bits} bits. --bits {storage_bits} is at least as fast, and usually more accurate."
        )


def search_within_budget(recipe: Recipe, labels: list[str], board: Board, fixed_settings: Collection[str]) -> Recipe:
    """Return `recipe` with `size`, `keep_channels` and `bits` reduced just enough to meet its budget on `board`.

    The settings named in `fixed_settings` are not changed. Raise DoesNotFitError if no candidate meets the budget.
    """
    if recipe.max_latency_ms and (reason := explain_missing_estimate(board)):
        raise InputError(f"--max-latency-ms requires a latency estimate for {board.name}, but {reason}.")
    search = _BudgetSearch(recipe, labels, board, set(fixed_settings))
    while True:
        usage = search.measure_current_candidate()
        if search.is_within_budget(usage):
            search.maximize_input_size()
            selected = search.measure_current_candidate()
            assert selected
            print_status(f"Selected {_describe_candidate(search.recipe)} for {board.name}.")
            print_status(describe_front_end(selected.front_end))
            return search.recipe
        if not search.shrink_candidate(usage):
            raise DoesNotFitError(search.describe_failure(usage))


def check_budget(model: Model, recipe: Recipe, board: Board) -> tuple[dict[str, Any], list[str]]:
    """Build the trained `model` for `board`, and compare the build with the budget in `recipe`.

    Return the `budget` record for metrics.json, and one message for each limit that is exceeded or was not checked.
    """
    limits = {
        "board": board.name,
        "max_latency_ms": recipe.max_latency_ms,
        "max_flash_bytes": recipe.max_flash,
        "max_ram_bytes": recipe.max_ram,
    }
    try:
        report = dry_run_build_allowing_flash_overflow(model, board, recipe.frame_spec, recipe.max_ram)
    except (DoesNotFitError, *ESTIMATE_ERRORS) as error:
        return limits, [f"The budget was not checked, because the build for {board.name} failed: {error!r}"]
    usage = ResourceUsage(report.estimated_ms, report.flash_bytes, report.ram_bytes)
    print_status(f"On {board.name}, the trained model takes {usage}. {describe_front_end(report.front_end)}")
    exceeded_options = []
    if usage.latency_ms and usage.latency_ms > (recipe.max_latency_ms or math.inf):
        exceeded_options.append("--max-latency-ms")
    if usage.flash_bytes > _get_flash_limit(recipe, board):
        exceeded_options.append("--max-flash")
    if usage.ram_bytes > (recipe.max_ram or math.inf):
        exceeded_options.append("--max-ram")
    problems = [
        f"The trained model takes {usage}, which exceeds {option}. Train again with a lower {option}."
        for option in exceeded_options
    ]
    if recipe.max_latency_ms and usage.latency_ms is None:
        problems.append("--max-latency-ms was not checked, because the latency estimate failed.")
    measurements = {
        "estimated_ms": report.estimated_ms,
        "flash_bytes": report.flash_bytes,
        "ram_bytes": report.ram_bytes,
        "arena_bytes": report.arena_bytes,
        "front_end": report.front_end,
    }
    return limits | measurements, problems


class _BudgetSearch:
    """A greedy search, in which `recipe` is the current candidate.

    A size is the input's longer side. A `usage` of None means that the candidate exceeds the board's RAM.
    """

    def __init__(self, recipe: Recipe, labels: list[str], board: Board, fixed_settings: set[str]) -> None:
        self.recipe, self.labels, self.board, self.fixed_settings = recipe, labels, board, fixed_settings
        self.flash_limit_bytes = _get_flash_limit(recipe, board)
        self.ram_limit_bytes = recipe.max_ram or math.inf
        supported_sizes = [size for size in find_architecture(recipe.model).sizes if size % INPUT_SIZE_MULTIPLE == 0]
        smaller_inputs = [] if "size" in fixed_settings else list_smaller_inputs(recipe, supported_sizes)
        # The setting `size` for each longer side, in ascending order. All are scaled from the initial input, so that
        # rounding errors in the aspect ratio do not accumulate.
        self.sizes = {
            candidate.input_spec.longer_side: candidate.size
            for candidate in (*smaller_inputs, recipe)
            if candidate is recipe or candidate.input_spec.longer_side >= MIN_INPUT_SIZE
        }
        self.previous_size = self.size
        self.ram_error_message = ""
        # Measuring a candidate requires a build, so the results are cached.
        self.measurements: dict[Recipe, ResourceUsage | None] = {}

    @property
    def size(self) -> int:
        return self.recipe.input_spec.longer_side

    def measure_current_candidate(self) -> ResourceUsage | None:
        """Return the usage, including safety margins. If the network rejects the input size, use `previous_size`."""
        try:
            return self._measure_candidate(self.recipe)
        except InputSizeError:
            if self.size == self.previous_size:
                raise
            del self.sizes[self.size]
            self._update_recipe(size=self.sizes[self.previous_size])
            return self.measure_current_candidate()

    def is_within_budget(self, usage: ResourceUsage | None) -> bool:
        if usage is None or usage.ram_bytes > self.ram_limit_bytes:
            return False
        return self._compute_latency_ratio(usage) <= 1 and usage.flash_bytes <= self.flash_limit_bytes

    def maximize_input_size(self) -> None:
        """Select the largest input size that fits with the current `keep_channels` and `bits`.

        `shrink_candidate` may have reduced the size more than necessary.
        """
        candidates = [
            self.recipe.model_copy(update={"size": setting}) for size, setting in self.sizes.items() if size > self.size
        ]
        # Every larger size that was already measured exceeded the budget.
        candidates = list(takewhile(lambda candidate: candidate not in self.measurements, candidates))
        # The next size usually does not fit, so test it first and bisect only if it does.
        index = 0
        while candidates:
            try:
                fits = self.is_within_budget(self._measure_candidate(candidates[index]))
            except InputSizeError:
                del candidates[index]
            else:
                if fits:
                    self.recipe = candidates[index]
                candidates = candidates[index + 1 :] if fits else candidates[:index]
            index = len(candidates) // 2

    def shrink_candidate(self, usage: ResourceUsage | None) -> bool:
        """Move to a smaller candidate, and return False if there is none.

        Latency and RAM are roughly proportional to the input's area, and flash to the size of the weights.
        """
        size = self.size
        if usage is None or usage.ram_bytes > self.ram_limit_bytes:
            return self._reduce_input_size(LARGE_SIZE_REDUCTION * size) or self._prune_channels()
        latency_ratio = self._compute_latency_ratio(usage)
        if latency_ratio > MODERATE_PRUNING_SPEEDUP and self._reduce_input_size(
            size * math.sqrt(MODERATE_PRUNING_SPEEDUP / latency_ratio)
        ):
            return True
        if usage.flash_bytes > self.flash_limit_bytes:
            return self._reduce_weight_bytes() or self._reduce_input_size(target_size=0)
        is_large_reduction = max(self._list_smaller_sizes(), default=0) < LARGE_SIZE_REDUCTION * size
        if is_large_reduction and self._prune_channels(MODERATE_KEEP_FRACTION):
            return True
        return self._reduce_input_size(size / math.sqrt(latency_ratio)) or self._prune_channels()

    def describe_failure(self, usage: ResourceUsage | None) -> str:
        """Return the error message for a failed search, given the `usage` of the smallest candidate."""
        summary = f"No candidate fits {self.board.name}. The smallest has {_describe_candidate(self.recipe)}"
        options = {"size": "--size", "bits": "--bits", "keep_channels": "keep_channels"}
        hints = [f"omit {option}" for setting, option in options.items() if setting in self.fixed_settings]
        if usage is None:
            hints.append("use another network or board")
            return f"{summary}. {self.ram_error_message} {', or '.join(hints).capitalize()}."
        required_limits = []
        if usage.latency_ms and self._compute_latency_ratio(usage) > 1:
            required_limits.append(f"--max-latency-ms {math.ceil(usage.latency_ms)}")
        if self.board.flash and usage.flash_bytes > self.board.flash.size:
            required_limits.append("a board with more flash")
        elif usage.flash_bytes > self.flash_limit_bytes:
            required_limits.append(f"--max-flash {math.ceil(usage.flash_bytes / 1024)}K")
        if usage.ram_bytes > self.ram_limit_bytes:
            required_limits.append(f"--max-ram {math.ceil(usage.ram_bytes / 1024)}K")
        summary += f", and takes {usage}."
        if usage.front_end:
            summary += f" {describe_front_end(usage.front_end)}"
            hints.append("use a smaller --frame-size")
        return f"{summary} {', or '.join(['Use ' + ' and '.join(required_limits), *hints])}."

    def _measure_candidate(self, recipe: Recipe) -> ResourceUsage | None:
        if recipe not in self.measurements:
            self.measurements[recipe] = self._build_candidate(recipe)
        return self.measurements[recipe]

    def _build_candidate(self, recipe: Recipe) -> ResourceUsage | None:
        model = export_dummy_model(recipe, self.labels)
        ram_budget = recipe.max_ram and recipe.max_ram - RAM_MARGIN_BYTES
        try:
            report = dry_run_build_allowing_flash_overflow(model, self.board, recipe.frame_spec, ram_budget)
        except DoesNotFitError as error:
            print_status(f"Candidate with {_describe_candidate(recipe)}: exceeds the RAM.")
            self.ram_error_message = str(error)
            return None
        if recipe.max_latency_ms and report.estimated_ms is None:
            raise InputError(f"--max-latency-ms cannot be checked: the latency estimate for {self.board.name} failed.")
        latency_ms = report.estimated_ms and report.estimated_ms * LATENCY_MARGIN
        ram_bytes = report.ram_bytes + RAM_MARGIN_BYTES
        usage = ResourceUsage(latency_ms, report.flash_bytes + FLASH_MARGIN_BYTES, ram_bytes, report.front_end)
        print_status(f"Candidate with {_describe_candidate(recipe)}: {usage}.")
        return usage

    def _compute_latency_ratio(self, usage: ResourceUsage) -> float:
        """Return the network's latency divided by the time that the limit leaves for it, or 0 if there is no limit.

        The camera front end is subtracted from both, because its latency depends mainly on the frame size.
        """
        front_end_ms = (usage.front_end and usage.front_end["estimated_ms"]) or 0
        available_ms = (self.recipe.max_latency_ms or math.inf) - front_end_ms
        return ((usage.latency_ms or 0) - front_end_ms) / available_ms if available_ms > 0 else math.inf

    def _list_smaller_sizes(self) -> list[int]:
        return [size for size in self.sizes if size < self.size]

    def _reduce_input_size(self, target_size: float) -> bool:
        """Select a smaller input size, and return False if there is none.

        The new size is the largest that is at most `target_size`. If every size is larger, the smallest is selected.
        """
        if not (smaller_sizes := self._list_smaller_sizes()):
            return False
        self.previous_size = self.size
        new_size = max((size for size in smaller_sizes if size <= target_size), default=smaller_sizes[0])
        self._update_recipe(size=self.sizes[new_size])
        return True

    def _prune_channels(self, min_keep_fraction: float = 0) -> bool:
        """Lower `keep_channels` to its next value, but not below `min_keep_fraction`. Return whether it changed."""
        fractions = [
            fraction for fraction, _ in SEARCH_SPACE if min_keep_fraction <= fraction < self.recipe.keep_channels
        ]
        if not fractions or "keep_channels" in self.fixed_settings:
            return False
        self._update_recipe(keep_channels=max(fractions))
        return True

    def _reduce_weight_bytes(self) -> bool:
        """Select the first entry of SEARCH_SPACE whose weights take fewer bytes. Return whether one exists."""
        current = self.recipe
        for keep_fraction, bits in SEARCH_SPACE:
            keep_fraction = current.keep_channels if "keep_channels" in self.fixed_settings else keep_fraction
            bits = current.bits if "bits" in self.fixed_settings else min(bits, current.bits)
            if keep_fraction * _get_storage_bits(bits) < current.keep_channels * _get_storage_bits(current.bits):
                self._update_recipe(keep_channels=keep_fraction, bits=bits)
                return True
        return False

    def _update_recipe(self, **settings: Any) -> None:
        self.recipe = self.recipe.model_copy(update=settings)


def _describe_candidate(recipe: Recipe) -> str:
    percentage = 100 * recipe.keep_channels
    channels = "all channels" if recipe.keep_channels == 1 else f"{percentage:g}% of the hidden channels"
    return f"{recipe.input_spec} input, {channels} and {recipe.bits}-bit weights"


def _get_flash_limit(recipe: Recipe, board: Board) -> float:
    """Return the lower of the budget and the board's flash size in bytes, or infinity if neither is set."""
    return min(recipe.max_flash or math.inf, board.flash.size if board.flash else math.inf)


def _get_storage_bits(weight_bits: int) -> int:
    """Return the bits that one weight occupies in flash."""
    return PACKED_WEIGHT_BITS if weight_bits <= PACKED_WEIGHT_BITS else 8
