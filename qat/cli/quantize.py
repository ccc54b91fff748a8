"""The `qat quantize` command."""

from pathlib import Path
from typing import Annotated

import typer

from firmware_gen.utils.command_line import DATASET_PANEL, MODEL_PANEL, NORMALIZATION_METAVAR, OUTPUT_PANEL, JsonOption
from qat.cli.options import (
    SIZE_METAVAR,
    GrayscaleOption,
    OverwriteOption,
    ResizeOption,
    RunDirectoryOption,
    drop_unset_options,
)


def quantize_model(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="The trained network: an .onnx file, timm/NAME, a timm directory, or package.module:function.",
        ),
    ],
    calibration: Annotated[
        list[str],
        typer.Option(
            metavar="DIR",
            help="Unlabeled images like those that the device will see; 200 are enough. A fifth are held out, to "
            "measure the agreement with float. Repeat to merge several.",
            rich_help_panel=DATASET_PANEL,
        ),
    ],
    labels: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The class names, one per line, in the order of the network's outputs. Required, unless the "
            "network's metadata has them.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    normalize: Annotated[
        str | None,
        typer.Option(
            metavar=NORMALIZATION_METAVAR,
            help="The input normalization that the network expects. Required, unless its file specifies it.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            metavar=SIZE_METAVAR,
            help="The input size in pixels, such as 96 or 160x128. Required, unless the network's file specifies it.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    grayscale: GrayscaleOption = None,
    resize: ResizeOption = None,
    bits: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=8,
            metavar="BITS",
            help="The bit width of the weights. Activations always have 8 bits. Default: 8.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    board: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="Check that the model fits this board.", rich_help_panel=OUTPUT_PANEL),
    ] = None,
    min_agreement: Annotated[
        float | None,
        typer.Option(
            metavar="FRACTION",
            help="Fail below this agreement on held-out images where float gives its class over 0.5. Default: 0.9.",
            rich_help_panel=OUTPUT_PANEL,
        ),
    ] = None,
    output_directory: RunDirectoryOption = None,
    overwrite: OverwriteOption = False,
    json_path: JsonOption = None,
) -> None:
    """Quantize a trained network to int8 TFLite, without labels or training.

    The network keeps its weights and its classifier. The run directory gets the model, its agreement with the float
    network and an HTML report. The exit status is 1 if that agreement is poor.
    """
    from firmware_gen.storage.files import write_json
    from qat import api
    from qat.cli.run_outcome import report_run_outcome
    from qat.pipeline.quantize import require_safe_json_path

    if json_path:
        require_safe_json_path(json_path, model, [labels, board, *calibration], output_directory)
    run = api.quantize(
        model,
        calibration,
        labels=labels,
        out=output_directory,
        board=board,
        overwrite=overwrite,
        min_agreement=min_agreement,
        **drop_unset_options(normalize=normalize, size=size, grayscale=grayscale, resize=resize, bits=bits),
    )
    if json_path:
        write_json(json_path, run.metrics)
    report_run_outcome(run)
