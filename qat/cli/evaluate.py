"""The `qat eval` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from firmware_gen.utils.command_line import (
    DATASET_PANEL,
    OUTPUT_PANEL,
    FloatModelOption,
    HtmlOption,
    JsonOption,
    LabelMapOption,
    LabelsOption,
    NormalizeOption,
    ResizeOverrideOption,
)

CsvOption = Annotated[
    Path | None,
    typer.Option(
        "--csv",
        metavar="FILE",
        help="Also write one row for each image to this CSV file.",
        dir_okay=False,
        rich_help_panel=OUTPUT_PANEL,
    ),
]


def evaluate_model(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="A run directory, a .tflite file, or 'tomato' (the bundled model). Default: the newest run.",
        ),
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SOURCE",
            help="The labeled images. If they are divided into splits, only --split is used. Repeat to merge "
            "several. Default: the run's own dataset.",
            rich_help_panel=DATASET_PANEL,
        ),
    ] = None,
    split: Annotated[
        Literal["train", "val", "test"],
        typer.Option(
            metavar="train|val|test",
            help="The split to score. Only test is held out: the others include the images that the model was trained "
            "or validated on.",
            rich_help_panel=DATASET_PANEL,
        ),
    ] = "test",
    label_map: LabelMapOption = None,
    labels_path: LabelsOption = None,
    float_model_path: FloatModelOption = None,
    normalization: NormalizeOption = None,
    resize: ResizeOverrideOption = None,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
    report_path: HtmlOption = None,
) -> None:
    """Measure a model's float and int8 accuracy on labeled images."""
    from qat.evaluation.console import print_evaluation_metrics
    from qat.pipeline.classifier import ModelOverrides
    from qat.pipeline.evaluate import run_evaluation

    metrics = run_evaluation(
        model,
        data or (),
        split_name=split,
        label_map=label_map,
        overrides=ModelOverrides(labels_path, normalization, resize),
        float_model_path=float_model_path,
        report_path=report_path,
        csv_path=csv_path,
        json_path=json_path,
    )
    print_evaluation_metrics(metrics)
