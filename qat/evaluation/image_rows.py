"""The per-image results of `qat eval` and `qat compare`, with their documented JSON keys and CSV columns."""

from typing import Any

from firmware_gen.datasets.image_record import ImageRecord
from qat.tasks.classification.metrics import ClassificationScores


def list_image_rows(scores: ClassificationScores, is_held_out: bool | None) -> list[dict[str, Any]]:
    """Return one row for each image of `scores`.

    Every row repeats `is_held_out`, so that it keeps its meaning when it is copied into another table.
    """
    float_classes = scores.variant_classes.get("float")
    return [
        {
            **describe_image(image),
            **describe_prediction(scores, index),
            "float_predicted_label": None if float_classes is None else scores.labels[float_classes[index]],
            "held_out": is_held_out,
        }
        for index, image in enumerate(scores.images)
    ]


def describe_image(image: ImageRecord) -> dict[str, Any]:
    return {"image": str(image.path), "source": image.source, "split": image.split, "label": image.label}


def describe_prediction(scores: ClassificationScores, index: int) -> dict[str, Any]:
    """Return the integer model's result for the image at `index`. The key "known" means in-distribution."""
    prediction = scores.predictions[index]
    return {
        "predicted_label": scores.labels[prediction.index],
        "probability": prediction.probability,
        "correct": bool(scores.is_correct[index]),
        "known": prediction.is_in_distribution,
        "accepted": prediction.is_accepted,
    }
