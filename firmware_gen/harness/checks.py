"""Evaluates the checks of the command `firmware_gen verify` against the user's limits.

The checks are "link" (no communication error), "bytes" (bit-exact outputs), "accuracy", "latency", "stack", "flash"
and "ram".
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from firmware_gen.estimation.latency import explain_missing_estimate, format_milliseconds
from firmware_gen.harness.accuracy import Top1Predictions, check_accuracy
from firmware_gen.harness.device import Device
from firmware_gen.harness.dispatch import SampleResult
from firmware_gen.harness.limits import Check, Limits, UpperLimit, check_memory, find_latency_limit
from firmware_gen.harness.metrics import LatencyMetrics, LinkMetrics, Measurements, VerificationMetrics
from firmware_gen.project.firmware import BuildReport, Firmware
from firmware_gen.utils.errors import InputError

# The linker script reserves these bytes at the bottom of the stack region.
UNUSABLE_STACK_BYTES = 8
# Keyed by `Check.passed`, which is None for a check that neither passes nor fails.
STATUS_LABELS = {True: "ok", False: "FAIL", None: ""}
STATUS_NAMES = {True: "passed", False: "failed", None: "skipped"}


class CheckList(list[Check]):
    """The checks of a `Verdict`, in the order in which they were evaluated."""

    def __repr__(self) -> str:
        """If a check failed, describe only the failed checks, because pytest truncates a long assertion message."""
        if not (failures := [check for check in self if check.passed is False]):
            return super().__repr__()
        if len(failures) == 1:
            return f"FAILED {failures[0].name}: {failures[0].detail}"
        details = " | ".join(f"{check.name}: {check.detail}" for check in failures)
        return f"FAILED {', '.join(check.name for check in failures)} | {details}"

    def format_lines(self) -> str:
        """Return one line per check, with its status, name and detail."""
        return "\n".join(f"  {STATUS_LABELS[check.passed]:<5}{check.name:<10}{check.detail}" for check in self)


@dataclass(frozen=True)
class Verdict:
    """The result of `verify`."""

    # The metrics, with the keys of `verify --json`.
    figures: dict[str, Any]
    checks: CheckList
    # One result for each sample that ran on a device.
    outcomes: list[SampleResult] = field(repr=False)
    # The predictions from which accuracy is computed. Those for `outcomes` come first. With --limit, they are followed
    # by those for the remaining images, which ran on the host.
    predictions: list[Top1Predictions] = field(default_factory=list, repr=False)

    @property
    def passed(self) -> bool:
        """Whether no check failed. A skipped or inconclusive check is not a failure."""
        return all(check.passed is not False for check in self.checks)

    def as_json(self) -> dict[str, Any]:
        return {"passed": self.passed, **self.figures, "checks": [asdict(check) for check in self.checks]}

    def list_properties(self) -> list[tuple[str, str]]:
        """Return each check's status and each scalar metric as JUnit properties, such as ("link.retries", "0")."""
        statuses = {check.name: STATUS_NAMES[check.passed] for check in self.checks}
        return list(_flatten_metrics({"passed": self.passed, "checks": statuses, **self.figures}))


def _flatten_metrics(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in metrics.items():
        # Per-class metrics are omitted, because a model can have thousands of classes.
        if isinstance(value, Mapping) and key != "classes":
            yield from _flatten_metrics(value, f"{prefix}{key}.")
        elif isinstance(value, str | int | float):
            yield prefix + key, str(value).lower() if isinstance(value, bool) else str(value)


def validate_limits(firmware: Firmware, devices: Sequence[Device], limits: Limits) -> None:
    """Raise an `InputError` if `limits` has a limit that cannot be checked on `devices`."""
    counts_instructions = devices[0].counts_instructions
    if len({device.time_unit for device in devices}) > 1:
        raise InputError("Some of these ports count instructions and some measure time. Verify them separately.")
    if limits.max_latency_ms is not None and counts_instructions and firmware.report.estimated_ms is None:
        reason = explain_missing_estimate(firmware.board, firmware.backend) or "none was made when it was generated"
        if "timing" not in firmware.report.board_description:
            reason = "an earlier release generated it, so generate it again"
        raise InputError(
            f"An emulator counts instructions, not time, and this firmware has no estimate: {reason}. "
            "Use --max-instructions, or --port for hardware."
        )
    if limits.min_accuracy_percent is not None:
        firmware.model.postprocessor.require_classifier("--min-accuracy")
    if limits.max_instructions is not None and not counts_instructions:
        raise InputError("This device measures time, not instructions. Use --max-latency-ms, not --max-instructions.")


def evaluate_checks(
    firmware: Firmware, devices: Sequence[Device], measurements: Measurements, limits: Limits
) -> Verdict:
    metrics = VerificationMetrics.from_measurements(firmware, devices, measurements)
    checks = [_check_link(metrics.link, measurements), _check_bit_exactness(measurements)]
    if measurements.results:
        checks.append(_check_accuracy(metrics, limits))
        if metrics.latency:
            checks.append(_check_latency(metrics.latency, firmware, measurements, limits))
        else:
            checks.append(_check_unmeasured_latency(devices[0], limits))
        checks.append(_check_stack(metrics.stack_used_bytes, firmware.report.stack_bytes))
    checks += check_memory(firmware, limits)
    return Verdict(metrics.to_json(), CheckList(checks), measurements.results, measurements.predictions)


def _check_link(link: LinkMetrics, measurements: Measurements) -> Check:
    detail = f"{len(measurements.results):,} of {measurements.sample_count:,} inputs completed"
    if link.retry_count or link.restart_count:
        detail += f", with {link.retry_count:,} frames and {link.restart_count:,} inputs retransmitted"
    hints = [] if measurements.is_complete else ["Run again with --resume to keep these results and continue."]
    if messages := measurements.link_errors + hints:
        detail += f". {' '.join(messages)}"
    return Check("link", not measurements.link_errors, detail)


def _check_bit_exactness(measurements: Measurements) -> Check:
    results, mismatches = measurements.results, measurements.mismatches
    detail = f"{len(mismatches)} of {len(results):,} outputs differ from the reference interpreter's"
    if mismatches:
        detail += f", first for {mismatches[0].name} on {mismatches[0].device}. {measurements.diagnosis}".rstrip(". ")
    return Check("bytes", not mismatches if results else None, detail)


def _check_accuracy(metrics: VerificationMetrics, limits: Limits) -> Check:
    if not metrics.firmware.model.postprocessor.is_classifier:
        return Check("accuracy", None, "not checked: the model is not a classifier")
    if not metrics.accuracy:
        return Check("accuracy", None, "not checked: it needs labeled images (--data) and class names (--labels)")
    check = check_accuracy(metrics.accuracy, limits)
    if metrics.thresholds:
        counts = metrics.thresholds.overall
        note = f"The model's thresholds accept {counts.coverage:.2%} of the images"
        note += "" if counts.precision is None else f", with a precision of {counts.precision:.2%}"
        check = replace(check, detail=f"{check.detail}. {note}")
    if host_count := len(metrics.measurements.host_predictions):
        note = f"The device is bit-exact, so the host's integer engine scored {host_count:,} of the images"
        return replace(check, detail=f"{check.detail}. {note}")
    return check


def _check_latency(latency: LatencyMetrics, firmware: Firmware, measurements: Measurements, limits: Limits) -> Check:
    if zero_time_count := sum(result.time == 0 for result in measurements.results):
        detail = f"the device's clock did not advance for {zero_time_count:,} inputs. Check its port_clock()"
        return Check("latency", False, detail)
    estimated_ms = firmware.report.estimated_ms
    comparisons = []
    if limits.max_instructions is not None:
        instruction_limit = UpperLimit(limits.max_instructions, "instructions", "--max-instructions")
        comparisons.append(instruction_limit.check_value(latency.worst, "The worst case"))
    if time_limit := find_latency_limit(firmware, limits.max_latency_ms):
        if latency.unit == "instructions":
            subject = "An emulator measures no time, so the estimate is checked, and it"
            comparisons.append(time_limit.check_value(estimated_ms, subject))
        elif front_end := firmware.report.front_end:
            # The host sends resized images, so the device's clock does not measure the front end.
            total_ms = front_end["estimated_ms"] and front_end["estimated_ms"] + latency.worst / 1000
            # Without an estimate, the measured part alone can still exceed the limit.
            subject = (
                "The worst case plus the camera front end's estimate"
                if total_ms
                else "The worst case, without the camera front end,"
            )
            comparisons.append(time_limit.check_value(total_ms or latency.worst / 1000, subject))
        else:
            comparisons.append(time_limit.check_value(latency.worst / 1000, "The worst case"))
    checked_results = [passed for passed, _ in comparisons if passed is not None]
    sentences = [sentence for _, sentence in comparisons] or ["No limit was given, so none was checked"]
    detail = ". ".join([_format_latency(latency, firmware.report, measurements), *sentences])
    return Check("latency", all(checked_results) if checked_results else None, detail)


def _format_latency(latency: LatencyMetrics, report: BuildReport, measurements: Measurements) -> str:
    is_emulated = latency.unit == "instructions"
    median, p95, worst = (
        f"{value:,.0f}" if is_emulated else f"{value / 1000:.3f}"
        for value in (latency.median, latency.p95, latency.worst)
    )
    unit = "instructions (emulated)" if is_emulated else "ms"
    text = f"median {median}, 95th percentile {p95}, worst {worst} {unit} on {len(measurements.results):,} inputs"
    if report.estimated_ms is not None:
        text += f"; an estimated {format_milliseconds(report.estimated_ms)} ms on the board"
        text += ", including the camera front end" if report.front_end else ""
    if measurements.float_latency_ms is not None:
        text += f"; the float model takes {measurements.float_latency_ms:.2f} ms on the host"
    return text


def _check_unmeasured_latency(device: Device, limits: Limits) -> Check:
    """Return the latency check for an emulator without a usable clock.

    The check fails if a limit was given, and is skipped otherwise.
    """
    detail = f"not measured: {device.untimed_reason}"
    if limits.max_instructions is None and limits.max_latency_ms is None:
        return Check("latency", None, detail)
    return Check("latency", False, f"{detail}. The given limit cannot be checked, so the check fails")


def _check_stack(used_bytes: int | None, reserved_bytes: int) -> Check:
    if used_bytes is None:
        return Check("stack", None, "not measured on this board")
    passed = used_bytes < reserved_bytes - UNUSABLE_STACK_BYTES
    warning = "" if passed else ", which reaches the end of the reserved region, so the stack may have overflowed"
    return Check("stack", passed, f"{used_bytes:,} of {reserved_bytes:,} bytes used at peak{warning}")
