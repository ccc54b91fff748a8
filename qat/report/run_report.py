"""Collects the data for a run's HTML report, and renders run.html.j2."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from firmware_gen.deployment import (
    compare_boards,
    describe_front_end,
    estimate_min_memory,
    format_milliseconds,
    read_source_run,
)
from firmware_gen.imaging.preprocessing import Pixels
from firmware_gen.model.model import Model
from firmware_gen.report.html import MAX_THUMBNAILS, encode_thumbnail_url, write_html_report
from firmware_gen.storage.files import read_record
from firmware_gen.utils.terminal import track_progress
from qat.data.augmentation.corruptions import CORRUPTIONS
from qat.data.batches import split_into_batches
from qat.quantization.network import QuantizedNetwork
from qat.report import charts, diagnostics
from qat.runs.directory import RunDirectory
from qat.runs.weights import load_tensors
from qat.tasks.classification.metrics import ClassificationScores

MAX_TSNE_IMAGES, MAX_GRAD_CAM_IMAGES, MAX_SQNR_IMAGES = 500, 12, 4

# Returns the pixels of the evaluated image with the given index.
ImageReader = Callable[[int], Pixels]


@dataclass(frozen=True)
class _Thumbnail:
    url: str
    name: str
    label: str
    # Set only for a misclassified image.
    prediction: str | None


@dataclass(frozen=True)
class _NetworkDiagnostics:
    """The parts of the report that require the float network."""

    parameter_count: int
    tsne_image_count: int
    tsne_chart: str | None
    # Pairs of class name and hex color.
    tsne_legend: list[tuple[str, str]]
    grad_cam_thumbnails: list[_Thumbnail]
    sqnr_image_count: int
    sqnr_by_layer: dict[str, float]
    sqnr_chart: str


def write_run_report(
    path: Path,
    title: str,
    model: Model,
    scores: ClassificationScores,
    metrics: dict[str, Any],
    read_image: ImageReader,
    run: RunDirectory | None,
    network: nn.Module | None,
    quantized_network: QuantizedNetwork | None = None,
) -> None:
    """Write the report of `model` to `path`. `metrics` has the keys of `qat eval --json`.

    If `run` is None, the report omits the training curves and the flash and latency budget. If the float `network` is
    None, it omits Grad-CAM, t-SNE and the chart of each layer's signal-to-quantization-noise ratio (SQNR).
    `quantized_network` was built from `network`. If it is None, `network` is traced again.
    """
    min_memory = estimate_min_memory(model)
    misclassified_indices = np.flatnonzero(scores.predicted_classes != scores.targets).tolist()
    misclassified_indices.sort(key=lambda index: -scores.top_probabilities[index])
    network_diagnostics = None
    if network is not None:
        network = network.cpu().eval()
        quantized_network = quantized_network or QuantizedNetwork(network, model.require_pixel_input().spec, bits=8)
        network_diagnostics = _compute_diagnostics(network, quantized_network.cpu(), model, scores, read_image)
    write_html_report(
        path,
        Path(__file__).with_name("run.html.j2"),
        title=title,
        recipe=run and run.settings.recipe,
        metrics=metrics,
        corruption_titles={key: corruption_title for key, (corruption_title, _) in CORRUPTIONS.items()},
        coverage_chart=_plot_coverage(scores),
        threshold_metrics=_collect_threshold_metrics(run, metrics),
        tflite_bytes=len(model.content),
        min_memory=min_memory,
        budget=run and _get_budget(run, metrics),
        describe_front_end=describe_front_end,
        boards=compare_boards(model, min_memory),
        format_milliseconds=format_milliseconds,
        error_thumbnails=[
            _create_thumbnail(scores, index, read_image(index)) for index in misclassified_indices[:MAX_THUMBNAILS]
        ],
        error_count=len(misclassified_indices),
        training_chart=run and _plot_histories(run),
        diagnostics=network_diagnostics,
    )


def _collect_threshold_metrics(run: RunDirectory | None, metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the metrics of the per-class thresholds on val, and on the evaluated split. Each may be None."""
    run_metrics = read_record(run.metrics) if "val" not in metrics and run and run.metrics.exists() else metrics
    val_metrics = run_metrics.get("val") or {}
    return {"val": val_metrics.get("thresholds"), metrics.get("split", "test"): metrics.get("thresholds")}


def _get_budget(run: RunDirectory, metrics: dict[str, Any]) -> dict[str, Any] | None:
    """Return the run's flash and latency limits and any measured values, or None if the run has no limits."""
    if not (budget := read_source_run(run).budget):
        return None
    if "budget" not in metrics and run.metrics.exists():
        metrics = read_record(run.metrics)
    return budget.model_dump() | dict(metrics.get("budget", {}))


def _create_thumbnail(scores: ClassificationScores, index: int, pixels: Pixels) -> _Thumbnail:
    image, predicted_class = scores.images[index], scores.predicted_classes[index]
    prediction = None
    if predicted_class != scores.targets[index]:
        prediction = f"{scores.labels[predicted_class]} ({scores.top_probabilities[index]:.0%})"
    return _Thumbnail(encode_thumbnail_url(pixels), image.path.name, image.label, prediction)


def _plot_coverage(scores: ClassificationScores) -> str:
    """Plot precision against coverage, with each distinct top-1 probability as a threshold.

    Coverage is the fraction of images that are in-distribution according to the model and that reach the threshold.
    """
    points = map(scores.compute_coverage, np.unique(scores.top_probabilities).tolist())
    return charts.plot_precision_coverage(
        [(point.accepted_fraction, point.precision) for point in points if point.precision is not None]
    )


def _plot_histories(run: RunDirectory) -> str | None:
    """Plot the training curves of each phase (float, QAT) that ran at least one epoch. Return None if none did."""
    weight_paths = {"float": run.float_weights, "qat": run.quantized_weights}
    histories = {phase: load_tensors(path)[1]["history"] for phase, path in weight_paths.items() if path.exists()}
    trained_histories = {phase: history for phase, history in histories.items() if len(history) > 1}
    return charts.plot_training_curves(trained_histories) if trained_histories else None


def _compute_diagnostics(
    network: nn.Module,
    quantized_network: QuantizedNetwork,
    model: Model,
    scores: ClassificationScores,
    read_image: ImageReader,
) -> _NetworkDiagnostics:
    sample_indices = np.random.default_rng(0).permutation(len(scores.images))[:MAX_TSNE_IMAGES].tolist()
    batches = split_into_batches(torch.tensor(sample_indices), model.require_pixel_input().spec)
    features = np.concatenate(
        [
            diagnostics.extract_features(network, list(map(read_image, batch.tolist())))
            for batch in track_progress(batches, "Writing the report")
        ]
    )
    targets = scores.targets[sample_indices]
    is_correct = scores.predicted_classes[sample_indices] == targets
    example_by_class = dict(
        zip(targets[is_correct].tolist(), np.array(sample_indices)[is_correct].tolist(), strict=True)
    )
    grad_cam_thumbnails = []
    for class_index, sample_index in sorted(example_by_class.items())[:MAX_GRAD_CAM_IMAGES]:
        pixels = read_image(sample_index)
        heatmap = diagnostics.compute_grad_cam(network, pixels, class_index)
        grad_cam_thumbnails.append(_create_thumbnail(scores, sample_index, charts.overlay_heatmap(pixels, heatmap)))
    sqnr_indices = sample_indices[:MAX_SQNR_IMAGES]
    sqnr_by_layer = diagnostics.compute_layer_sqnr(quantized_network, model, map(read_image, sqnr_indices))
    return _NetworkDiagnostics(
        parameter_count=sum(parameter.numel() for parameter in network.parameters()),
        tsne_image_count=len(sample_indices),
        tsne_chart=charts.plot_tsne(features, targets, ~is_correct),
        tsne_legend=[(scores.labels[index], charts.get_class_color(index)) for index in np.unique(targets).tolist()],
        grad_cam_thumbnails=grad_cam_thumbnails,
        sqnr_image_count=len(sqnr_indices),
        sqnr_by_layer=sqnr_by_layer,
        sqnr_chart=charts.plot_layer_sqnr(list(sqnr_by_layer.values())),
    )
