"""The steps of `qat quantize`: import a trained network, calibrate it, export it, and compare it with float."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from firmware_gen.deployment import Board, IntegerModelRunner, dry_run_build, format_milliseconds, require_compilable
from firmware_gen.model.model import Model
from firmware_gen.report.html import MAX_THUMBNAILS, encode_thumbnail_url, write_html_report
from firmware_gen.storage.files import write_bytes, write_record
from firmware_gen.utils.errors import DoesNotFitError, InputError
from firmware_gen.utils.terminal import print_status, suppress_status, track_progress
from qat.data.batches import normalize_pixels, read_pixels, split_into_batches
from qat.data.calibration_images import CalibrationImages, split_calibration_images
from qat.data.pixel_cache import PixelCache
from qat.evaluation.agreement import CONFIDENT_PROBABILITY, Agreement, run_integer_model
from qat.export.float_onnx import export_float_onnx
from qat.export.qdq_onnx import export_qdq_onnx
from qat.export.tflite import export_tflite_model
from qat.models import build_network, copy_network_files
from qat.pipeline.request import TrainingRequest
from qat.pipeline.trained_network import resolve_trained_network
from qat.preflight.equivalence import require_equivalent_export
from qat.quantization.calibration import calibrate_for_deployment
from qat.quantization.network import QuantizedNetwork
from qat.runs.directory import RunDirectory
from qat.runs.recipe import Recipe
from qat.training.trainer import save_with_history

REPORT_TEMPLATE = Path(__file__).parent.parent / "report" / "agreement.html.j2"
# A network is untrained if, on every image, its logits are all within this distance of each other.
MIN_LOGIT_SPREAD = 0.5
# An imported network usually has millions of weights. Compiling those takes longer than interpreting this many images.
MAX_INTERPRETED_IMAGES = 100


def quantize_into_run(
    request: TrainingRequest,
    run: RunDirectory,
    labels: Sequence[str] | None,
    image_paths: list[Path],
    board: Board | None,
    min_agreement: float,
) -> None:
    """Write the finished run. The caller holds its lock. After an error, an existing run is unchanged."""
    settings = resolve_trained_network(request, run, labels)
    recipe, class_names = settings.recipe, list(settings.recipe.labels or ())
    float_network = build_network(recipe, len(class_names)).eval()
    with run.stage_replacement(settings) as staged_run:
        images = split_calibration_images(image_paths, PixelCache(staged_run.work / "pixels.bin", recipe.input_spec))
        float_logits = _compute_logits(float_network, images)
        _require_informative_logits(float_logits, recipe)
        network = _calibrate(float_network, recipe, images)
        model = export_tflite_model(network, class_names, bit_depth=images.bit_depth)
        if board:
            _require_board_fit(model, board)
        else:
            require_compilable(model)
        agreement = _measure_agreement(model, class_names, float_logits[images.held_out_indices], images)
        metrics = {
            "calibration_images": len(images.calibration_indices),
            **agreement.to_json(),
            "min_agreement": min_agreement,
            "parameters": sum(parameter.numel() for parameter in float_network.parameters()),
            "tflite_bytes": len(model.content),
            "labels": class_names,
            "warnings": _find_warnings(float_logits, class_names),
            "problems": agreement.find_problems(min_agreement),
        }
        copy_network_files(recipe.model, staged_run, include_weights=False)
        save_with_history(staged_run.float_weights, float_network.state_dict(), [], labels=class_names)
        save_with_history(staged_run.quantized_weights, network.state_dict(), [], labels=class_names)
        write_bytes(staged_run.tflite, model.content)
        write_bytes(staged_run.float_onnx, export_float_onnx(float_network, recipe.input_spec))
        write_bytes(staged_run.int8_onnx, export_qdq_onnx(model.graph))
        images.leakage_index.write(staged_run.leakage_index)
        _write_report(staged_run, run.display_name, metrics, agreement, images)
        write_record(staged_run.metrics, metrics)
        staged_run.remove_work_files()
    _print_metrics(metrics)
    print_status(f"Report: {run.report}")


def _iterate_batches(images: CalibrationImages, indices: Sequence[int]) -> Iterator[Tensor]:
    for batch_indices in split_into_batches(torch.tensor(indices), images.cache.input_spec):
        yield normalize_pixels(read_pixels(images.cache, batch_indices))


@torch.no_grad()
def _compute_logits(network: nn.Module, images: CalibrationImages) -> Tensor:
    return torch.cat(list(map(network, _iterate_batches(images, range(len(images.paths))))))


def _require_informative_logits(logits: Tensor, recipe: Recipe) -> None:
    """Reject a network whose output is not finite or nearly uniform. That is the only sign of random ONNX weights."""
    if not logits.isfinite().all():
        raise InputError(f"{recipe.model} returns NaN or infinity on the --calibration images. Check its weights.")
    if (spread := float((logits.amax(1) - logits.amin(1)).max())) < MIN_LOGIT_SPREAD:
        raise InputError(
            f"{recipe.model} appears to be untrained: on every --calibration image, its logits differ by at most "
            f"{spread:.2g}, so all classes are about equally probable. Check its weights and --normalize."
        )


def _find_warnings(float_logits: Tensor, labels: list[str]) -> list[str]:
    """Return the signs that the float network receives the wrong input. Agreement cannot reveal that."""
    hint = "Check --normalize and --size, and that the images show the network's classes."
    probabilities, classes = float_logits.softmax(1).max(1)
    if (classes == classes[0]).all():
        return [f"The float network predicts {labels[classes[0]]!r} for every image. {hint}"]
    if not (probabilities > CONFIDENT_PROBABILITY).any():
        return [f"The float network gives no class a probability over {CONFIDENT_PROBABILITY} on any image. {hint}"]
    return []


def _calibrate(float_network: nn.Module, recipe: Recipe, images: CalibrationImages) -> QuantizedNetwork:
    indices = images.calibration_indices
    print_status(
        f"Calibrating at {recipe.input_spec} with {recipe.bits}-bit weights, on {len(indices):,} images. "
        f"{len(images.held_out_indices):,} others are held out."
    )
    with torch.random.fork_rng([]):
        sample = torch.cat(list(_iterate_batches(images, indices[:2])))
        require_equivalent_export(float_network, sample, recipe.model, recipe.bits)
        network = QuantizedNetwork(float_network, recipe.input_spec, recipe.bits)
        calibrate_for_deployment(
            network, lambda subset: _iterate_batches(images, [indices[index] for index in subset]), len(indices)
        )
    return network


def _require_board_fit(model: Model, board: Board) -> None:
    try:
        report = dry_run_build(model, board)
    except DoesNotFitError as error:
        hint = "--bits 4 needs less flash, and a smaller --size needs less RAM. `qat train --max-flash` can also prune."
        raise DoesNotFitError(f"{error} {hint}") from error
    latency = f", and an estimated {format_milliseconds(report.estimated_ms)} ms" if report.estimated_ms else ""
    print_status(
        f"The model fits {board.name}: {report.ram_bytes:,} bytes of RAM, {report.flash_bytes:,} of flash{latency}. "
        "The camera front end is not included: pass --frame-size to firmware_gen to include it."
    )


def _measure_agreement(model: Model, labels: list[str], float_logits: Tensor, images: CalibrationImages) -> Agreement:
    """Run `model` on the held-out images, for which the float network returns `float_logits`."""
    indices = images.held_out_indices
    pixels = (images.cache.read([index])[0] for index in track_progress(indices, "Running the integer model"))
    runner = IntegerModelRunner(model, len(indices) if len(indices) > MAX_INTERPRETED_IMAGES else 1)
    int8_predictions = run_integer_model(runner, pixels)
    paths = [images.paths[index] for index in indices]
    return Agreement(labels, paths, float_logits.softmax(1).numpy(), *int8_predictions)


def _write_report(
    staged_run: RunDirectory, title: str, metrics: dict[str, Any], agreement: Agreement, images: CalibrationImages
) -> None:
    indices = [images.held_out_indices[index] for index in agreement.list_disagreeing_indices()[:MAX_THUMBNAILS]]
    # The status line would name the staging directory.
    with suppress_status():
        write_html_report(
            staged_run.report,
            REPORT_TEMPLATE,
            title=title,
            recipe=staged_run.settings.recipe,
            metrics=metrics,
            confident_probability=CONFIDENT_PROBABILITY,
            thumbnails=[
                {"url": encode_thumbnail_url(pixels), "name": images.paths[index].name}
                for index, pixels in zip(indices, images.cache.read(indices), strict=True)
            ],
        )


def _print_metrics(metrics: dict[str, Any]) -> None:
    subsets = {
        "agreement": f"all {metrics['held_out_images']:,} held-out images",
        "confident_agreement": (
            f"the {metrics['confident_images']:,} where float gives its class over {CONFIDENT_PROBABILITY}"
        ),
    }
    for key, subset in subsets.items():
        if metrics[key] is not None:
            lower, upper = metrics[f"{key}_interval"]
            print_status(
                f"Agreement with float on {subset}: {metrics[key]:.1%} (95% interval: {lower:.0%} to {upper:.0%})."
            )
    for warning in metrics["warnings"]:
        print_status(f"Warning: {warning}")
