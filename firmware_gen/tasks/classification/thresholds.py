"""Per-class probability thresholds: their selection on validation predictions, and their storage in a .tflite file."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from itertools import accumulate
from math import ceil
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from firmware_gen.storage.formats import decode_record, encode_record
from firmware_gen.tasks.classification.postprocessing import PROBABILITY_ONE, ClassPrediction
from firmware_gen.tflite.graph import Graph
from firmware_gen.utils.errors import InputError, format_validation_error

METADATA_KEY = "qat_thresholds"
# The threshold of a class that is never accepted. No probability reaches it.
UNREACHABLE_THRESHOLD = PROBABILITY_ONE + 1
# A threshold below `min_precision` must accept at least this many validation images. With fewer, their precision is
# weaker evidence than the calibrated probability.
MIN_ACCEPTED_COUNT = 5

type ThresholdStatus = Literal["reached", "few_images", "unreachable"]


@dataclass(frozen=True)
class ClassThresholds:
    """The thresholds of one model. The field names are the keys of the stored JSON object."""

    min_precision: Annotated[float, Field(gt=0, le=1)]
    # For each class, the lowest accepted fixed-point probability.
    thresholds: tuple[Annotated[int, Field(ge=0, le=UNREACHABLE_THRESHOLD, strict=True)], ...]
    # For each class, the number of validation images that its threshold accepts.
    val_accepted_counts: tuple[Annotated[int, Field(ge=0, strict=True)], ...]

    def get_status(self, class_index: int) -> ThresholdStatus:
        if self.thresholds[class_index] == UNREACHABLE_THRESHOLD:
            return "unreachable"
        return "reached" if self.val_accepted_counts[class_index] >= MIN_ACCEPTED_COUNT else "few_images"


def validate_min_precision(min_precision: float) -> None:
    if not 0 < min_precision <= 1:
        raise InputError(f"--min-precision must be above 0 and at most 1, such as 0.9 for 90%, not {min_precision:g}.")


def select_thresholds(
    predictions: Sequence[ClassPrediction], targets: Sequence[int], class_count: int, min_precision: float
) -> ClassThresholds:
    """Return, for each class, the lowest threshold at which its `predictions` have `min_precision`.

    `targets` holds the true class of each prediction. Out-of-distribution images are ignored, because they are rejected
    at any threshold.
    """
    validate_min_precision(min_precision)
    # The decimal value, so that exactly 9 of 10 meets 0.9 although the nearest float is greater.
    exact_precision = Fraction(str(min_precision))
    results_by_class: list[list[tuple[int, bool]]] = [[] for _ in range(class_count)]
    for prediction, target in zip(predictions, targets, strict=True):
        if prediction.fixed_point_probability is None:
            raise InputError("--min-precision needs probabilities, so the model's scores must be 8-bit integers.")
        if prediction.is_in_distribution is not False:
            results_by_class[prediction.index].append((prediction.fixed_point_probability, prediction.index == target))
    thresholds, counts = zip(
        *(_select_threshold(results, exact_precision) for results in results_by_class), strict=True
    )
    return ClassThresholds(float(min_precision), thresholds, counts)


def write_thresholds(graph: Graph, thresholds: ClassThresholds | None) -> None:
    """Store `thresholds` in the metadata of `graph`. None removes them."""
    graph.metadata.pop(METADATA_KEY, None)
    if thresholds:
        graph.metadata[METADATA_KEY] = encode_record(asdict(thresholds)).encode()


def read_thresholds(graph: Graph, class_count: int) -> ClassThresholds | None:
    """Return the thresholds of `graph`, or None. `class_count` is the number of classes that have a probability."""
    if METADATA_KEY not in graph.metadata:
        return None
    record = decode_record(graph.metadata[METADATA_KEY], "its list of thresholds")
    try:
        stored = TypeAdapter(ClassThresholds).validate_python(record)
    except ValidationError as error:
        raise InputError(f"its thresholds are not valid. {format_validation_error(error)}") from error
    if not 0 < class_count == len(stored.thresholds) == len(stored.val_accepted_counts):
        raise InputError(f"its thresholds do not match its {class_count:,} classes with 8-bit scores")
    return stored


def _select_threshold(results: list[tuple[int, bool]], min_precision: Fraction) -> tuple[int, int]:
    """Return one class's threshold and the number of `results` that it accepts.

    Each result is (fixed-point probability, is_correct). Precision is not monotonic in the threshold, so the candidates
    are tested in ascending order instead of by bisection.
    """
    results = sorted(results)
    probabilities = [probability for probability, _ in results]
    # Entry n is the number of correct results among the n most probable.
    correct_counts = [0, *accumulate(int(is_correct) for _, is_correct in reversed(results))]
    # If probabilities are calibrated, this threshold gives `min_precision` without any evidence from `results`.
    default_threshold = ceil(min_precision * PROBABILITY_ONE)
    for threshold in sorted({*probabilities, default_threshold}):
        accepted_count = len(results) - bisect_left(probabilities, threshold)
        has_evidence = accepted_count >= MIN_ACCEPTED_COUNT or threshold >= default_threshold
        if has_evidence and correct_counts[accepted_count] >= min_precision * accepted_count:
            return threshold, accepted_count
    return UNREACHABLE_THRESHOLD, 0
