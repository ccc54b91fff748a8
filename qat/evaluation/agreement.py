"""Compares an integer model's predictions with the float network's, on images that have no labels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from firmware_gen.deployment import IntegerModelRunner
from firmware_gen.imaging.preprocessing import Pixels
from firmware_gen.tasks.confidence_intervals import compute_wilson_interval
from firmware_gen.utils.arrays import Array

# An image is confident if the float network gives its top class more than this probability. On other images, two
# classes can be nearly tied, so that any rounding changes the prediction.
CONFIDENT_PROBABILITY = 0.5
# With fewer confident images than this, the agreement on all images decides whether the model is usable.
MIN_CONFIDENT_COUNT = 5


@dataclass(frozen=True)
class Agreement:
    labels: Sequence[str]
    paths: Sequence[Path]
    # Both are [images, classes].
    float_probabilities: Array
    int8_probabilities: Array
    # The class that the device reports for each image. Integer logits can be tied.
    int8_classes: Array

    @property
    def is_agreeing(self) -> Array:
        return np.asarray(self.float_probabilities.argmax(1) == self.int8_classes)

    @property
    def is_confident(self) -> Array:
        return np.asarray(self.float_probabilities.max(1) > CONFIDENT_PROBABILITY)

    def list_disagreeing_indices(self) -> list[int]:
        """Return the indices of the images whose predictions differ, in descending order of float probability."""
        order = np.argsort(-self.float_probabilities.max(1), kind="stable")
        return [int(index) for index in order[~self.is_agreeing[order]]]

    def find_problems(self, min_agreement: float) -> list[str]:
        """Return the reason why the integer model is unusable, if its agreement is below `min_agreement`."""
        has_confident_images = self.is_confident.sum() >= MIN_CONFIDENT_COUNT
        matches = self.is_agreeing[self.is_confident] if has_confident_images else self.is_agreeing
        if matches.mean() >= min_agreement:
            return []
        subject = "confident held-out images" if has_confident_images else "held-out images"
        return [
            f"The integer model agrees with float on {matches.sum():,} of {len(matches):,} {subject} "
            f"({matches.mean():.1%}), which is below {min_agreement:.1%}. Use more --bits or more images, or train "
            "with labeled images: `qat train --init` takes this run."
        ]

    def to_json(self) -> dict[str, Any]:
        confident_matches = self.is_agreeing[self.is_confident]
        return {
            "held_out_images": len(self.paths),
            "agreement": float(self.is_agreeing.mean()),
            "agreement_interval": _compute_interval(self.is_agreeing),
            "confident_images": len(confident_matches),
            "confident_agreement": float(confident_matches.mean()) if len(confident_matches) else None,
            "confident_agreement_interval": _compute_interval(confident_matches),
            "disagreements": list(map(self._describe_image, self.list_disagreeing_indices())),
        }

    def _describe_image(self, index: int) -> dict[str, Any]:
        float_class, int8_class = int(self.float_probabilities[index].argmax()), int(self.int8_classes[index])
        return {
            "image": str(self.paths[index]),
            "float_label": self.labels[float_class],
            "float_probability": float(self.float_probabilities[index, float_class]),
            "int8_label": self.labels[int8_class],
            "int8_probability": float(self.int8_probabilities[index, int8_class]),
        }


def run_integer_model(runner: IntegerModelRunner, images: Iterable[Pixels]) -> tuple[Array, Array]:
    """Return the class probabilities, as [images, classes], and the predicted class of each of `images`."""
    model = runner.model
    outputs = [model.split_outputs(runner.run(model.encode_pixels(pixels))) for pixels in images]
    probabilities = np.stack([model.postprocessor.compute_probabilities(output[0]) for output in outputs])
    return probabilities, np.array([model.postprocessor.predict_class(output).index for output in outputs])


def _compute_interval(matches: Array) -> list[float] | None:
    return list(compute_wilson_interval(int(matches.sum()), len(matches))) if len(matches) else None
