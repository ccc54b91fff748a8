"""The `qat compare` command."""

from pathlib import Path
from typing import Annotated

import typer

from firmware_gen.utils.command_line import (
    DATASET_PANEL,
    MODEL_PANEL,
    NORMALIZATION_METAVAR,
    RESIZE_METAVAR,
    HtmlOption,
    JsonOption,
    LabelMapOption,
)

REPEAT_HELP = "Give it twice to set one value for A and one for B."


def compare_models(
    model_a: Annotated[
        str, typer.Argument(metavar="A", help="The baseline: a run directory, a .tflite file, or 'tomato'.")
    ],
    model_b: Annotated[str, typer.Argument(metavar="B", help="The model to compare with A.")],
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SOURCE",
            help="The labeled images. If they are divided into splits, only the test split is used. Repeat to merge "
            "several. Default: the test splits of both runs.",
            rich_help_panel=DATASET_PANEL,
        ),
    ] = None,
    label_map: LabelMapOption = None,
    board: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE|none",
            help="The board for latency, flash and RAM. 'none' skips the builds. Default: the board that B or else A "
            "was trained for, or else nucleo-h743zi.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    labels: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help=f"The class names of the third-party models, one per line. {REPEAT_HELP}",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    normalize: Annotated[
        list[str] | None,
        typer.Option(
            metavar=NORMALIZATION_METAVAR,
            help=f"The input normalization of the third-party models. {REPEAT_HELP}",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    resize: Annotated[
        list[str] | None,
        typer.Option(
            metavar=RESIZE_METAVAR,
            help=f"The resize mode of the third-party models. {REPEAT_HELP}",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    json_path: JsonOption = None,
    report_path: HtmlOption = None,
) -> None:
    """Compare two models' accuracy, latency, flash and RAM.

    Both are scored on the same images, which neither was trained or validated on.
    """
    from qat.evaluation.comparison_console import print_comparison
    from qat.pipeline.compare import run_comparison

    record = run_comparison(
        (model_a, model_b),
        data or (),
        label_map=label_map,
        board_name=board,
        override_values={"labels": labels or (), "normalize": normalize or (), "resize": resize or ()},
        report_path=report_path,
        json_path=json_path,
    )
    print_comparison(record)
