"""Prints evaluation results to the terminal."""

from firmware_gen.tasks.classification.baseline import BaselineComparison
from firmware_gen.tasks.classification.metrics import ClassMetrics
from firmware_gen.utils.terminal import print_status, print_table
from qat.evaluation.metrics import CorruptionMetrics, EvaluationMetrics, RunMetrics
from qat.evaluation.threshold_table import print_threshold_metrics
from qat.tasks.classification.metrics import SplitAccuracy

# The forms of the model that are compared with the exported integer model: the float model, the integer model before
# quantization-aware training, and the fake-quantized PyTorch model that Brevitas runs.
VARIANT_HEADINGS = {"float": "Float", "calibrated": "Calibrated only", "simulated": "Brevitas"}
MAX_PRINTED_CLASSES = 40


def print_evaluation_metrics(metrics: EvaluationMetrics) -> None:
    suffix = f", {metrics.split_name} split (not held out)" if metrics.is_held_out is False else ""
    _print_class_table(f"Integer model{suffix}", metrics.split.per_class)
    print_status()
    _print_accuracy_table(f"Top-1{suffix}", metrics.split.accuracy)
    _print_baseline_warning(metrics.split.baseline)
    if metrics.corruptions:
        _print_corruptions(metrics.corruptions)
    print_threshold_metrics({metrics.split_name: metrics.split.accuracy.thresholds})
    if metrics.split_warning:
        print_status(f"Warning: {metrics.split_warning}")


def print_run_metrics(metrics: RunMetrics) -> None:
    _print_accuracy_table("Test top-1", metrics.test.accuracy)
    # `metrics.problems` lists why the run failed, and `qat train` prints it separately. It already reports a model that
    # is no better than the majority-class baseline.
    if not metrics.problems:
        _print_baseline_warning(metrics.test.baseline)
    _print_corruptions(metrics.corruptions)
    print_status(
        f"Brevitas's simulation and the integer model predict the same class for {metrics.simulation_agreement:.2%} "
        f"of the {metrics.test.accuracy.overall.image_count:,} test images."
    )
    if metrics.untested_labels:
        labels = ", ".join(metrics.untested_labels)
        print_status(f"These classes have no test image, so their accuracy is unknown: {labels}.")


def _print_accuracy_table(title: str, split_accuracy: SplitAccuracy) -> None:
    """Print one row per data source, and a total if there are several sources."""
    overall, by_source = split_accuracy.overall, dict(split_accuracy.by_source)
    variant_names = [name for name in VARIANT_HEADINGS if name in overall.variant_top1]
    headings = [title, "Images", *(VARIANT_HEADINGS[name] for name in variant_names), "Integer model", "95% interval"]
    if overall.in_distribution_fraction is not None:
        headings.append("In distribution")
    rows = []
    for source, accuracy in (by_source | ({"all": overall} if len(by_source) > 1 else {})).items():
        top1_values = [*(accuracy.variant_top1[name] for name in variant_names), accuracy.int8_top1]
        interval = "{:.1%} to {:.1%}".format(*accuracy.int8_top1_interval)
        row = [source, f"{accuracy.image_count:,}", *(f"{top1:.2%}" for top1 in top1_values), interval]
        if accuracy.in_distribution_fraction is not None:
            row.append(f"{accuracy.in_distribution_fraction:.1%}")
        rows.append(row)
    print_table(headings, rows, numeric_columns=range(1, len(headings)))


def _print_baseline_warning(baseline: BaselineComparison) -> None:
    if not baseline.beats_baseline:
        print_status(f"{baseline.format_explanation()}.")


def _print_corruptions(metrics: CorruptionMetrics) -> None:
    results = ", ".join(f"{name.replace('_', ' ')} {top1:.1%}" for name, top1 in metrics.top1_by_corruption.items())
    print_status(
        f"Top-1 with camera corruptions: {results}. "
        f"Without them, the same {metrics.image_count:,} images score {metrics.clean_top1:.1%}."
    )


def _print_class_table(title: str, metrics: ClassMetrics) -> None:
    labels = list(metrics.by_label)
    if len(labels) > MAX_PRINTED_CLASSES:
        print_status(f"The {MAX_PRINTED_CLASSES} classes with the lowest F1:")
        labels = sorted(labels, key=lambda label: metrics.by_label[label].f1)[:MAX_PRINTED_CLASSES]
    entries = [
        *((label, str(metrics.image_counts[label]), metrics.by_label[label]) for label in labels),
        ("macro average", "", metrics.macro_average),
        ("weighted average", "", metrics.weighted_average),
    ]
    rows = [
        [name, image_count, *(f"{value:.2%}" for value in (scores.precision, scores.recall, scores.f1))]
        for name, image_count, scores in entries
    ]
    print_table([title, "Images", "Precision", "Recall", "F1"], rows, numeric_columns=range(1, 5))
