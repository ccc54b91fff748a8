"""The accuracy check of `firmware_gen verify`.

It compares the device's top-1 accuracy with the float model, the majority-class baseline and --min-accuracy. The drop
is the float model's top-1 accuracy minus the device's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from firmware_gen.backends.native.host_engine import IntegerModelRunner
from firmware_gen.harness.limits import Check, Limits
from firmware_gen.harness.samples import Sample
from firmware_gen.model.float_model import FloatModel
from firmware_gen.model.model import Model
from firmware_gen.tasks.classification.metrics import ClassificationMetrics
from firmware_gen.tasks.classification.postprocessing import ClassPrediction
from firmware_gen.tasks.classification.task import ClassificationTask
from firmware_gen.tasks.classification.threshold_metrics import ThresholdMetrics
from firmware_gen.tasks.confidence_intervals import AccuracyDrop, compute_accuracy_drop
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.terminal import track_progress
from firmware_gen.utils.threads import map_in_threads

# Keeps floating-point error from failing a result that is exactly at its limit.
EPSILON = 1e-9


@dataclass(frozen=True)
class Top1Predictions:
    """The true class of one sample, and the classes that the float model and the device predicted."""

    true_class: int | None
    float_class: int | None
    device_class: int
    # The sample's name, which for an image is its path.
    name: str = ""
    # The integer model's accepted flag.
    is_accepted: bool = True


@dataclass(frozen=True)
class AccuracyMetrics:
    device: ClassificationMetrics
    # Both are None without a float model.
    float_top1: float | None = None
    drop: AccuracyDrop | None = None


def predict_on_host(model: Model, float_model: FloatModel | None, samples: Sequence[Sample]) -> list[Top1Predictions]:
    """Classify `samples` by running the integer model on the host. A bit-exact device gives the same predictions."""

    def load_sample(sample: Sample) -> tuple[Array, int | None]:
        input_values, _ = sample.load(model)
        return input_values, float_model.predict_class(input_values) if float_model else None

    runner = IntegerModelRunner(model, len(samples))
    loaded = track_progress(map_in_threads(load_sample, samples), "Scoring the remaining images", len(samples))
    predictions = []
    for sample, (input_values, float_class) in zip(samples, loaded, strict=True):
        result = model.postprocess(runner.run(input_values))
        predictions.append(
            Top1Predictions(sample.true_class, float_class, result.index, sample.name, result.is_accepted)
        )
    return predictions


def compute_threshold_metrics(model: Model, predictions: Sequence[Top1Predictions]) -> ThresholdMetrics | None:
    """Return the coverage and precision of `predictions`, or None without thresholds or without labeled samples."""
    if not (model.thresholds and model.labels and predictions) or predictions[0].true_class is None:
        return None
    targets = np.array([prediction.true_class for prediction in predictions])
    predicted = np.array([prediction.device_class for prediction in predictions])
    is_accepted = np.array([prediction.is_accepted for prediction in predictions])
    return ThresholdMetrics.from_predictions(model.labels, model.thresholds, targets, predicted, is_accepted)


def compute_accuracy_metrics(
    task: ClassificationTask, predictions: Sequence[Top1Predictions]
) -> AccuracyMetrics | None:
    """Return the accuracy of `predictions`, or None if there are none or the samples are unlabeled."""
    if not predictions or predictions[0].true_class is None:
        return None
    targets = np.array([prediction.true_class for prediction in predictions])
    device_metrics = task.compute_metrics(
        targets, [ClassPrediction(prediction.device_class) for prediction in predictions]
    )
    if predictions[0].float_class is None:
        return AccuracyMetrics(device_metrics)
    float_correct = [bool(prediction.float_class == prediction.true_class) for prediction in predictions]
    drop = compute_accuracy_drop(float_correct, device_metrics.is_correct.tolist())
    return AccuracyMetrics(device_metrics, sum(float_correct) / len(predictions), drop)


def check_accuracy(metrics: AccuracyMetrics, limits: Limits) -> Check:
    """Fail if the drop is too large, top-1 is below the minimum, or the model does not beat the baseline."""
    device, baseline = metrics.device, metrics.device.baseline
    summary = f"device top-1 {device.top1:.2%} on {device.image_count:,} images"
    drop_passed, minimum_passed = None, None
    if metrics.drop is None:
        sentences = [f"{summary}; the drop was not checked, because there is no float.onnx (--float-model)"]
    else:
        drop_passed, drop_detail = _check_drop(metrics.drop, device.image_count, limits.max_drop_points)
        sentences = [f"{summary}, float {metrics.float_top1:.2%}; {drop_detail}"]
    if (min_percent := limits.min_accuracy_percent) is not None:
        minimum_passed = 100 * device.top1 >= min_percent - EPSILON
        sentences.append(f"Top-1 {'meets' if minimum_passed else 'is under'} --min-accuracy, {min_percent:g}%")
    detail = ". ".join([*sentences, baseline.format_explanation()])
    if False in (drop_passed, minimum_passed, baseline.beats_baseline):
        return Check("accuracy", False, detail)
    # Without --min-accuracy, the result is inconclusive (None) unless both the drop and the baseline comparison passed.
    return Check("accuracy", minimum_passed or (drop_passed and baseline.beats_baseline), detail)


def _check_drop(drop: AccuracyDrop, image_count: int, max_drop_points: float) -> tuple[bool, str]:
    """Return (passed, explanation). The limit is `max_drop_points` percentage points, plus a tolerance of one image."""
    excess_image_count = (drop.value - max_drop_points / 100) * image_count
    passed = excess_image_count <= 1 + EPSILON
    limit_text = f"--max-drop {max_drop_points:g}"
    if excess_image_count > EPSILON:
        limit_text += f" plus a tolerance of one image, {max_drop_points + 100 / image_count:.2f} points in total"
    interval_text = f"95% interval {100 * drop.lower_bound:.2f} to {100 * drop.upper_bound:.2f}"
    return (
        passed,
        f"drop {100 * drop.value:.2f} points ({interval_text}), {'within' if passed else 'over'} {limit_text}",
    )
