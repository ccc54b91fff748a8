"""Runs `verify`: sends samples to devices, and checks a firmware's bit-exactness, accuracy and latency."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from copy import copy
from pathlib import Path

from firmware_gen.harness.accuracy import predict_on_host
from firmware_gen.harness.checks import Verdict, evaluate_checks, validate_limits
from firmware_gen.harness.connect import LinkOptions, connect_device
from firmware_gen.harness.device import Device
from firmware_gen.harness.diagnosis import find_first_differing_layer
from firmware_gen.harness.dispatch import SampleResult, dispatch_samples
from firmware_gen.harness.journal import Journal
from firmware_gen.harness.limits import Limits
from firmware_gen.harness.metrics import Measurements
from firmware_gen.harness.observers import publish_verdict
from firmware_gen.harness.samples import Sample, SampleSelection, SampleSet, select_samples
from firmware_gen.model.float_model import FloatModel
from firmware_gen.model.labels import read_labels
from firmware_gen.model.model import Model
from firmware_gen.project.firmware import Firmware
from firmware_gen.targets.architectures import get_architecture
from firmware_gen.targets.usb import AUTO_PORT, find_board_ports
from firmware_gen.utils.errors import DeviceError, InputError
from firmware_gen.utils.terminal import create_progress_bar, print_status


def override_references(firmware: Firmware, labels: str | Path | None, float_model: str | Path | None) -> Firmware:
    """Return a copy of `firmware` that uses the given label file and float ONNX model. No file is modified."""
    firmware = copy(firmware)
    if labels:
        firmware.model = Model.load(
            firmware.tflite, firmware.report.normalize, read_labels(labels), firmware.report.resize
        )
    if float_model:
        firmware.set_float_model(float_model)
    return firmware


def verify_firmware(
    firmware: Firmware,
    selection: SampleSelection | None = None,
    limits: Limits | None = None,
    ports: Sequence[str] = (),
    link: LinkOptions | None = None,
    resume: bool = False,
) -> Verdict:
    """Verify `firmware` on the boards at `ports`, or on its emulator if `ports` is empty."""
    sample_set = select_samples(firmware, selection or SampleSelection())
    urls = [url for port in ports for url in (find_board_ports(firmware.board) if port == AUTO_PORT else [port])]
    with ExitStack() as stack:
        devices = [
            stack.enter_context(connect_device(firmware, url, link, len(sample_set.device_samples)))
            for url in dict.fromkeys(urls) or [None]
        ]
        return verify_on_devices(devices, firmware, sample_set, limits or Limits(), resume, on_hardware=bool(urls))


def verify_on_devices(
    devices: Sequence[Device],
    firmware: Firmware,
    sample_set: SampleSet,
    limits: Limits,
    resume: bool,
    on_hardware: bool,
) -> Verdict:
    """Verify `firmware` on connected `devices`. With `resume`, reuse the results of a matching interrupted run."""
    samples = sample_set.device_samples
    validate_limits(firmware, devices, limits)
    if limits.min_accuracy_percent is not None and samples[0].true_class is None:
        raise InputError("--min-accuracy needs labeled images (--data) and class names (--labels).")
    float_model = FloatModel(firmware.float_onnx, firmware.model) if firmware.float_onnx.exists() else None
    # The journal file saves each result for --resume. The results include the float model's predictions, so a journal
    # is reused only if the hash of the float model also matches.
    float_digest = float_model and hashlib.sha256(firmware.float_onnx.read_bytes()).hexdigest()
    journal = Journal(firmware, samples, (on_hardware, devices[0].emulated, devices[0].clock_rate, float_digest))
    measurements = Measurements(len(samples), journal.resume_latest() if resume else [], sample_set.leaked_image_count)
    if float_model:
        first_input, _ = samples[0].load(firmware.model)
        measurements.float_latency_ms = float_model.measure_latency_ms(first_input)
    completed_indices = {result.index for result in measurements.results}
    if resume and completed_indices:
        print_status(f"Resuming after {len(completed_indices):,} inputs.")
    elif resume:
        print_status("No interrupted run matches this firmware and these inputs, so a new run starts.")
    pending_samples = {index: sample for index, sample in enumerate(samples) if index not in completed_indices}
    print_status(
        f"Sending {len(pending_samples):,} inputs to {' and '.join(device.description for device in devices)}."
    )
    # A firmware that runs on the host shares the CPU with this process. Computing the next reference outputs in the
    # background would therefore distort the firmware's measured latency.
    prefetch = not get_architecture(firmware.board).is_host
    with create_progress_bar() as progress_bar:
        progress_task = progress_bar.add_task("Verifying", total=len(samples), completed=len(completed_indices))
        for result in dispatch_samples(devices, pending_samples, float_model, prefetch):
            if isinstance(result, DeviceError):
                measurements.link_errors.append(str(result))
            else:
                journal.append_result(result)
                measurements.results.append(result)
                progress_bar.advance(progress_task)
    measurements.results.sort(key=lambda result: result.index)
    if mismatches := measurements.mismatches:
        if not measurements.link_errors:
            diagnosis = _diagnose_mismatch(mismatches[0], samples[mismatches[0].index], firmware, devices)
            measurements.first_differing_layer, measurements.diagnosis = diagnosis
    elif measurements.is_complete and sample_set.host_samples:
        measurements.host_predictions = predict_on_host(firmware.model, float_model, sample_set.host_samples)
    if measurements.is_complete:
        journal.delete_file()
    verdict = evaluate_checks(firmware, devices, measurements, limits)
    publish_verdict(verdict)
    return verdict


def _diagnose_mismatch(
    mismatch: SampleResult, sample: Sample, firmware: Firmware, devices: Sequence[Device]
) -> tuple[str | None, str]:
    """Run `sample` on the device that produced `mismatch`. Return the first layer that differs, and an explanation."""
    device = next((device for device in devices if device.description == mismatch.device), devices[0])
    with suppress(DeviceError):  # The mismatch is still reported, without a diagnosis.
        return find_first_differing_layer(firmware, device, sample)
    return None, ""
