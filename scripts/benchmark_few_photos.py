"""Trains on each of several small datasets, at 96 px on one core, and prints the results as a Markdown table.

The argument SETS is a directory with one subdirectory per dataset, each with train, val and test splits.
Options after -- are passed to `qat train`.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from firmware_gen.datasets.directories import walk_images
from firmware_gen.storage.files import read_record
from qat import api
from qat.data.augmentation.corruptions import CORRUPTIONS

HEADER = "| Dataset | Float top-1 | int8 top-1 | Worst corruption | In-distribution accepted | OOD rejected | Seconds |"


def benchmark_dataset(dataset: Path, other_datasets: list[Path], train_options: list[str]) -> list[float]:
    """Return the values of one table row. The test images of `other_datasets` serve as out-of-distribution inputs."""
    with tempfile.TemporaryDirectory() as run_directory:
        arguments = ["--data", str(dataset), "--size=96", "--out", run_directory, *train_options]
        start_time = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "qat", "train", *arguments],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        seconds, metrics = time.perf_counter() - start_time, read_record(Path(run_directory) / "metrics.json")
        outliers = [path for other_dataset in other_datasets for path in walk_images(other_dataset / "test")]
        rejection_rate = statistics.mean(not prediction.known for prediction in api.predict(run_directory, outliers))
    # metrics["camera"] has the top-1 accuracy under each simulated camera corruption, such as blur or noise.
    # metrics["known"] is the fraction of test images that are accepted as in-distribution.
    worst_corruption_top1 = min(metrics["camera"][name] for name in CORRUPTIONS)
    fractions = metrics["float_top1"], metrics["int8_top1"], worst_corruption_top1, metrics["known"], rejection_rate
    return [*(100 * fraction for fraction in fractions), seconds]


def print_row(title: str, values: list[float]) -> None:
    *percentages, seconds = values
    print(f"| {title} | {' | '.join(f'{percentage:.1f}%' for percentage in percentages)} | {seconds:.0f} |", flush=True)


def main(sets: Path, options: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    datasets, rows = sorted(sets.glob("*/")), []
    print(HEADER)
    print("|---|" + "---:|" * 6)
    for dataset in datasets:
        rows.append(benchmark_dataset(dataset, [path for path in datasets if path != dataset], options or []))
        print_row(dataset.name, rows[-1])
    print_row("Mean", [statistics.mean(column) for column in zip(*rows, strict=True)])


if __name__ == "__main__":
    typer.run(main)
