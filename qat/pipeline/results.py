"""The last step of `qat train`: exports the models, evaluates them, and writes the report and metrics.json."""

from collections.abc import Mapping

import torch
from torch import nn

from firmware_gen.deployment import IntegerModelRunner, load_board
from firmware_gen.model.model import Model
from firmware_gen.storage.files import write_bytes, write_record
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.terminal import print_status, quote_argument, track_progress
from qat.data.augmentation.corruptions import CORRUPTIONS
from qat.data.batches import DatasetSplit
from qat.evaluation.console import print_run_metrics
from qat.evaluation.metrics import RunMetrics
from qat.evaluation.scoring import evaluate_corruptions
from qat.evaluation.threshold_table import print_threshold_metrics
from qat.export.float_onnx import export_float_onnx
from qat.export.qdq_onnx import export_qdq_onnx
from qat.export.tflite import export_tflite_model
from qat.preflight.budget import check_budget, has_budget
from qat.quantization.network import QuantizedNetwork
from qat.runs.directory import RunDirectory
from qat.tasks.base import Task, predict_split
from qat.tasks.classification.task import ClassificationTask


def write_results(
    run: RunDirectory,
    task: ClassificationTask,
    float_network: nn.Module,
    network: QuantizedNetwork,
    calibrated_model: Model,
    device: torch.device,
    write_report: bool,
) -> None:
    """Export and evaluate the trained `network`. `calibrated_model` is its export before QAT, for comparison."""
    recipe, dataset = run.settings.recipe, task.dataset
    test_split, val_split = dataset.test, dataset.val
    model = export_tflite_model(network, dataset.labels, task.fit_postprocessing(network, device), dataset.bit_depth)
    runner = IntegerModelRunner(model, len(test_split) * (1 + len(CORRUPTIONS)) + len(val_split))
    val_scores = _score_split(task, runner, val_split, {})
    if recipe.min_precision is not None:
        thresholds = val_scores.select_thresholds(recipe.min_precision)
        val_scores = val_scores.apply_thresholds(thresholds)
        # Thresholds do not change the output tensors, so the compiled engine remains valid.
        model = runner.model = model.replace_thresholds(thresholds)
    write_bytes(run.tflite, model.content)
    write_bytes(run.float_onnx, export_float_onnx(float_network, recipe.input_spec))
    write_bytes(run.int8_onnx, export_qdq_onnx(model.graph))

    print_status("Exported. Evaluating on the test split.")
    calibrated_runner = IntegerModelRunner(calibrated_model, len(test_split))
    # Predictions to compare with the final integer model. "simulated" is the fake-quantized PyTorch network.
    variants = {
        "float": task.decode_outputs(predict_split(float_network, test_split, device)),
        "calibrated": _score_split(task, calibrated_runner, test_split, {}).predicted_classes,
        "simulated": task.decode_outputs(predict_split(network, test_split, device)),
    }
    test_scores = _score_split(task, runner, test_split, variants)
    budget, budget_problems = None, list[str]()
    if run.settings.board and (has_budget(recipe) or recipe.frame_size):
        # Before training, the latency and flash limits were checked on an untrained network. Check the trained one too.
        budget, budget_problems = check_budget(model, recipe, load_board(run.settings.board))
    metrics = RunMetrics(
        test=test_scores.compute_metrics(),
        corruptions=evaluate_corruptions(runner, test_scores, test_split.read_image),
        simulation_agreement=test_scores.compute_agreement("simulated"),
        val=val_scores.compute_accuracy(),
        parameter_count=sum(parameter.numel() for parameter in float_network.parameters()),
        tflite_bytes=len(model.content),
        labels=dataset.labels,
        untested_labels=sorted(set(dataset.labels) - {image.label for image in test_split.images}),
        problems=task.find_problems(test_scores, val_scores) + budget_problems,
        budget=budget,
    )

    print_run_metrics(metrics)
    print_threshold_metrics({"val": metrics.val.thresholds, "test": metrics.test.accuracy.thresholds})
    record = metrics.to_json()
    if write_report:
        from qat.report.run_report import write_run_report  # matplotlib is slow to import.

        write_run_report(
            run.report, run.display_name, model, test_scores, record, test_split.read_image, run, float_network, network
        )
    else:
        print_status(
            f"To write the report: qat eval {quote_argument(run.directory)} --html {quote_argument(run.report)}"
        )
    # metrics.json is written last, because its existence marks the run as finished.
    write_record(run.metrics, record)


def _score_split[Scores](
    task: Task[object, Scores], runner: IntegerModelRunner, split: DatasetSplit, variants: Mapping[str, Array]
) -> Scores:
    images = map(split.read_image, track_progress(range(len(split)), "Running the integer model"))
    outputs = (runner.run(runner.model.encode_pixels(pixels)) for pixels in images)
    return task.score_model_outputs(runner.model, split, outputs, variants)
