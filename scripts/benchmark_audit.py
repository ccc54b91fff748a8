"""Flips 5% of the labels of each dataset, runs `qat audit` on one core, and prints the results as a Markdown table.

The argument SETS is a directory with one subdirectory per dataset. The datasets are not modified. Options after -- are
passed to `qat audit`. The exit status is 1 if a target is missed.
"""

import csv
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.datasets.sources import list_source_images, resolve_source

FLIPPED_FRACTION, REVIEWED_FRACTION = 0.05, 0.15
MIN_MEAN_RECALL, MAX_SECONDS = 0.75, 20
HEADER = "| Dataset | Images | Flipped, in the first 15% | Flipped, marked | Marked, flipped | CPU seconds |"


def write_flipped_table(path: Path, images: Sequence[ImageRecord], seed: int) -> set[str]:
    """Write `images` to the CSV file `path` with some labels flipped at random, and return those images' paths."""
    generator, labels = random.Random(seed), {image.label for image in images}
    flipped_images = generator.sample(images, max(1, round(FLIPPED_FRACTION * len(images))))
    flipped_labels = {image: generator.choice(sorted(labels - {image.label})) for image in flipped_images}
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = [(image.path, flipped_labels.get(image, image.label), image.group) for image in images]
        csv.writer(file).writerows([("path", "label", "group"), *rows])
    return {str(image.path) for image in flipped_images}


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def benchmark_audit(images: Sequence[ImageRecord], seed: int, audit_options: list[str]) -> list[float]:
    """Return the values of one table row, for one random choice of flipped labels."""
    with tempfile.TemporaryDirectory() as directory:
        table_path, json_path = Path(directory, "labels.csv"), Path(directory, "audit.json")
        flipped_paths = write_flipped_table(table_path, images, seed)
        start_seconds = get_child_cpu_seconds()
        subprocess.run(
            [sys.executable, "-m", "qat", "audit", table_path, "--json", json_path, *audit_options],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        seconds, issues = get_child_cpu_seconds() - start_seconds, json.loads(json_path.read_bytes())["label_issues"]
    reviewed_paths = {issue["image"] for issue in issues[: int(REVIEWED_FRACTION * len(issues))]}
    marked_paths = {issue["image"] for issue in issues if issue["probably_wrong"]}
    recall, marked_recall = (
        len(flipped_paths & paths) / len(flipped_paths) for paths in (reviewed_paths, marked_paths)
    )
    return [recall, marked_recall, len(flipped_paths & marked_paths) / max(1, len(marked_paths)), seconds]


def print_mean_row(title: str, image_count: str, rows: list[list[float]]) -> list[float]:
    """Print the mean of each column of `rows`, and return the means."""
    *fractions, seconds = means = [statistics.mean(column) for column in zip(*rows, strict=True)]
    percentages = " | ".join(f"{fraction:.0%}" for fraction in fractions)
    print(f"| {title} | {image_count} | {percentages} | {seconds:.1f} |", flush=True)
    return means


def main(
    sets: Path,
    options: Annotated[list[str] | None, typer.Argument()] = None,
    seeds: Annotated[int, typer.Option(min=1, help="The number of random choices of flipped labels.")] = 3,
    split: Annotated[str | None, typer.Option(help="Audit only this split of each dataset.")] = None,
) -> None:
    rows = []
    print(HEADER)
    print("|---|" + "---:|" * 5)
    for dataset in sorted(sets.glob("*/")):
        images = [image for image in list_source_images([resolve_source(dataset)]) if split in (None, image.split)]
        seed_rows = [benchmark_audit(images, seed, options or []) for seed in range(seeds)]
        rows.append(print_mean_row(dataset.name, f"{len(images):,}", seed_rows))
    mean_recall, *_ = print_mean_row("Mean", "", rows)
    max_seconds = max(seconds for *_, seconds in rows)
    print(f"\nMean in the first 15%: {mean_recall:.0%} (target: at least {MIN_MEAN_RECALL:.0%}).")
    print(f"Slowest dataset: {max_seconds:.1f} s (target: under {MAX_SECONDS} s).")
    raise typer.Exit(0 if mean_recall >= MIN_MEAN_RECALL and max_seconds < MAX_SECONDS else 1)


if __name__ == "__main__":
    typer.run(main)
