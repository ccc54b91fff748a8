"""Run directories whose model predicts the brightest color channel, so that every prediction is known in advance."""

import numpy as np
from PIL import Image

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.datasets.leakage_index import LeakageIndex
from firmware_gen.datasets.manifest import write_manifest
from firmware_gen.imaging.image_hash import hash_image_files
from firmware_gen.tasks.classification.thresholds import write_thresholds
from firmware_gen.tflite.graph import Graph, Operator, make_activation, make_int32_constant
from firmware_gen.tflite.metadata import ModelMetadata, write_metadata
from firmware_gen.tflite.writer import write_tflite
from qat.runs.directory import RunDirectory, RunSettings
from qat.runs.recipe import Recipe
from tests.support.color_classifier import COLOR_LABELS

# The split of the images 0.png, 1.png and so on, in each class.
DEFAULT_SPLITS = ("train", "train", "train", "val", "test", "test")


def write_noisy_color_images(root, count=6, seed=0):
    """Write `count` distinct images for each of COLOR_LABELS, in which that channel is the brightest. Return `root`."""
    rng = np.random.default_rng(seed)
    for channel, label in enumerate(COLOR_LABELS):
        (root / label).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(0, 120, (8, 8, 3), np.uint8)
            pixels[..., channel] += 130
            Image.fromarray(pixels).resize((32, 32), Image.Resampling.BILINEAR).save(root / label / f"{index}.png")
    return root


def write_color_run(
    directory,
    dataset,
    labels=COLOR_LABELS,
    splits=DEFAULT_SPLITS,
    shape=(1, 6, 4, 3),
    board=None,
    recipe=None,
    thresholds=None,
    **metadata,
):
    """Write a run whose class names for the red, green and blue channels are `labels`, and return `directory`."""
    image, means = make_activation("image", shape, 1 / 128, 0), make_activation("means", (1, 3), 1 / 128, 0)
    graph = Graph(image, [means], [Operator("MEAN", [image, make_int32_constant("axes", [1, 2])], [means])])
    write_metadata(graph, ModelMetadata(list(labels), **metadata))
    write_thresholds(graph, thresholds)
    run = RunDirectory(directory)
    run.write_settings(RunSettings(recipe or Recipe(size=32), (str(dataset),), None, {}, board=board))
    run.tflite.write_bytes(write_tflite(graph))
    images = [
        ImageRecord(path, path.parent.name, splits[int(path.stem)], dataset.name)
        for path in sorted(dataset.glob("*/*.png"))
    ]
    write_manifest(run.manifest, images)
    leakage_index = LeakageIndex()
    leakage_index.add_images(images, hash_image_files([image.path for image in images]))
    leakage_index.write(run.leakage_index)
    return directory
