"""Plots the charts of the HTML training report as PNG data URLs.

Class names are never drawn into a chart, because matplotlib's fonts do not cover every writing system.
"""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from firmware_gen.imaging.preprocessing import Pixels, resize_image
from firmware_gen.report.html import encode_data_url
from firmware_gen.utils.arrays import Array

STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
MIN_TSNE_POINTS = 5
HEATMAP_OPACITY = 0.55


def get_class_color(class_index: int) -> str:
    """Return a hex color: tab20's ten dark colors for classes 0 to 9, and its light colors for 10 to 19."""
    return to_hex(matplotlib.colormaps["tab20"](class_index % 10 * 2 + class_index // 10 % 2))


@matplotlib.rc_context(STYLE)
def plot_training_curves(histories: dict[str, list[dict[str, Any]]]) -> str:
    """Plot the loss and accuracy per epoch.

    Each training phase (float, then QAT) has its own column, because the phases' losses are not comparable.
    """
    figure = Figure((10.5, 4), layout="constrained")
    axes = figure.subplots(2, len(histories), sharex="col", squeeze=False, width_ratios=[3, 1][: len(histories)])
    for (loss_axes, accuracy_axes), (phase_name, history) in zip(axes.T, histories.items(), strict=True):
        # Epoch 0 of the float phase evaluates the untrained network, whose loss would dominate the axis.
        epochs = history[1:] if phase_name == "float" else history
        epoch_numbers = [epoch["number"] for epoch in epochs]
        for key in ("train_loss", "val_loss"):
            losses = np.array([epoch[key] for epoch in epochs], float)
            loss_axes.plot(epoch_numbers, losses, ".-", label=key.replace("_", " "))
        accuracy_axes.plot(epoch_numbers, [100 * epoch["val_top1"] for epoch in epochs], ".-", color="C1")
        accuracy_axes.set(xlabel=f"{phase_name} epoch", ylabel="val top-1, %")
        accuracy_axes.locator_params(axis="x", integer=True)
        loss_axes.legend(frameon=False)
    return _encode_figure(figure)


@matplotlib.rc_context(STYLE)
def plot_layer_sqnr(sqnr_db: Sequence[float]) -> str:
    figure = Figure((10.5, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.bar(range(1, len(sqnr_db) + 1), sqnr_db, color="#2f6fb5")
    axes.set(xlabel="convolution or linear layer", ylabel="SQNR, dB", xmargin=0.01)
    return _encode_figure(figure)


@matplotlib.rc_context(STYLE)
def plot_precision_coverage(points: Sequence[tuple[float, float]]) -> str:
    """Plot `points`, which has one (coverage, precision) pair of fractions for each confidence threshold.

    Coverage is the fraction of predictions that are accepted, and precision is the accuracy of those predictions.
    """
    figure = Figure((10.5, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.plot([100 * coverage for coverage, _ in points], [100 * precision for _, precision in points], ".-", ms=3)
    axes.set(xlabel="coverage, %", ylabel="precision, %", xlim=(0, 101))
    return _encode_figure(figure)


def plot_tsne(features: Array, targets: Array, is_misclassified: Array) -> str | None:
    """Plot the t-SNE embedding of `features` [images, features], or return None if they are too few or constant."""
    if len(features) < MIN_TSNE_POINTS or features.shape[1] < 2 or not features.std(0).any():
        return None
    points = TSNE(perplexity=min(30, (len(features) - 1) / 3), max_iter=500, random_state=0).fit_transform(features)
    figure = Figure((10.5, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.scatter(points[:, 0], points[:, 1], s=16, c=list(map(get_class_color, targets.tolist())), linewidths=0)
    misclassified = points[is_misclassified]
    axes.scatter(misclassified[:, 0], misclassified[:, 1], s=60, facecolors="none", edgecolors="black", linewidths=0.8)
    axes.set_axis_off()
    return _encode_figure(figure)


def overlay_heatmap(pixels: Pixels, heatmap: Array) -> Pixels:
    """Return `pixels` blended with `heatmap`, a 2D array of values in 0..1 that is resized to the image."""
    intensity = resize_image((255 * heatmap[:, :, None]).astype(np.uint8), *pixels.shape[:2])
    colors = matplotlib.colormaps["turbo"](intensity[:, :, 0], bytes=True)[:, :, :3]
    # The opacity grows linearly from 0.4 * HEATMAP_OPACITY at intensity 0 to HEATMAP_OPACITY at intensity 255.
    return np.asarray(pixels + (colors - pixels.astype(float)) * HEATMAP_OPACITY * (0.4 + intensity / 425), np.uint8)


def _encode_figure(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=130)
    return encode_data_url(file.getvalue(), "png")
