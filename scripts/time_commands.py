"""Times each command and API call on small and large inputs, and prints a Markdown table.

PLANTVILLAGE is the plantvillage-tomato dataset, and MODELS is a directory of third-party .tflite files. Each
`yield_*_commands` function writes any other inputs that it needs, and yields the shell commands to time.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image

ONE_EPOCH_OPTIONS = "--epochs 1 --qat-epochs 0"
QUICK_RUN_COMMAND = "qat train --data 60-images --epochs 3 --size 64"
INVALID_COMMAND = "qat train --size 120"
# Upper limits on CPU time. The table shows whether each one is met.
TARGET_CPU_SECONDS = {QUICK_RUN_COMMAND: 15, INVALID_COMMAND: 1}


def write_images(root: Path, class_count: int, image_count: int, size: tuple[int, int]) -> None:
    """Write `image_count` JPEG files of smooth noise, distributed evenly over `class_count` class directories."""
    generator = np.random.default_rng(0)
    for index in range(image_count):
        (class_directory := root / f"class{index % class_count}").mkdir(parents=True, exist_ok=True)
        noise = Image.fromarray(generator.integers(0, 256, (8, 8, 3), np.uint8))
        noise.resize(size, Image.Resampling.BILINEAR).save(class_directory / f"{index}.jpg")


def yield_startup_commands() -> Iterator[str]:
    yield from ("qat --help", "firmware_gen --help")
    # These commands run twice: first with a cold cache, and then with a warm one.
    yield from ["firmware_gen boards --model tomato"] * 2
    yield from ["qat models"] * 2


def yield_dataset_commands() -> Iterator[str]:
    for image_count in (10_000, 100_000):
        write_images(Path(f"{image_count}-images"), 10, image_count, (32, 32))
        yield f"qat data {image_count}-images"


def yield_large_image_commands() -> Iterator[str]:
    write_images(Path("24-megapixels"), 2, 20, (6000, 4000))
    yield "qat data 24-megapixels"
    yield "qat predict tomato 24-megapixels/class0/0.jpg"


def yield_evaluation_commands() -> Iterator[str]:
    yield "qat predict tomato leaf.jpg"
    yield "qat eval tomato --data plantvillage"
    yield "qat eval tomato --data plantvillage --html report.html"
    yield "python -c \"from qat import api; list(api.predict('tomato', ['leaf.jpg'] * 1000))\""


def yield_training_commands() -> Iterator[str]:
    for class_count, image_count, size in ((2, 400, 32), (2, 4000, 32), (2, 400, 160), (1000, 5000, 32)):
        if not (dataset := Path(f"{class_count}-classes-{image_count}-images")).exists():
            write_images(dataset, class_count, image_count, (64, 64))
        yield f"qat train --data {dataset} --size {size} {ONE_EPOCH_OPTIONS}"
    yield "firmware_gen --board mps2-an500"
    yield "firmware_gen verify"


def yield_quick_run_commands() -> Iterator[str]:
    for class_directory in sorted(Path("plantvillage/train").iterdir())[:3]:
        (destination := Path("60-images", class_directory.name)).mkdir(parents=True)
        for path in sorted(class_directory.iterdir())[:20]:
            shutil.copy(path, destination)
    # The run is deterministic, so the second one finds its model's latency estimates in the cache.
    yield from [QUICK_RUN_COMMAND] * 2
    yield f"{QUICK_RUN_COMMAND} --no-report"
    yield INVALID_COMMAND


def yield_budget_commands() -> Iterator[str]:
    for image_count, max_latency_ms in ((40, 30), (400, 300)):
        write_images(dataset := Path(f"budget-{image_count}-images"), 2, image_count, (256, 256))
        budget_options = f"--board nucleo-f446re --max-latency-ms {max_latency_ms} --max-flash 200K"
        yield f"qat train --data {dataset} {budget_options} {ONE_EPOCH_OPTIONS}"


def yield_firmware_commands() -> Iterator[str]:
    for board in ("host", "rpi4", "pico", "nucleo-f446re"):
        yield f"firmware_gen --board {board} --model tomato"
    yield "firmware_gen run --input leaf.jpg"
    yield "firmware_gen profile"
    yield "firmware_gen verify --data plantvillage --limit 20"
    yield "python -c \"from firmware_gen import api; api.verify(api.generate('host', 'tomato'))\""
    for model in ("ad01_int8", "mcunet_vww_float_io"):
        yield f"firmware_gen --board mps2-an500 --model models/{model}.tflite"
        yield "firmware_gen verify"


def yield_other_board_commands() -> Iterator[str]:
    for board in ("portable", "rpi-armv7", "nicla-vision", "nucleo-h743zi"):
        for model in ("models/ad01_int8.tflite", "tomato"):
            yield f"firmware_gen --board {board} --model {model}"
        yield "firmware_gen verify"


@contextmanager
def serve_camera(resolution: str, frame_file: Path) -> Iterator[str]:
    """Run the host firmware as a TCP camera that repeats the YUV420 frame in `frame_file`, and yield its URL."""
    source = subprocess.Popen(f"while cat {frame_file}; do sleep 0.03; done", shell=True, stdout=subprocess.PIPE)
    options = "--raw", resolution, "yuv420", "--tcp", "0"
    with source, subprocess.Popen(["host/firmware", *options], stdin=source.stdout, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().split()[-1].decode()
        finally:
            server.kill()


def yield_camera_commands() -> Iterator[str]:
    yield "firmware_gen --board host --model tomato --out host"
    for width, height in ((256, 144), (640, 480), (1920, 1080)):
        resolution, image = f"{width}x{height}", Image.open("leaf.jpg").resize((width, height))
        luma, *chroma = image.convert("YCbCr").split()
        frame = luma.tobytes() + b"".join(plane.reduce(2).tobytes() for plane in chroma)
        (frame_file := Path(f"one-{resolution}.yuv")).write_bytes(frame)
        Path(f"100-of-{resolution}.yuv").write_bytes(100 * frame)
        np.save(f"{resolution}.npy", np.asarray(image))
        yield f"host/firmware --raw {resolution} yuv420 --json < 100-of-{resolution}.yuv"
        script = f"import model, numpy; frame = numpy.load('{resolution}.npy'); "
        script += "[model.classify(frame) for _ in range(100)]"
        yield f'PYTHONPATH=host/python python -c "{script}"'
        with serve_camera(resolution, frame_file) as url:
            yield f"firmware_gen capture --port {url} --label {resolution} --count 20 --interval 0"


COMMAND_GROUPS = {
    "startup": yield_startup_commands,
    "data": yield_dataset_commands,
    "large_images": yield_large_image_commands,
    "evaluation": yield_evaluation_commands,
    "training": yield_training_commands,
    "quick_runs": yield_quick_run_commands,
    "budgets": yield_budget_commands,
    "firmware": yield_firmware_commands,
    "other_boards": yield_other_board_commands,
    "cameras": yield_camera_commands,
}


def get_child_cpu_seconds() -> float:
    """Return the total CPU time of the child processes that have exited."""
    return os.times().children_user + os.times().children_system


def main(
    plantvillage: Path,
    models: Path,
    only: Annotated[
        list[str] | None, typer.Option(help=f"Time only this group: {', '.join(COMMAND_GROUPS)}. Can be repeated.")
    ] = None,
) -> None:
    link_targets = {"plantvillage": plantvillage.resolve(), "models": models.resolve()}
    link_targets["leaf.jpg"] = min(link_targets["plantvillage"].glob("test/*/*"))
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        os.environ["QAT_CACHE"] = "cache"
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        for name, target in link_targets.items():
            Path(name).symlink_to(target)
        print("| Command | Wall-clock seconds | CPU seconds | Target |\n|---|---:|---:|---|")
        for command in (command for name in only or COMMAND_GROUPS for command in COMMAND_GROUPS[name]()):
            start_time, start_cpu_seconds = time.perf_counter(), get_child_cpu_seconds()
            process = subprocess.run(command, shell=True, capture_output=True)
            seconds, cpu_seconds = time.perf_counter() - start_time, get_child_cpu_seconds() - start_cpu_seconds
            # A model that was trained for one epoch on noise may fail `verify`. The timing is still valid.
            if b"FAILED" not in process.stdout and command != INVALID_COMMAND:
                process.check_returncode()
            limit = TARGET_CPU_SECONDS.get(command)
            verdict = f"under {limit}: {'met' if cpu_seconds < limit else 'missed'}" if limit else ""
            print(f"| `{command}` | {seconds:.1f} | {cpu_seconds:.1f} | {verdict} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
