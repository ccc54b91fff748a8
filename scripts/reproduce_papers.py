"""Reproduces accuracy results from the papers that introduced the UtVAA and Swift-Lite-CvT image classifiers.

An experiment needs a GPU if the name of its training recipe starts with "paper-".

Repeating a command resumes its interrupted training runs.
"""

import csv
import random
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any

import typer

from firmware_gen.datasets.downloads import PUBLIC_DATASETS
from firmware_gen.datasets.sources import list_source_images, resolve_source
from firmware_gen.utils.command_line import create_app, run_app
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_table
from qat import api
from qat.cli.options import drop_unset_options


@dataclass(frozen=True)
class Experiment:
    model: str
    recipe: str
    # A name in PUBLIC_DATASETS can be downloaded. Any other name must be a directory under --data.
    datasets: tuple[str, ...]
    # The top-1 accuracy that the paper reports, in percent.
    paper_top1: float
    # The network component to remove, for an ablation.
    without: str | None = None
    # Whether to split the images at random, like the UtVAA paper. This ignores the dataset's own splits, and can put
    # images of the same subject in different splits.
    split_by_image: bool = False


# The UtVAA paper's 70/20/10 split, as one entry for each tenth of the images.
SPLIT_CYCLE = ("train",) * 7 + ("val",) * 2 + ("test",)
TOMATO_10_CLASSES = "plantvillage-tomato", "plantdoc-tomato"
# taiwan-tomato has six classes, three of which are not in TOMATO_10_CLASSES. taiwan-powdery-mildew is one of those
# three.
TOMATO_11_CLASSES = *TOMATO_10_CLASSES, "taiwan-powdery-mildew"
TOMATO_13_CLASSES = *TOMATO_10_CLASSES, "taiwan-tomato"
EXPERIMENTS = {
    "tiny-plantvillage": Experiment("utvaa-tiny", "paper-tomato", ("plantvillage-tomato",), 99.61),
    "tiny-plantvillage-by-image": Experiment(
        "utvaa-tiny", "tomato-lab", ("plantvillage-tomato",), 99.61, split_by_image=True
    ),
    "tiny-slif": Experiment("utvaa-tiny", "paper-tomato", ("slif-tomato",), 99.66),
    "tiny-cifar10": Experiment("utvaa-tiny", "paper-cifar10", ("cifar10",), 90.46),
    "medium-cifar10": Experiment("utvaa-medium", "paper-cifar10", ("cifar10",), 92.64),
    "large-cifar10": Experiment("utvaa-large", "paper-cifar10", ("cifar10",), 93.34),
    "tiny-cifar100": Experiment("utvaa-tiny", "paper-cifar100", ("cifar100",), 64.59),
    "medium-cifar100": Experiment("utvaa-medium", "paper-cifar100", ("cifar100",), 69.94),
    "large-cifar100": Experiment("utvaa-large", "paper-cifar100", ("cifar100",), 70.97),
    "large-no-coordinates": Experiment("utvaa-large", "paper-cifar100", ("cifar100",), 67.91, "coordinate-attention"),
    "large-no-affix": Experiment("utvaa-large", "paper-cifar100", ("cifar100",), 65.99, "affix"),
    "swift-10": Experiment("swift-lite-cvt", "paper-cvt", TOMATO_10_CLASSES, 99.45),
    "swift-11": Experiment("swift-lite-cvt", "paper-cvt", TOMATO_11_CLASSES, 96.45),
    "swift-13": Experiment("swift-lite-cvt", "paper-cvt", TOMATO_13_CLASSES, 93.51),
    "cvt-13": Experiment("cvt", "paper-cvt", TOMATO_13_CLASSES, 90.4),
}


def write_split_by_image(sources: list[str | Path], csv_path: Path) -> Path:
    """Write a seeded, stratified 70/20/10 split of all images in `sources` to `csv_path`, and return that path."""
    images = sorted(list_source_images(list(map(resolve_source, sources))), key=lambda image: image.path)
    random.Random(0).shuffle(images)
    images.sort(key=lambda image: image.label)
    csv_path.parent.mkdir(parents=True, exist_ok=True)
    with csv_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split"])
        writer.writerows((image.path, image.label, split) for image, split in zip(images, cycle(SPLIT_CYCLE)))
    return csv_path


def run_experiment(name: str, data_directory: Path, output_directory: Path, overrides: dict[str, Any]) -> list[str]:
    """Train or resume the experiment `name` with the recipe `overrides`, and return its float and int8 top-1."""
    experiment = EXPERIMENTS[name]
    sources = [
        dataset if dataset in PUBLIC_DATASETS and not (data_directory / dataset).exists() else data_directory / dataset
        for dataset in experiment.datasets
    ]
    if experiment.split_by_image:
        sources = [write_split_by_image(sources, output_directory / f"{name}.csv")]
    run = api.train(
        sources,
        out=output_directory / name,
        recipe=experiment.recipe,
        resume=True,
        model=experiment.model,
        without=experiment.without,
        **overrides,
    )
    return [f"{run.metrics[key]:.2%}" for key in ("float_top1", "int8_top1")]


def main(
    names: Annotated[list[str] | None, typer.Argument(metavar="[EXPERIMENT...]")] = None,
    data: Annotated[
        Path, typer.Option(metavar="DIR", help="Local datasets, which are used instead of downloads of the same name.")
    ] = Path("data"),
    out: Annotated[Path, typer.Option(metavar="DIR", help="The parent directory of the runs.")] = Path("runs/papers"),
    epochs: Annotated[int | None, typer.Option(metavar="N", help="Override the paper's epoch count.")] = None,
    size: Annotated[int | None, typer.Option(metavar="PIXELS", help="Override the paper's input size.")] = None,
) -> None:
    """Train each EXPERIMENT, and print its accuracy beside the paper's. Without an argument, list the experiments."""
    if invalid_names := [name for name in names or () if name not in EXPERIMENTS]:
        raise InputError(f"EXPERIMENT is {invalid_names[0]!r}, expected one of {', '.join(EXPERIMENTS)}.")
    overrides, rows = drop_unset_options(epochs=epochs, size=size), []
    for name in names or EXPERIMENTS:
        experiment = EXPERIMENTS[name]
        accuracies = run_experiment(name, data, out, overrides) if names else ["not run"] * 2
        rows.append([name, " + ".join(experiment.datasets), f"{experiment.paper_top1:.2f}%", *accuracies])
    print_table(["Experiment", "Data", "Paper", "Float", "int8"], rows, numeric_columns=range(2, 5))


if __name__ == "__main__":
    app = create_app(__doc__)
    app.command()(main)
    run_app(app)
