"""Finds the files for a MODEL argument: a training run's directory, a .tflite file or a shipped model's name.

A shipped model is a pretrained model that is installed with this package.
"""

from pathlib import Path

from firmware_gen.storage.atomic_replace import recover_directory
from firmware_gen.utils.app_directories import RUNS_DIRECTORY
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status, quote_argument

SHIPPED_DIRECTORY = Path(__file__).parent.parent / "shipped"
DEFAULT_MODEL = "tomato"
DEFAULT_TFLITE_NAME = "model.tflite"


class ModelFiles:
    """The paths of a .tflite model and of its optional sidecar files, in a run directory or a firmware directory."""

    def __init__(self, directory: Path, tflite_name: str = DEFAULT_TFLITE_NAME) -> None:
        self.directory = directory
        self.tflite = directory / tflite_name
        self.float_onnx = self.tflite.with_name("float.onnx")
        # The list of the dataset's images, with their labels and splits.
        self.manifest = self.tflite.with_name("split.json")
        # Hashes of the dataset's images, which let an evaluation exclude the images that the model was trained on.
        self.leakage_index = self.tflite.with_name("seen.json")
        self._has_custom_float_model = False

    def set_float_model(self, path: str | Path) -> None:
        """Use the ONNX file at `path` instead of the directory's float.onnx."""
        if not Path(path).is_file():
            raise InputError(f"--float-model {path} is not a file.")
        self.float_onnx, self._has_custom_float_model = Path(path), True

    @property
    def display_name(self) -> str:
        """The directory's name for a file named model.tflite, and the file's stem otherwise."""
        return self.directory.resolve().name if self.tflite.name == DEFAULT_TFLITE_NAME else self.tflite.stem

    def list_sidecar_files(self) -> list[Path]:
        """Return the sidecar files that exist.

        A directory's sidecar files describe its model.tflite, so they are ignored for a model with any other file name.
        """
        if self.tflite.name != DEFAULT_TFLITE_NAME:
            return [self.float_onnx] if self._has_custom_float_model else []
        return [path for path in (self.float_onnx, self.manifest, self.leakage_index) if path.exists()]


def find_model(name: str | Path | None) -> ModelFiles:
    """Return the files of the model `name`. None selects the newest finished run, or else DEFAULT_MODEL."""
    if name is None:
        if name := find_newest_directory(RUNS_DIRECTORY, "metrics.json"):
            print_status(f"Using the newest run, {name}.")
        else:
            name = DEFAULT_MODEL
            print_status(f"No finished run under {RUNS_DIRECTORY}/: using {name!r}.")
    path = Path(name)
    # A killed `qat thresholds` can leave a run's files in its staging directory.
    recover_directory(path.parent if path.suffix == ".tflite" else path)
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        raise InputError(
            f"{path} is an ONNX model, which must be quantized first. Run:\n"
            f"  qat quantize {quote_argument(path)} --calibration IMAGES\n"
            "and pass the resulting run directory as --model. To fine-tune it on labeled images, use "
            f"`qat train --model {quote_argument(path)} --data DATASET`."
        )
    if path.is_file():
        return ModelFiles(path.parent, path.name)
    shipped_models = {
        tflite.parent.name: tflite.parent for tflite in SHIPPED_DIRECTORY.glob(f"*/{DEFAULT_TFLITE_NAME}")
    }
    for directory in (path, shipped_models.get(str(name))):
        if directory and (files := ModelFiles(directory)).tflite.exists():
            return files
    if path.is_dir():
        raise InputError(
            f"{path} contains no model.tflite. If it is an unfinished run, finish it with `qat train --resume`."
        )
    raise InputError(f"{path} is not a run directory, a .tflite file or a shipped model ({', '.join(shipped_models)}).")


def find_newest_directory(parent: Path, marker_name: str) -> Path | None:
    """Return the subdirectory of `parent` whose file `marker_name` was modified last, or None if none has the file."""
    newest_marker = max(parent.glob(f"*/{marker_name}"), key=lambda path: path.stat().st_mtime, default=None)
    return newest_marker.parent if newest_marker else None
