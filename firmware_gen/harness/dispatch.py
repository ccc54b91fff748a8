"""Distributes samples over devices, and compares each output with the reference interpreter's."""

from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from firmware_gen.harness.device import Device
from firmware_gen.harness.samples import Sample
from firmware_gen.model.float_model import FloatModel
from firmware_gen.model.model import Model
from firmware_gen.reference.interpreter import run_graph
from firmware_gen.utils.errors import DeviceError
from firmware_gen.utils.threads import map_in_threads


@dataclass(frozen=True)
class SampleResult:
    """The result of one sample on one device. `verify --resume` reads stored results by these field names."""

    # The sample's index in `SampleSet.device_samples`.
    index: int
    name: str
    # The device's description.
    device: str
    # The ground-truth class, and the predictions of the float model and of the device.
    true_class: int | None
    float_class: int | None
    device_class: int
    # The number of output bytes that differ from the reference interpreter's.
    differing_bytes: int
    # Whether the device's class, probability, in-distribution flag and accepted flag equal the reference's.
    class_agrees: bool
    # The inference time, in microseconds or in instructions (see `Device.time_unit`).
    time: float
    # The peak stack usage, or 0 if the board does not measure it.
    stack_bytes: int
    # The device's accepted flag.
    is_accepted: bool = True

    @property
    def matches(self) -> bool:
        return not self.differing_bytes and self.class_agrees


class Job:
    """A loaded sample, with the reference interpreter's output and the class that the float model predicts."""

    def __init__(self, index: int, sample: Sample, model: Model, float_model: FloatModel | None) -> None:
        input_values, pixel_content = sample.load(model)
        self.index, self.sample = index, sample
        self.content, self.is_pixels = pixel_content or input_values.tobytes(), pixel_content is not None
        self.expected_output = run_graph(model.graph, input_values)
        self.float_class = None
        if float_model and model.postprocessor.is_classifier:
            self.float_class = float_model.predict_class(input_values)

    def run_on_device(self, device: Device) -> SampleResult:
        inference = device.infer(self.content, as_pixels=self.is_pixels)
        byte_pairs = zip(self.expected_output, inference.output, strict=True)
        return SampleResult(
            index=self.index,
            name=self.sample.name,
            device=device.description,
            true_class=self.sample.true_class,
            float_class=self.float_class,
            device_class=inference.prediction.index,
            differing_bytes=sum(expected != actual for expected, actual in byte_pairs),
            class_agrees=inference.prediction == device.model.postprocess(self.expected_output),
            time=device.convert_ticks(inference.ticks),
            stack_bytes=inference.stack_bytes,
            is_accepted=inference.prediction.is_accepted,
        )


def dispatch_samples(
    devices: Sequence[Device], samples: dict[int, Sample], float_model: FloatModel | None, prefetch: bool
) -> Iterator[SampleResult | DeviceError]:
    """Run each of `samples`, keyed by index, on the next idle device, and yield the results as they complete.

    If a device fails, its error is yielded, it receives no more samples, and another device takes over its sample.
    With `prefetch`, the host computes the next reference outputs while the devices are running.
    """
    new_jobs = (map_in_threads if prefetch else map)(
        lambda index: Job(index, samples[index], devices[0].model, float_model), samples
    )
    idle_devices, requeued_jobs = [*devices], list[Job]()
    running: dict[Future[SampleResult], tuple[Device, Job]] = {}
    with ThreadPoolExecutor(len(devices)) as executor:
        try:
            while True:
                while idle_devices and (job := requeued_jobs.pop() if requeued_jobs else next(new_jobs, None)):
                    device = idle_devices.pop(0)
                    running[executor.submit(job.run_on_device, device)] = device, job
                if not running:
                    return
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    device, job = running.pop(future)
                    try:
                        result = future.result()
                    except DeviceError as error:
                        requeued_jobs.append(job)
                        yield error
                    else:
                        idle_devices.append(device)
                        yield result
        finally:
            # A zero timeout cancels the pending requests. Otherwise, after Ctrl-C, the executor would wait for each
            # running inference to finish.
            for device, _ in running.values():
                device.link.timeout = 0
