"""Runs `qat quantize` on timm networks with 200 images, and prints their agreement with float as a Markdown table.

CALIBRATION and EVALUATION are directories of different ImageNet images. Labels are not used. The float predictions come
from timm's own model, so the import is checked too. The target for mobilenetv3_small_100 is 90% agreement on the images
where float gives its class over 0.5, in under 60 CPU-seconds on one core.
"""

import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import timm
import torch
import typer

from firmware_gen.datasets.directories import walk_images
from firmware_gen.deployment import IntegerModelRunner
from firmware_gen.model.model import Model
from qat.evaluation.agreement import Agreement, run_integer_model
from qat.runs.directory import RunDirectory

CALIBRATION_IMAGE_COUNT = 200
DEFAULT_NETWORKS = ["timm/mobilenetv3_small_100.lamb_in1k", "timm/mobilenetv3_small_050.lamb_in1k"]


def sample_images(directory: Path, image_count: int) -> list[Path]:
    return random.Random(0).sample(sorted(walk_images(directory)), image_count)


def time_quantization(network: str, image_paths: list[Path], run: RunDirectory, bits: int) -> float:
    """Run `qat quantize` on one thread, and return the CPU seconds of that process and its children."""
    with tempfile.TemporaryDirectory() as image_directory:
        for index, path in enumerate(image_paths):
            shutil.copyfile(path, Path(image_directory) / f"{index}{path.suffix}")
        options = [f"--calibration={image_directory}", f"--out={run.directory}", f"--bits={bits}", "--min-agreement=0"]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(
            [sys.executable, "-m", "qat", "quantize", network, *options],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=sys.stderr,
            check=True,
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@torch.no_grad()
def measure_agreement(network: str, run: RunDirectory, image_paths: list[Path]) -> Agreement:
    model = Model.load(run.tflite)
    float_network: Any = timm.create_model(f"hf-hub:{network}", pretrained=True).eval()
    mean, std = (torch.tensor(float_network.pretrained_cfg[key]) for key in ("mean", "std"))
    images = list(map(model.load_image, image_paths))
    batches = torch.split(torch.from_numpy(np.stack(images)), 8)
    logits = torch.cat([float_network(((batch / 255 - mean) / std).permute(0, 3, 1, 2)) for batch in batches])
    int8_predictions = run_integer_model(IntegerModelRunner(model, len(images)), images)
    return Agreement(model.labels or [], image_paths, logits.softmax(1).numpy(), *int8_predictions)


def main(
    calibration: Path,
    evaluation: Path,
    network: Annotated[list[str] | None, typer.Option(help="A timm network on the Hub. Repeat for several.")] = None,
    image_count: Annotated[int, typer.Option(help="The number of images to take from EVALUATION.")] = 1000,
    bits: int = 8,
) -> None:
    print("| Network | Confident images | Agreement on those | Agreement on all | CPU seconds |")
    print("|---|" + "---:|" * 4)
    for name in network or DEFAULT_NETWORKS:
        with tempfile.TemporaryDirectory() as directory:
            run = RunDirectory(Path(directory) / "run")
            seconds = time_quantization(name, sample_images(calibration, CALIBRATION_IMAGE_COUNT), run, bits)
            metrics = measure_agreement(name, run, sample_images(evaluation, image_count)).to_json()
        print(
            f"| `{name}` | {metrics['confident_images']:,} of {image_count:,} | {metrics['confident_agreement']:.1%} "
            f"| {metrics['agreement']:.1%} | {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
