"""The limits that `firmware_gen verify` enforces.

The flash, RAM and latency limits default to the budget of the model's training run. That budget consists of the
--board, --max-flash, --max-ram and --max-latency-ms options that were passed to `qat train`.
"""

from dataclasses import dataclass

from firmware_gen.project.firmware import Firmware
from firmware_gen.utils.errors import InputError


@dataclass(frozen=True)
class Limits:
    # The largest allowed loss of top-1 accuracy against the float model, in percentage points.
    max_drop_points: float = 1.0
    # If `max_latency_ms`, `max_flash_bytes` or `max_ram_bytes` is None, the budget of the model's training run applies.
    max_latency_ms: float | None = None
    max_instructions: int | None = None
    min_accuracy_percent: float | None = None
    max_flash_bytes: int | None = None
    max_ram_bytes: int | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            # The negated comparison also rejects NaN, which is not a usable limit.
            if limit is not None and not limit >= 0:
                raise InputError(f"The limit {name} must be a number, 0 or more, not {limit}.")
        if (min_percent := self.min_accuracy_percent) and not 1 < min_percent <= 100:
            raise InputError(f"--min-accuracy is a percentage: pass 90 for 90%, not {min_percent:g}.")


@dataclass(frozen=True)
class Check:
    """The result of one check of `verify`."""

    name: str
    # None if the check was skipped or inconclusive.
    passed: bool | None
    detail: str


@dataclass(frozen=True)
class UpperLimit:
    max_value: float
    unit: str
    # The name of the option or the budget that set this limit.
    origin: str
    # Why the limit does not apply to this firmware, or None if it applies.
    skip_reason: str | None = None

    def check_value(self, value: float | None, subject: str) -> tuple[bool | None, str]:
        """Return whether `value` is within the limit (None if not checked), and a sentence about `subject`."""
        description = f"{self.max_value:,.10g} {self.unit} ({self.origin})"
        if self.skip_reason or value is None:
            return None, f"The limit of {description} was not checked: {self.skip_reason or 'there is no estimate'}"
        passed = value <= self.max_value
        return passed, f"{subject} is {'within' if passed else 'over'} the limit of {description}"


def find_latency_limit(firmware: Firmware, max_latency_ms: float | None) -> UpperLimit | None:
    """Return the limit `max_latency_ms` if it is given, and otherwise that of the run's budget, if any."""
    if max_latency_ms is not None:
        return UpperLimit(max_latency_ms, "ms", "--max-latency-ms")
    budget = firmware.source_run.budget
    return _build_budget_limit(firmware, budget.max_latency_ms if budget else None, "ms")


def check_memory(firmware: Firmware, limits: Limits) -> list[Check]:
    """Return the flash check and the RAM check. Each is omitted if neither `limits` nor the run's budget limits it."""
    budget, report, checks = firmware.source_run.budget, firmware.report, []
    flash_budget, ram_budget = (budget.max_flash_bytes, budget.max_ram_bytes) if budget else (None, None)
    for name, subject, used_bytes, max_bytes, budget_bytes in (
        ("flash", "The firmware", report.flash_bytes, limits.max_flash_bytes, flash_budget),
        ("ram", "The RAM usage", report.ram_bytes, limits.max_ram_bytes, ram_budget),
    ):
        limit = _build_budget_limit(firmware, budget_bytes, "bytes")
        if max_bytes is not None:
            limit = UpperLimit(max_bytes, "bytes", f"--max-{name}")
        if limit:
            checks.append(Check(name, *limit.check_value(used_bytes, f"{subject}, {used_bytes:,} bytes,")))
    return checks


def check_build_against_budget(firmware: Firmware) -> list[Check]:
    """Return the checks of the run's budget that need no device: flash, RAM and the estimated latency."""
    checks = check_memory(firmware, Limits())
    if limit := find_latency_limit(firmware, None):
        checks.append(Check("latency", *limit.check_value(firmware.report.estimated_ms, "The estimate")))
    return checks


def _build_budget_limit(firmware: Firmware, max_value: float | None, unit: str) -> UpperLimit | None:
    if not (budget := firmware.source_run.budget) or max_value is None:
        return None
    board_name = firmware.board.name
    skip_reason = None if budget.board == board_name else f"it is for {budget.board}, not {board_name}"
    return UpperLimit(max_value, unit, "the run's budget", skip_reason)
