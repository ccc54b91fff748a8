"""The options that several `qat` commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from firmware_gen.utils.command_line import MODEL_PANEL, OUTPUT_PANEL, RESIZE_METAVAR, ResizeModeName

TRAINING_PANEL, DISTILLATION_PANEL = "Training", "Distillation"
SIZE_METAVAR = "SIZE|WIDTHxHEIGHT"

ModelOption = Annotated[
    str | None,
    typer.Option(
        metavar="NETWORK",
        help="The network: a name from `qat models`, timm/NAME, a timm directory, an .onnx file, or your own "
        "package.module:function. Default: utvaa-tiny.",
        rich_help_panel=MODEL_PANEL,
    ),
]
SizeOption = Annotated[
    str | None,
    typer.Option(
        metavar=SIZE_METAVAR,
        help="The input size in pixels, such as 96 or 160x128. Default: that of the --init run, or else the network's "
        "own size (256 for UtVAA), reduced so that the images are not enlarged.",
        rich_help_panel=MODEL_PANEL,
    ),
]
GrayscaleOption = Annotated[
    bool | None,
    typer.Option(
        "--grayscale/--no-grayscale",
        help="Give the model a one-channel input, and convert color images to it. Default: as in --init or in an "
        "imported network, or else RGB.",
        rich_help_panel=MODEL_PANEL,
    ),
]
ResizeOption = Annotated[
    ResizeModeName | None,
    typer.Option(
        metavar=RESIZE_METAVAR,
        help="How to fit an image of another aspect ratio to the input: distort it, keep its center, or pad it with "
        "gray. The model stores the mode. Default: as in --init, or else stretch.",
        rich_help_panel=MODEL_PANEL,
    ),
]
ActivationOption = Annotated[
    Literal["silu", "relu6", "hardswish"] | None,
    typer.Option(
        metavar="silu|relu6|hardswish",
        help="The activation function of a built-in network. Default: silu.",
        rich_help_panel=MODEL_PANEL,
    ),
]
WithoutOption = Annotated[
    Literal["coordinate-attention", "affix"] | None,
    typer.Option(
        metavar="coordinate-attention|affix",
        help="Remove this component from UtVAA, to reproduce the paper's ablations.",
        rich_help_panel=MODEL_PANEL,
    ),
]
RecipeOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME|FILE",
        help="Read the training settings from a preset or a TOML file. Command-line options override them.",
        rich_help_panel=TRAINING_PANEL,
    ),
]
SeedOption = Annotated[
    int | None, typer.Option(metavar="N", help="The random seed. Default: 0.", rich_help_panel=TRAINING_PANEL)
]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        metavar="cpu|cuda|cuda:N|mps",
        help="The device to train on. Default: the first GPU that the installed PyTorch supports, or else the CPU.",
        rich_help_panel=TRAINING_PANEL,
    ),
]
RunDirectoryOption = Annotated[
    Path | None,
    typer.Option(
        "--out",
        metavar="DIR",
        help="The run directory to write. Default: a new directory under runs/.",
        rich_help_panel=OUTPUT_PANEL,
    ),
]
ResumeOption = Annotated[
    bool,
    typer.Option(
        "--resume",
        help="Continue the interrupted run in --out. Without --out, continue the newest unfinished run.",
        rich_help_panel=OUTPUT_PANEL,
    ),
]
OverwriteOption = Annotated[
    bool, typer.Option("--overwrite", help="Replace an existing run in --out.", rich_help_panel=OUTPUT_PANEL)
]


def drop_unset_options(**options: Any) -> dict[str, Any]:
    """Return the options whose value is not None, so that unset ones do not override a recipe."""
    return {name: value for name, value in options.items() if value is not None}
