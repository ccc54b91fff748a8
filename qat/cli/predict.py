"""The `qat predict` command."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from firmware_gen.utils.command_line import (
    OUTPUT_PANEL,
    JsonOption,
    LabelsOption,
    NormalizeOption,
    ResizeOverrideOption,
)
from qat.cli.evaluate import CsvOption
from qat.evaluation.labelled import Labelled

CSV_COLUMNS = ("image", "label", "probability", "known", "accepted")


def classify_images(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A run directory, a .tflite file, or 'tomato'.")],
    images: Annotated[
        list[Path],
        typer.Argument(
            metavar="IMAGE...", help="The image files to classify, or directories to search recursively.", exists=True
        ),
    ],
    normalization: NormalizeOption = None,
    resize: ResizeOverrideOption = None,
    labels_path: LabelsOption = None,
    top: Annotated[
        int,
        typer.Option(
            min=1, metavar="N", help="Print the N most probable classes of each image.", rich_help_panel=OUTPUT_PANEL
        ),
    ] = 3,
    json_path: JsonOption = None,
    csv_path: CsvOption = None,
) -> None:
    """Classify images with the int8 model, exactly as a device would.

    An unreadable image in a directory is reported and skipped, and the exit status is then 1.
    """
    from firmware_gen.report.csv_file import Row, open_csv_writer
    from firmware_gen.report.json_array import open_json_array_writer
    from firmware_gen.storage.model_files import find_model
    from firmware_gen.utils.terminal import print_status
    from qat import api
    from qat.pipeline.output_paths import list_model_paths, list_run_sources, require_distinct_outputs

    files = find_model(model)
    input_paths = [*images, labels_path, *list_model_paths(files)]
    require_distinct_outputs({"--json": json_path, "--csv": csv_path}, input_paths, list_run_sources(files))
    unreadable_paths: list[Path] = []
    predictions = api.predict(
        model, images, normalize=normalization, labels=labels_path, resize=resize, on_unreadable=unreadable_paths.append
    )
    with ExitStack() as stack:
        writers: list[Callable[[Row], object]] = []
        if json_path:
            writers.append(stack.enter_context(open_json_array_writer(json_path)))
        if csv_path:
            writers.append(stack.enter_context(open_csv_writer(csv_path, CSV_COLUMNS)))
        for prediction in predictions:
            print_status(_format_prediction(prediction, top))
            for write_row in writers:
                write_row(vars(prediction) | {"image": str(prediction.image)})
    if unreadable_paths:
        print_status(f"Unreadable images, skipped: {len(unreadable_paths):,}, such as {unreadable_paths[0]}.")
        raise typer.Exit(1)


def _format_prediction(prediction: Labelled, class_count: int) -> str:
    top_classes = list(prediction.probabilities.items())[:class_count]
    ranking = ", ".join(f"{label} {probability:.1%}" for label, probability in top_classes)
    if prediction.accepted:
        return f"{prediction.image}: {ranking}"
    # `known` is False for an out-of-distribution image.
    return f"{prediction.image}: {'unknown' if prediction.known is False else 'uncertain'}, nearest to {ranking}"
