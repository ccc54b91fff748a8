"""Fine-tunes the shipped model `tomato`, and evaluates the result on held-out images.

Training uses 50 images per class, both for the model's existing classes and for new classes.
"""

import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import typer

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.datasets.layouts import list_directory_images

IMAGES_PER_CLASS = 50


def link_images(images: list[ImageRecord], class_directory: Path) -> None:
    class_directory.mkdir(parents=True)
    for index, image in enumerate(images):
        (class_directory / f"{index}{image.path.suffix}").symlink_to(image.path)


def main(plantvillage: Path, new_classes: Path) -> None:
    """PLANTVILLAGE has train and test splits of the existing classes. The images in NEW_CLASSES are split at random."""
    existing_images = list_directory_images(plantvillage.resolve())
    existing_labels = {image.label for image in existing_images}
    new_images = [image for image in list_directory_images(new_classes.resolve()) if image.label not in existing_labels]
    images_by_label = defaultdict(list)
    for image in existing_images + new_images:
        images_by_label[image.label].append(image)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        for label, images in images_by_label.items():
            random.Random(0).shuffle(images)
            train_images = [image for image in images if image.split in ("train", None)][:IMAGES_PER_CLASS]
            test_images = [image for image in images if image.split in ("test", None) and image not in train_images]
            link_images(train_images, root / "tuning" / label)
            link_images(test_images, root / "all" / label)
            link_images([] if images[0].split else test_images, root / "new" / label)
        qat_command, start_time = [sys.executable, "-m", "qat"], time.perf_counter()
        train_arguments = "train", "--init", "tomato", "--data", "tuning", "--out", "run"
        subprocess.run([*qat_command, *train_arguments], cwd=root, check=True)
        print(f"\nFine-tuning took {time.perf_counter() - start_time:.0f} s.", flush=True)
        for test_set in ("all", "new"):
            subprocess.run([*qat_command, "eval", "run", "--data", test_set], cwd=root, check=True)


if __name__ == "__main__":
    typer.run(main)
