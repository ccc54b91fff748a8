"""The raw measurements of one `verify` run, and the metrics that are computed from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from firmware_gen.harness.accuracy import (
    AccuracyMetrics,
    Top1Predictions,
    compute_accuracy_metrics,
    compute_threshold_metrics,
)
from firmware_gen.harness.device import Device
from firmware_gen.harness.dispatch import SampleResult
from firmware_gen.project.firmware import Firmware
from firmware_gen.tasks.classification.threshold_metrics import ThresholdMetrics


@dataclass
class Measurements:
    # The number of samples that were selected for the devices.
    sample_count: int
    results: list[SampleResult]
    # The number of images that were excluded because the model was trained on them.
    leaked_image_count: int = 0
    # The predictions for the images beyond --limit, which are run on the host and not on a device.
    host_predictions: list[Top1Predictions] = field(default_factory=list)
    link_errors: list[str] = field(default_factory=list)
    float_latency_ms: float | None = None
    # The diagnosis of the first sample on which a device's output differs from the reference output.
    first_differing_layer: str | None = None
    diagnosis: str = ""

    @property
    def is_complete(self) -> bool:
        return len(self.results) == self.sample_count

    @property
    def mismatches(self) -> list[SampleResult]:
        return [result for result in self.results if not result.matches]

    @property
    def predictions(self) -> list[Top1Predictions]:
        """The predictions of the devices, followed by those of the host."""
        device_predictions = [
            Top1Predictions(result.true_class, result.float_class, result.device_class, result.name, result.is_accepted)
            for result in self.results
        ]
        return device_predictions + self.host_predictions


@dataclass(frozen=True)
class LinkMetrics:
    """The serial link's counters, summed over all devices."""

    transferred_bytes: int
    # The number of retransmitted frames.
    retry_count: int
    # The number of inferences that were repeated because a device lost its protocol state.
    restart_count: int

    @classmethod
    def from_devices(cls, devices: Sequence[Device]) -> Self:
        return cls(
            sum(device.link.transferred_bytes for device in devices),
            sum(device.link.retry_count for device in devices),
            sum(device.restart_count for device in devices),
        )

    def to_json(self) -> dict[str, int]:
        return {"bytes": self.transferred_bytes, "retries": self.retry_count, "restarts": self.restart_count}


@dataclass(frozen=True)
class LatencyMetrics:
    # "instructions" or "microseconds".
    unit: str
    median: float
    p95: float
    worst: float

    @classmethod
    def from_results(cls, results: Sequence[SampleResult], unit: str) -> Self:
        times = [result.time for result in results]
        return cls(unit, *np.percentile(times, [50, 95, 100], method="inverted_cdf").tolist())

    def to_json(self) -> dict[str, dict[str, float]]:
        return {self.unit: {"median": self.median, "p95": self.p95, "worst": self.worst}}


@dataclass(frozen=True)
class VerificationMetrics:
    firmware: Firmware
    measurements: Measurements
    device_description: str
    is_emulated: bool
    link: LinkMetrics
    # None if no labeled sample was run.
    accuracy: AccuracyMetrics | None
    # None if `accuracy` is None, or the model has no per-class thresholds.
    thresholds: ThresholdMetrics | None
    # None if no sample was run, or the emulator has no usable clock.
    latency: LatencyMetrics | None
    # None if no sample was run, or the board does not measure its stack.
    stack_used_bytes: int | None

    @classmethod
    def from_measurements(cls, firmware: Firmware, devices: Sequence[Device], measurements: Measurements) -> Self:
        first_device, results = devices[0], measurements.results
        is_timed = results and not first_device.untimed_reason
        return cls(
            firmware,
            measurements,
            device_description=" and ".join(device.description for device in devices),
            is_emulated=first_device.emulated,
            link=LinkMetrics.from_devices(devices),
            accuracy=compute_accuracy_metrics(firmware.model.task, measurements.predictions),
            thresholds=compute_threshold_metrics(firmware.model, measurements.predictions),
            latency=LatencyMetrics.from_results(results, first_device.time_unit) if is_timed else None,
            stack_used_bytes=max((result.stack_bytes for result in results), default=0) or None,
        )

    def to_json(self) -> dict[str, Any]:
        """Return the mapping that is public as `Verdict.figures` and in the output of `verify --json`."""
        report, source_run, measurements = self.firmware.report, self.firmware.source_run, self.measurements
        accuracy, mismatches = self.accuracy, measurements.mismatches
        drop = accuracy and accuracy.drop
        return {
            "board": self.firmware.board.name,
            "engine": report.engine,
            "device": self.device_description,
            "emulated": self.is_emulated,
            "estimated_cycles": report.estimated_cycles,
            "estimated_ms": report.estimated_ms,
            "images": len(measurements.results),
            "float_host_milliseconds": measurements.float_latency_ms,
            # The images that were excluded because the model was trained on them.
            "seen_images": measurements.leaked_image_count,
            "accuracy_images": accuracy.device.image_count if accuracy else 0,
            "float_top1": accuracy and accuracy.float_top1,
            "device_top1": accuracy and accuracy.device.top1,
            "accuracy_drop": drop and drop.value,
            "accuracy_drop_interval": drop and (drop.lower_bound, drop.upper_bound),
            # The top-1 accuracy of a baseline that always predicts the most frequent class.
            "constant_top1": accuracy and accuracy.device.baseline.constant_top1,
            "beats_constant": accuracy and accuracy.device.baseline.beats_baseline,
            **({"thresholds": self.thresholds.to_json()} if self.thresholds else {}),
            "flash_bytes": report.flash_bytes,
            "ram_bytes": report.ram_bytes,
            # The camera front end's part of the memory sizes and the estimates, or None if they exclude it.
            "front_end": report.front_end,
            # The latency, flash and RAM limits of the training run, if it had any.
            "budget": source_run.budget and source_run.budget.model_dump(),
            # The warnings from the training run that produced the model.
            "run_problems": source_run.problems,
            "link": self.link.to_json(),
            "mismatches": len(mismatches),
            "mismatched_inputs": [result.name for result in mismatches],
            "first_differing_layer": measurements.first_differing_layer,
            **(self.latency.to_json() if self.latency else {}),
            **({"stack_used_bytes": self.stack_used_bytes} if measurements.results else {}),
        }
