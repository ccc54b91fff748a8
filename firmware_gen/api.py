"""The Python API: generate firmware from a .tflite model, verify it, and run inferences on a device.

Invalid input, or the failure of an external program, raises a subclass of `firmware_gen.errors.ToolError`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from firmware_gen.backends import EngineName, get_backend
from firmware_gen.backends.options import BuildOptions
from firmware_gen.harness import DEFAULT_TIMEOUT
from firmware_gen.harness.checks import Verdict
from firmware_gen.harness.connect import LinkOptions, connect_device
from firmware_gen.harness.device import Device
from firmware_gen.harness.limits import Limits
from firmware_gen.harness.samples import SampleSelection, select_samples
from firmware_gen.harness.verify import override_references, verify_firmware, verify_on_devices
from firmware_gen.imaging.frame_spec import FrameFormatName, resolve_frame_spec
from firmware_gen.model.float_model import FloatModel, copy_with_embedded_weights
from firmware_gen.model.labels import read_labels
from firmware_gen.model.model import Model
from firmware_gen.project.firmware import DEFAULT_FIRMWARE_ROOT, Firmware, find_firmware
from firmware_gen.project.generate import generate_firmware
from firmware_gen.project.source_run import read_source_run
from firmware_gen.storage.model_files import find_model
from firmware_gen.targets.architectures.base import Compiler
from firmware_gen.targets.catalog import load_board
from firmware_gen.tflite.graph import Tensor
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.byte_size import parse_size_option
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.temporary_directories import create_temporary_directory
from firmware_gen.utils.terminal import print_status

__all__ = ["ConnectedDevice", "Firmware", "Limits", "Prediction", "Verdict", "generate", "open_device", "verify"]

# The expected number of inferences that `open_device` passes to `connect_device`. For a large count, `connect_device`
# communicates with an emulated Cortex-M by semihosting, which is faster than the emulated UART.
UNBOUNDED_INPUT_COUNT = 10**9


def generate(
    board: str | Path,
    model: str | Path | None = None,
    *,
    out: str | Path | None = None,
    engine: EngineName = "native",
    ram: int | str | None = None,
    threads: int = 1,
    name: str = "model",
    compiler: Compiler | None = None,
    tflm_dir: str | Path | None = None,
    normalize: str | None = None,
    labels: str | Path | None = None,
    float_model: str | Path | None = None,
    resize: str | None = None,
    frame_size: str | tuple[int, int] | None = None,
    frame_format: FrameFormatName | None = None,
) -> Firmware:
    """Generate and build a firmware directory. The parameters are the options of `firmware_gen --board`."""
    ram_bytes = parse_size_option("--ram", ram)
    target_board, model_files = load_board(board), find_model(model)
    default_name = f"{model_files.display_name}-{target_board.name}{get_backend(engine).directory_suffix}"
    output_directory = Path(out or DEFAULT_FIRMWARE_ROOT / default_name)
    tflm_directory = Path(tflm_dir) if tflm_dir else None
    class_names = read_labels(labels) if labels else None
    source_run = read_source_run(model_files)
    frame, budget = resolve_frame_spec(frame_size, frame_format, source_run.frame), source_run.budget
    ram_budget = budget.max_ram_bytes if budget and budget.board == target_board.name else None
    options = BuildOptions(
        engine, compiler, name, ram_bytes, threads, tflm_directory, normalize, class_names, resize, frame, ram_budget
    )
    with create_temporary_directory() as scratch_directory:
        if float_model:
            model_files.set_float_model(float_model)
            # Check that the float model matches the .tflite model now, instead of leaving the error to `verify`.
            FloatModel(model_files.float_onnx, Model.load(model_files.tflite))
            self_contained_path = scratch_directory / "float.onnx"
            copy_with_embedded_weights(model_files.float_onnx, self_contained_path)
            model_files.set_float_model(self_contained_path)
        firmware = generate_firmware(model_files, target_board, output_directory, options)
    if failure := firmware.source_run.format_failure():
        print_status(f"Warning: {failure}", style="bold red")
    return firmware


def verify(
    firmware: Firmware | str | Path | None = None,
    data: str | Path | None = None,
    *,
    limit: int | None = None,
    limits: Limits | None = None,
    ports: str | Sequence[str] = (),
    label_map: str | Path | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    resume: bool = False,
    labels: str | Path | None = None,
    float_model: str | Path | None = None,
) -> Verdict:
    """Run the checks of `firmware_gen verify`. A failed check is reported in the result, and raises no exception."""
    selection, urls = SampleSelection(data, limit, label_map), [ports] if isinstance(ports, str) else ports
    firmware = override_references(_open_firmware(firmware), labels, float_model)
    return verify_firmware(firmware, selection, limits, urls, LinkOptions(timeout=timeout), resume)


@dataclass(frozen=True)
class Prediction:
    """The result of one inference on a device."""

    # The top-1 class, or None if the model is not a classifier.
    index: int | None
    # The name of that class, or None if the firmware has no class names.
    label: str | None
    # The raw values of each output tensor, flattened.
    outputs: list[Array]
    # The inference's duration, in `unit`.
    time: float
    # "microseconds", or "instructions" on an emulator.
    unit: str
    # The probability of class `index`, in steps of 0.0001. None if the model's scores are not 8-bit integers.
    probability: float | None
    # False if the image is out of distribution. None if the model has no out-of-distribution output.
    known: bool | None
    # Whether `known` is not False, and `probability` reaches the threshold of class `index`, if it has one.
    accepted: bool


class ConnectedDevice:
    """A board or an emulator that is running a firmware."""

    def __init__(self, firmware: Firmware, device: Device, on_hardware: bool) -> None:
        self.firmware, self.description, self.emulated = firmware, device.description, device.counts_instructions
        self._device, self._on_hardware = device, on_hardware

    def classify(self, photo: str | Path) -> Prediction:
        """Run the model on the image file `photo`, with the same preprocessing as in training."""
        return self._predict(self.firmware.model.load_image(Path(photo)).tobytes(), as_pixels=True)

    def run(self, tensor: Array | bytes, *others: Array | bytes) -> Prediction:
        """Run the model on raw input tensors. Pass one argument per input, or one bytes object with all inputs."""
        model, inputs = self.firmware.model, (tensor, *others)
        if not others and isinstance(tensor, bytes) and len(tensor) == model.input_bytes:
            return self._predict(tensor, as_pixels=False)
        if len(inputs) != len(expected_tensors := model.graph.inputs):
            raise InputError(
                f"The model takes {' and '.join(map(str, expected_tensors))}: "
                f"{len(expected_tensors)}, not {len(inputs)} inputs."
            )
        return self._predict(b"".join(map(_serialize_input, inputs, expected_tensors, strict=True)), as_pixels=False)

    def verify(
        self, data: str | Path | None = None, *, limit: int | None = None, limits: Limits | None = None
    ) -> Verdict:
        """Run the checks of `firmware_gen verify` on this device."""
        sample_set = select_samples(self.firmware, SampleSelection(data, limit))
        return verify_on_devices(
            [self._device], self.firmware, sample_set, limits or Limits(), resume=False, on_hardware=self._on_hardware
        )

    def _predict(self, content: bytes, as_pixels: bool) -> Prediction:
        device, result = self._device, self._device.infer(content, as_pixels)
        class_index = result.prediction.index if device.model.postprocessor.is_classifier else None
        return Prediction(
            index=class_index,
            label=None if class_index is None else device.read_label(class_index) or None,
            outputs=device.model.split_outputs(result.output),
            time=device.convert_ticks(result.ticks),
            unit=device.time_unit,
            probability=result.prediction.probability,
            known=result.prediction.is_in_distribution,
            accepted=result.prediction.is_accepted,
        )


@contextmanager
def open_device(
    firmware: Firmware | str | Path | None = None, port: str | None = None, link: LinkOptions | None = None
) -> Iterator[ConnectedDevice]:
    """Connect to the board on the serial `port`. Without `port`, run its emulator until the `with` block ends."""
    firmware = _open_firmware(firmware)
    with connect_device(firmware, port, link, UNBOUNDED_INPUT_COUNT) as device:
        yield ConnectedDevice(firmware, device, on_hardware=bool(port))


def _open_firmware(firmware: Firmware | str | Path | None) -> Firmware:
    return firmware if isinstance(firmware, Firmware) else find_firmware(Path(firmware) if firmware else None)


def _serialize_input(values: Array | bytes, expected_tensor: Tensor) -> bytes:
    """Return the bytes of `values`, after checking their size and type against `expected_tensor`."""
    content = values.tobytes() if isinstance(values, np.ndarray) else values
    if (
        len(content) != expected_tensor.nbytes
        or getattr(values, "dtype", expected_tensor.dtype) != expected_tensor.dtype
    ):
        dtype_note = f" of {values.dtype}" if isinstance(values, np.ndarray) else ""
        raise InputError(
            f"The input has {len(content):,} bytes{dtype_note}, but the model's input, {expected_tensor}, "
            f"takes {expected_tensor.nbytes:,}."
        )
    return content
