"""Prints a model's per-class thresholds, with the coverage and the precision that they give."""

from collections.abc import Mapping

from firmware_gen.tasks.classification.threshold_metrics import AcceptanceCounts, ThresholdMetrics
from firmware_gen.tasks.classification.thresholds import MIN_ACCEPTED_COUNT
from firmware_gen.utils.terminal import print_status, print_table

MAX_PRINTED_CLASSES = 40
WARNING_BY_STATUS = {
    "unreachable": "No threshold reaches that precision on val, so these classes are never accepted",
    "few_images": f"These classes have fewer than {MIN_ACCEPTED_COUNT} accepted val images, too few to confirm that "
    "precision",
}


def print_threshold_metrics(metrics_by_split: Mapping[str, ThresholdMetrics | None]) -> None:
    """Print a coverage and a precision column for each split whose metrics are not None."""
    splits = {name: metrics for name, metrics in metrics_by_split.items() if metrics}
    if not splits:
        return
    first = next(iter(splits.values()))
    print_status(f"Thresholds for a precision of {100 * first.thresholds.min_precision:g}%, selected on val:")
    rows = [
        [label, _format_fraction(first.get_threshold(index))]
        + [cell for metrics in splits.values() for cell in _format_counts(metrics.by_class[index])]
        for index, label in enumerate(first.labels if len(first.labels) <= MAX_PRINTED_CLASSES else ())
    ]
    rows.append(["all classes", "", *(cell for metrics in splits.values() for cell in _format_counts(metrics.overall))])
    headings = ["Predicted class", "Threshold"]
    headings += [f"{metric}, {name}" for name in splits for metric in ("Coverage", "Precision")]
    print_table(headings, rows, numeric_columns=range(1, len(headings)))
    for status, warning in WARNING_BY_STATUS.items():
        if labels := [
            label for index, label in enumerate(first.labels) if first.thresholds.get_status(index) == status
        ]:
            ellipsis = ", ..." if len(labels) > MAX_PRINTED_CLASSES else "."
            print_status(f"Warning: {warning}: {', '.join(labels[:MAX_PRINTED_CLASSES])}{ellipsis}")


def _format_counts(counts: AcceptanceCounts) -> tuple[str, str]:
    return _format_fraction(counts.coverage), _format_fraction(counts.precision)


def _format_fraction(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.2%}"
