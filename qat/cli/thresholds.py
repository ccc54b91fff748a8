"""The `qat thresholds` command."""

from typing import Annotated

import typer

from firmware_gen.utils.command_line import DATASET_PANEL, JsonOption, LabelMapOption
from firmware_gen.utils.errors import InputError


def update_thresholds(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A finished run's directory. Default: the newest run.")
    ] = None,
    min_precision: Annotated[
        float | None,
        typer.Option(metavar="FRACTION", help="The precision that each class must reach on val, such as 0.9."),
    ] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the model's thresholds.")] = False,
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SOURCE",
            help="The labeled images to select the thresholds on. Train and test images are excluded. Repeat to merge "
            "several. Default: the run's val split.",
            rich_help_panel=DATASET_PANEL,
        ),
    ] = None,
    label_map: LabelMapOption = None,
    json_path: JsonOption = None,
) -> None:
    """Add, change or remove the per-class thresholds of a finished run, without training."""
    if remove == (min_precision is not None):
        raise InputError("Pass either --min-precision, such as --min-precision 0.9, or --remove.")
    from qat.evaluation.threshold_table import print_threshold_metrics
    from qat.pipeline.thresholds import update_run_thresholds

    result = update_run_thresholds(run, min_precision, data or (), label_map, json_path)
    print_threshold_metrics({"val": result.val, "test": result.test})
