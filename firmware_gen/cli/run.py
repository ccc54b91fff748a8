"""`firmware_gen run`: runs one inference on a board or an emulator."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from firmware_gen.cli.options import (
    BaudOption,
    FirmwareDirectoryArgument,
    PortOption,
    RenodeOption,
    TimeoutOption,
    TransportOption,
)
from firmware_gen.harness import DEFAULT_TIMEOUT
from firmware_gen.utils.command_line import JsonOption
from firmware_gen.utils.errors import InputError

if TYPE_CHECKING:
    from firmware_gen.api import Prediction

# The number of values that are printed for each output tensor.
MAX_PRINTED_VALUES = 32
# At most this many bytes of a .bin file are read. No model has an input this large, so the input size check rejects
# a file that reaches the limit.
MAX_INPUT_FILE_BYTES = 2**28 + 1


def run_inference(
    input_paths: Annotated[
        list[Path],
        typer.Option(
            "--input",
            metavar="FILE",
            exists=True,
            dir_okay=False,
            help="An image, or a .bin file with the raw bytes of the input tensor. For a model with several inputs, "
            "repeat the option with one .bin file for each.",
            rich_help_panel="Input",
        ),
    ],
    firmware_directory: FirmwareDirectoryArgument = None,
    port: PortOption = None,
    baud: BaudOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    transport: TransportOption = None,
    renode: RenodeOption = False,
    json_path: JsonOption = None,
) -> None:
    """Run one inference on the board or its emulator."""
    from firmware_gen.api import open_device
    from firmware_gen.harness.connect import LinkOptions
    from firmware_gen.storage.files import write_json

    with open_device(firmware_directory, port, LinkOptions(baud, timeout, transport, renode)) as device:
        if all(path.suffix.lower() == ".bin" for path in input_paths):
            prediction = device.run(*map(_read_tensor_file, input_paths))
        elif len(input_paths) == 1:
            prediction = device.classify(input_paths[0])
        else:
            raise InputError("--input takes one image, or one .bin file for each of the model's inputs.")
    _print_prediction(prediction, device.description)
    if json_path:
        outputs = [values.tolist() for values in prediction.outputs]
        record = {
            "output": outputs[0],
            "outputs": outputs,
            "class": prediction.index,
            "label": prediction.label,
            prediction.unit: prediction.time,
            "probability": prediction.probability,
            # False if the image is out of distribution.
            "known": prediction.known,
            "accepted": prediction.accepted,
        }
        write_json(json_path, record)


def _print_prediction(prediction: Prediction, device_description: str) -> None:
    from firmware_gen.utils.terminal import print_status

    if prediction.index is None:
        print_status("The model is not a classifier, so these are its raw outputs.")
    else:
        print_status(f"Class {prediction.index}" + (f": {prediction.label}" if prediction.label else ""))
    if prediction.probability is not None:
        print_status(f"Probability: {prediction.probability:.2%}")
    if prediction.known is False:
        print_status("Unknown: the image is out of distribution (unlike the images that the model was trained on).")
    elif prediction.index is not None and not prediction.accepted:
        print_status("Uncertain: the probability is below this class's threshold.")
    for values in prediction.outputs:
        ellipsis = " ..." if len(values) > MAX_PRINTED_VALUES else ""
        print_status(f"Output: {' '.join(map(str, values[:MAX_PRINTED_VALUES].tolist()))}{ellipsis}")
    print_status(f"{prediction.time:,.0f} {prediction.unit} on {device_description}")


def _read_tensor_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_INPUT_FILE_BYTES)
