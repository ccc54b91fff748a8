"""Runs an exported model on labeled images, with and without camera corruptions."""

from collections.abc import Callable, Sequence

import numpy as np

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.deployment import IntegerModelRunner
from firmware_gen.imaging.preprocessing import Pixels
from firmware_gen.model.float_model import FloatModel
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.terminal import track_progress
from firmware_gen.utils.threads import map_in_threads
from qat.data.augmentation.corruptions import CORRUPTIONS, apply_corruptions
from qat.evaluation.metrics import CorruptionMetrics
from qat.tasks.classification.metrics import ClassificationScores

MAX_CORRUPTION_IMAGE_COUNT = 600


def score_images(
    runner: IntegerModelRunner, float_model: FloatModel | None, images: Sequence[ImageRecord]
) -> ClassificationScores:
    """Run the integer model, and `float_model` if there is one, on the files of `images`."""
    model, float_classes, outputs = runner.model, [], []

    def load_and_run_float_model(image: ImageRecord) -> tuple[Array, int]:
        input_values = model.encode_pixels(model.load_image(image.path, use_cache=True))
        return input_values, float_model.predict_class(input_values) if float_model else -1

    # `encode_targets` is called only to reject, before any image is loaded, a label that is not a class of the model.
    model.encode_targets(images)
    model.select_bit_depth(images)
    results = track_progress(map_in_threads(load_and_run_float_model, images), "Evaluating", len(images))
    for input_values, float_class in results:
        outputs.append(runner.run(input_values))
        float_classes.append(float_class)
    variant_classes = {"float": np.array(float_classes)} if float_model else {}
    return ClassificationScores.from_outputs(model, images, outputs, variant_classes)


def evaluate_corruptions(
    runner: IntegerModelRunner, scores: ClassificationScores, read_image: Callable[[int], Pixels]
) -> CorruptionMetrics:
    """Return the top-1 accuracy under each corruption, on a fixed random sample of the images in `scores`.

    `read_image` returns the preprocessed image at an index of `scores.images`.
    """
    model = runner.model
    sample_indices = np.random.default_rng(0).permutation(len(scores.images))[:MAX_CORRUPTION_IMAGE_COUNT]

    def create_corrupted_inputs(index: int) -> list[Array]:
        pixels, rng = read_image(index), np.random.default_rng(index)
        return list(map(model.encode_pixels, apply_corruptions(pixels, model.require_pixel_input().spec, rng)))

    inputs_by_image = track_progress(
        map_in_threads(create_corrupted_inputs, sample_indices.tolist()), "Testing corruptions", len(sample_indices)
    )
    # [images, corruptions]
    predicted_classes = np.array(
        [[model.postprocess(runner.run(values)).index for values in inputs] for inputs in inputs_by_image]
    )
    corrupted_top1 = (predicted_classes == scores.targets[sample_indices, None]).mean(0).tolist()
    clean_top1 = float(scores.is_correct[sample_indices].mean())
    return CorruptionMetrics(len(sample_indices), clean_top1, dict(zip(CORRUPTIONS, corrupted_top1, strict=True)))
