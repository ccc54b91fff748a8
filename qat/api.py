"""The Python API for training and evaluation. Invalid input raises `firmware_gen.errors.ToolError`.

PyTorch and the compiler are imported only where they are needed, so that `evaluate` and `predict` start quickly, and
invalid arguments are rejected quickly.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from firmware_gen.storage.files import read_record
from firmware_gen.storage.model_files import find_model
from qat.evaluation.labelled import Labelled
from qat.pipeline.request import TrainingRequest
from qat.pipeline.settings import resolve_pretraining_settings, resolve_training_settings
from qat.pipeline.validation import validate_request
from qat.runs.directory import BackboneDirectory, RunDirectory
from qat.runs.recipe import BUDGET_SETTINGS

__all__ = [
    "Labelled",
    "Run",
    "audit",
    "compare",
    "evaluate",
    "predict",
    "pretrain",
    "quantize",
    "set_thresholds",
    "train",
]

# One path, or several.
Paths = str | Path | Iterable[str | Path]
# One value for every third-party model, or a pair with the value for each of two models.
type OneOrPair[Value] = Value | tuple[Value | None, Value | None] | None


@dataclass(frozen=True)
class Run:
    """A finished training run."""

    # The run directory.
    folder: Path
    # The content of its metrics.json.
    metrics: dict[str, Any]
    # The board that the model was trained for, if any.
    board: str | None = None

    @property
    def problems(self) -> list[str]:
        """The reasons why the model is unusable. If there are any, `qat train` exits with status 1."""
        return list(self.metrics.get("problems", ()))


def train(
    data: Paths = (),
    *,
    out: str | Path | None = None,
    recipe: str | Path | None = None,
    label_map: str | Path | None = None,
    labels: str | Path | Sequence[str] | None = None,
    unknown: Paths = (),
    unlabelled: Paths = (),
    backgrounds: Paths = (),
    init: str | Path | None = None,
    board: str | Path | None = None,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    report: bool = True,
    **settings: Any,
) -> Run:
    """Train, quantize and export a model, like `qat train`. `settings` are recipe fields, such as `bits=4`.

    A recipe is a set of training settings. `labels` is the class order of the network's outputs, as a list of names
    or the path of a file. `unknown`, `unlabelled` and `backgrounds` name directories of images for
    out-of-distribution detection, distillation and background replacement, respectively. `init` is the training run
    or pretrained backbone that provides the initial weights. To remove a `board`, `max_flash`, `max_ram`,
    `max_latency_ms`, `frame_size` or `min_precision` that is inherited from `init`, pass "none". `size` is a number, a
    string such as "160x128", or (width, height). `report=False` skips report.html.
    """
    # None for a budget setting, such as `max_flash`, is treated like an omitted argument. The same holds for `board`.
    settings = {name: value for name, value in settings.items() if value is not None or name not in BUDGET_SETTINGS}
    if labels is not None:
        from firmware_gen.model.labels import read_labels

        settings["labels"] = read_labels(labels) if isinstance(labels, str | Path) else labels
    unlabeled_sources = {"unknown": unknown, "unlabelled": unlabelled, "backgrounds": backgrounds}
    request = TrainingRequest(
        data=_to_tuple(data),
        recipe=recipe,
        settings=settings,
        init=init,
        board=board,
        output_directory=Path(out) if out else None,
        resume=resume,
        overwrite=overwrite,
        label_map=label_map,
        unlabeled_sources={role: _to_tuple(paths) for role, paths in unlabeled_sources.items()},
        device=device,
        write_report=report,
    )
    validate_request(request, RunDirectory, resolve_training_settings)
    from qat.pipeline.train import run_training

    return _read_run(run_training(request))


def quantize(
    model: str | Path,
    calibration: Paths,
    *,
    labels: str | Path | Sequence[str] | None = None,
    out: str | Path | None = None,
    board: str | Path | None = None,
    overwrite: bool = False,
    min_agreement: float | None = None,
    **settings: Any,
) -> Run:
    """Quantize a trained network without labels or training, like `qat quantize`.

    `model` is an ONNX file, a timm network or package.module:function. `calibration` names directories of unlabeled
    images. `labels` is the class order of the network's outputs, as a list of names or the path of a file. `settings`
    are the recipe fields that describe the network and its input, such as `normalize="0:1"`, `size=96` or `bits=4`.
    If the agreement with the float network is below `min_agreement` (default 0.9), `Run.problems` says so.
    """
    from qat.pipeline.quantize import run_quantization

    request = TrainingRequest(
        settings=settings | {"model": str(model)},
        board=board,
        output_directory=Path(out) if out else None,
        overwrite=overwrite,
        unlabeled_sources={"calibration": _to_tuple(calibration)},
    )
    return _read_run(run_quantization(request, labels, min_agreement))


def pretrain(
    data: Paths,
    *,
    out: str | Path | None = None,
    recipe: str | Path | None = None,
    init: str | Path | None = None,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Path:
    """Pretrain a backbone, like `qat pretrain`, and return its directory for use as `train(init=...)`."""
    request = TrainingRequest(
        data=_to_tuple(data),
        recipe=recipe,
        settings=settings,
        init=init,
        output_directory=Path(out) if out else None,
        resume=resume,
        overwrite=overwrite,
        device=device,
    )
    validate_request(request, BackboneDirectory, resolve_pretraining_settings)
    from qat.pipeline.pretrain import run_pretraining

    return run_pretraining(request).directory


def evaluate(
    model: str | Path | None = None,
    data: Paths = (),
    *,
    split: str = "test",
    label_map: str | Path | None = None,
    html: str | Path | None = None,
    csv: str | Path | None = None,
    labels: str | Path | None = None,
    float_model: str | Path | None = None,
    normalize: str | None = None,
    resize: str | None = None,
) -> dict[str, Any]:
    """Evaluate the float and the integer model, and return the metrics that `qat eval --json` writes.

    The key "predictions" has one row per image, and `csv` names a file for these rows. A `split` of "train" or "val" is
    not held out. `labels`, `float_model`, `normalize` and `resize` describe a third-party .tflite file.
    """
    from qat.pipeline.classifier import ModelOverrides
    from qat.pipeline.evaluate import run_evaluation

    metrics = run_evaluation(
        model,
        _to_tuple(data),
        split_name=split,
        label_map=label_map,
        overrides=ModelOverrides(labels, normalize, resize),
        float_model_path=float_model,
        report_path=html,
        csv_path=csv,
    )
    return metrics.to_json()


def compare(
    a: str | Path,
    b: str | Path,
    data: Paths = (),
    *,
    label_map: str | Path | None = None,
    board: str | Path | None = None,
    html: str | Path | None = None,
    labels: OneOrPair[str | Path] = None,
    normalize: OneOrPair[str] = None,
    resize: OneOrPair[str] = None,
) -> dict[str, Any]:
    """Compare `b` with `a` on images that neither was trained on, and return what `qat compare --json` writes.

    `board="none"` skips latency, flash and RAM. `labels`, `normalize` and `resize` describe third-party .tflite files.
    """
    from qat.pipeline.compare import run_comparison

    overrides = {"labels": labels, "normalize": normalize, "resize": resize}
    return run_comparison(
        (a, b),
        _to_tuple(data),
        label_map=label_map,
        board_name=board,
        override_values={name: _to_tuple(value or ()) for name, value in overrides.items()},
        report_path=html,
    )


def predict(
    model: str | Path | None,
    images: Paths,
    *,
    normalize: str | None = None,
    labels: str | Path | None = None,
    resize: str | None = None,
    on_unreadable: Callable[[Path], object] | None = None,
) -> Iterator[Labelled]:
    """Yield the integer model's prediction for each of `images`. A device gives identical results.

    A directory is searched recursively, in name order. An unreadable image in a directory is reported, passed to
    `on_unreadable`, and skipped. An unreadable file that `images` names raises an error.
    """
    from qat.pipeline.classifier import ModelOverrides, load_classifier
    from qat.pipeline.predict import predict_images

    classifier = load_classifier(find_model(model), ModelOverrides(labels, normalize, resize))
    return predict_images(classifier, list(map(Path, _to_tuple(images))), on_unreadable)


def audit(
    data: Paths,
    *,
    label_map: str | Path | None = None,
    html: str | Path | None = None,
    model: str | Path | None = None,
    teacher: str | Path | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Rank the images of `data` by how probably they are mislabeled, and return what `qat audit --json` writes.

    The features come from the shipped backbone, or else from the run or backbone `model`, or from the Hugging Face
    image model `teacher`.
    """
    from qat.pipeline.audit import run_audit

    return run_audit(
        _to_tuple(data), label_map=label_map, report_path=html, model=model, teacher=teacher, device=device
    )


def set_thresholds(
    run: str | Path | None, min_precision: float | None, data: Paths = (), *, label_map: str | Path | None = None
) -> dict[str, Any]:
    """Select per-class thresholds for a finished run, like `qat thresholds`, and return the content of its --json.

    `min_precision=None` removes the thresholds. `data` replaces the run's val split.
    """
    from qat.pipeline.thresholds import update_run_thresholds

    return update_run_thresholds(run, min_precision, _to_tuple(data), label_map).to_json()


def _read_run(run: RunDirectory) -> Run:
    return Run(run.directory, read_record(run.metrics), run.settings.board)


def _to_tuple[Item](items: str | Path | Iterable[Item]) -> tuple[str | Path | Item, ...]:
    return (items,) if isinstance(items, str | Path) else tuple(items)
