"""Replaces the shipped pretrained backbone, which is named `general`.

It also stores the new backbone's features for a sample of generic images. Training uses those features as
out-of-distribution examples.
"""

import random
import shutil
from dataclasses import replace
from pathlib import Path

import torch
import typer

from firmware_gen.datasets.directories import walk_images
from firmware_gen.imaging.preprocessing import preprocess_image
from qat.runs.directory import BackboneDirectory
from qat.runs.init_checkpoint import DEFAULT_BACKBONE, find_init_checkpoint
from qat.runs.weights import save_tensors
from qat.tasks.classification.outlier_features import OUTLIER_FEATURES_PATH, ReferenceBackbone

IMAGES_PER_DIRECTORY = 256
BATCH_SIZE = 64


def main(backbone: Path, outlier_directories: list[Path]) -> None:
    """BACKBONE is a finished `qat pretrain` run. Each of OUTLIER_DIRECTORIES contributes 256 random generic images."""
    source, shipped = find_init_checkpoint(backbone), BackboneDirectory(DEFAULT_BACKBONE)
    # Absolute paths are specific to this computer, so only their last components are stored.
    shipped.write_settings(replace(source.settings, data=tuple(Path(path).name for path in source.settings.data)))
    shutil.copyfile(source.float_weights, shipped.float_weights)
    reference, generator = ReferenceBackbone(torch.device("cpu")), random.Random(0)
    paths = [
        path
        for directory in outlier_directories
        for path in generator.sample(list(walk_images(directory)), IMAGES_PER_DIRECTORY)
    ]
    images = torch.stack([torch.tensor(preprocess_image(path, reference.input_spec)) for path in paths])
    features = torch.cat([reference.extract_features(batch) for batch in torch.split(images, BATCH_SIZE)])
    save_tensors(OUTLIER_FEATURES_PATH, {"features": features.half()}, {})
    print(f"Replaced the shipped backbone. Update {shipped.directory / 'README.md'}.")


if __name__ == "__main__":
    typer.run(main)
