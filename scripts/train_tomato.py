"""Trains the shipped model `tomato`. With --leave-out, it also measures the accuracy on a held-out dataset.

DATA contains the source datasets: plantvillage-tomato, plantdoc-tomato, taiwan-tomato, sylhet-tomato and
nigeria-tomato. EXTRAS contains three directories of unlabeled images:

    scenes      backgrounds to paste the leaves onto
    everyday    out-of-distribution examples
    leaves      images for distillation, needed only to continue an earlier run with --further

The model card lists where all the images come from. Running the same command again resumes an interrupted run.
"""

import csv
import re
from pathlib import Path
from typing import Annotated

import typer

from firmware_gen.datasets.directories import walk_images
from qat import api
from qat.cli.options import drop_unset_options

SOURCES_WITH_SPLITS = ("plantvillage-tomato", "plantdoc-tomato")
SOURCES_WITHOUT_SPLITS = ("taiwan-tomato", "sylhet-tomato", "nigeria-tomato")
# Consecutive files often show the same leaf, so each group of GROUP_SIZE files is kept in one split.
GROUP_SIZE = 8


def write_grouped_table(source: Path, labels: set[str], output_directory: Path) -> Path:
    """Write a CSV of the images in `source` that have one of `labels`, with a group column, and return its path."""
    table_path = output_directory / f"{source.name}.csv"
    with table_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "group"])
        for label in sorted(labels & {directory.name for directory in source.iterdir()}):
            for index, path in enumerate(sorted(walk_images(source / label), key=get_numeric_sort_key)):
                writer.writerow([path.resolve(), label, f"{label}/{index // GROUP_SIZE}"])
    return table_path


def get_numeric_sort_key(path: Path) -> tuple[list[int], str]:
    return [int(digits) for digits in re.findall(r"\d+", path.stem)], path.name


def main(
    data: Path,
    extras: Path,
    out: Path = Path("runs/tomato"),
    leave_out: Annotated[list[str] | None, typer.Option(help="A source to evaluate on instead of training on.")] = None,
    further: Annotated[Path | None, typer.Option(help="A run to continue from, with a fine-tuned teacher.")] = None,
    epochs: int | None = None,
    size: int | None = None,
) -> None:
    labels = {directory.name for directory in (data / SOURCES_WITH_SPLITS[0] / "train").iterdir()}
    (table_directory := out.with_name(f"{out.name}-sources")).mkdir(parents=True, exist_ok=True)
    sources = {name: data / name for name in SOURCES_WITH_SPLITS}
    sources |= {name: write_grouped_table(data / name, labels, table_directory) for name in SOURCES_WITHOUT_SPLITS}
    if invalid_names := set(leave_out or ()) - set(sources):
        raise typer.BadParameter(f"--leave-out is {invalid_names.pop()!r}, expected one of {', '.join(sources)}.")
    held_out_sources = {name: sources.pop(name) for name in leave_out or ()}
    api.train(
        sources.values(),
        out=out,
        recipe="tomato-tuned-teacher" if further else "tomato-field",
        init=further,
        unlabelled=extras / "leaves" if further else (),
        backgrounds=extras / "scenes",
        unknown=extras / "everyday",
        resume=True,
        **drop_unset_options(epochs=epochs, size=size),
    )
    for name, source in held_out_sources.items():
        metrics = api.evaluate(out, source)
        print(
            f"{name} (held out): int8 top-1 {metrics['int8_top1']:.1%} on {metrics['images']} images, "
            f"{metrics['known']:.1%} accepted as in-distribution."
        )


if __name__ == "__main__":
    typer.run(main)
