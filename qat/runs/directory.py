"""The files of one training run or one pretrained backbone, and the locking and replacement of their directory."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from firmware_gen.storage.atomic_replace import create_directory_lock, replace_files, roll_back_replacement
from firmware_gen.storage.files import read_record, write_record
from firmware_gen.storage.formats import migrate_run_settings
from firmware_gen.storage.model_files import ModelFiles
from firmware_gen.utils.app_directories import RUNS_DIRECTORY
from firmware_gen.utils.errors import DamagedFileError, InputError
from firmware_gen.utils.temporary_directories import (
    DirectoryPrefix,
    create_temporary_directory,
    remove_abandoned_directories,
)
from qat.runs.recipe import Recipe, make_recipe

# The three purposes for which `qat train` accepts unlabeled images. Each names a command-line option, and a field that
# `RunSettings` describes.
UNLABELED_ROLES = ("unknown", "unlabelled", "backgrounds")
# The files of a timm network's directory. The weights are in either of the two formats.
TIMM_CONFIG, TIMM_WEIGHTS = "config.json", ("model.safetensors", "pytorch_model.bin")
# The directory work/answers/ caches the distillation teacher's features. It holds a PCA projection and feature shards.
PROJECTION_FILE_NAME, TEACHER_SHARD_PATTERN = "projection.safetensors", "[0-9]" * 9 + ".bin"

# NETWORK_FILES, WORK_FILES and DIGIT_FILES are glob patterns that match every file that training writes in a run's
# subdirectories. No other file there is ever deleted.
# The run's copy of a timm or an ONNX network:
NETWORK_FILES = (f"network/{TIMM_CONFIG}", "network/source.onnx")
# Only an unfinished run needs these:
WORK_FILES = (
    *(f"network/{name}" for name in TIMM_WEIGHTS),
    "work/pixels.bin",
    *(f"work/{role}-pixels.bin" for role in UNLABELED_ROLES),
    *(f"work/{phase_name}-checkpoint.safetensors" for phase_name in ("teacher", "float", "qat", "pretraining")),
    f"work/answers/{PROJECTION_FILE_NAME}",
    f"work/answers/{TEACHER_SHARD_PATTERN}",
)
# The images of the built-in dataset of handwritten digits:
DIGIT_FILES = ("digits/[0-9]/" + "[0-9]" * 4 + ".png",)


@dataclass(frozen=True)
class RunSettings:
    """The content of settings.json. The field names are its keys."""

    recipe: Recipe
    # The `--data` sources. Empty for the built-in dataset, and for a run of `qat quantize`.
    data: tuple[str, ...]
    # The absolute path of the run or backbone that provides the initial weights.
    init: str | None
    # The `--label-map`, from old to new class names.
    renames: dict[str, str]
    # Directories of out-of-distribution images.
    unknown: tuple[str, ...] = ()
    # Directories of images for the teacher to label.
    unlabelled: tuple[str, ...] = ()
    # Directories of images for background replacement.
    backgrounds: tuple[str, ...] = ()
    # A board's name, or the absolute path of its file.
    board: str | None = None
    # The `--calibration` sources of `qat quantize`. Empty for a trained run.
    calibration: tuple[str, ...] = ()


class RunInUseError(InputError):
    """Another process is training into the directory."""


class RunDirectory(ModelFiles):
    # The noun for this kind of directory in messages to the user.
    kind = "run"
    default_parent = RUNS_DIRECTORY

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.settings_file = directory / "settings.json"
        self.float_weights = directory / "float.safetensors"
        self.quantized_weights = directory / "quantized.safetensors"
        self.int8_onnx = directory / "int8.onnx"
        self.metrics = directory / "metrics.json"
        self.report = directory / "report.html"
        self.timm_config, self.onnx_network = (directory / name for name in NETWORK_FILES)
        self.digits = directory / "digits"
        # Holds the pixel caches, the teacher's features and the checkpoints until the run finishes.
        self.work = directory / "work"
        self.teacher_cache = self.work / "answers"

    @property
    def is_started(self) -> bool:
        """Whether the directory has a valid settings file. Other programs also write files named settings.json."""
        try:
            return {"recipe", "data", "init"} <= read_record(self.settings_file).keys()
        except DamagedFileError, FileNotFoundError, NotADirectoryError, IsADirectoryError:
            return False

    @property
    def is_finished(self) -> bool:
        # Releases with format version 1 wrote the report after the metrics, so a run may have stopped between the two.
        # Such a run has no report, and still has its QAT checkpoint. A finished --no-report run has neither.
        return self.metrics.exists() and (self.report.exists() or not self.get_checkpoint_path("qat").exists())

    @cached_property
    def settings(self) -> RunSettings:
        record = migrate_run_settings(read_record(self.settings_file))
        return RunSettings(
            make_recipe(record["recipe"]),
            tuple(record["data"]),
            record["init"],
            record["renames"],
            board=record["board"],
            calibration=tuple(record.get("calibration", ())),
            **{role: tuple(record[role]) for role in UNLABELED_ROLES},
        )

    def write_settings(self, settings: RunSettings) -> None:
        write_record(self.settings_file, vars(settings) | {"recipe": settings.recipe.model_dump()})

    def get_checkpoint_path(self, phase_name: str) -> Path:
        return self.work / f"{phase_name}-checkpoint.safetensors"

    def resolve_network_copy(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with `model` set to this run's copy of its timm or ONNX network, if there is one."""
        model_paths = {self.timm_config: self.timm_config.parent, self.onnx_network: self.onnx_network}
        model = next((str(path.resolve()) for file, path in model_paths.items() if file.exists()), recipe.model)
        return recipe.model_copy(update={"model": model})

    def require_available(self, overwrite: bool) -> None:
        """Raise InputError unless the directory is missing, is empty, or holds a run that `overwrite` may replace."""
        directory = self.directory
        if self.is_started and not overwrite:
            state, hint = ("a finished", "") if self.is_finished else ("an unfinished", "--resume to continue it, ")
            raise InputError(f"{directory} holds {state} {self.kind}. Use {hint}a different --out, or --overwrite.")
        if not self.is_started and directory.exists() and (directory.is_file() or any(directory.iterdir())):
            raise InputError(f"{directory} exists and is not a {self.kind} directory. Use a different --out.")

    def acquire_lock(self) -> FileLock:
        """Lock the directory against other training processes, and remove what a killed process left behind."""
        lock = create_directory_lock(self.directory)
        try:
            lock.acquire(blocking=False)
        except Timeout as error:
            raise RunInUseError(f"Another training is writing to {self.directory}. Use a different --out.") from error
        roll_back_replacement(self.directory)
        remove_abandoned_directories(self.directory.resolve().parent, DirectoryPrefix.RUN)
        return lock

    @classmethod
    def reserve_new(cls) -> tuple[Self, FileLock]:
        """Return an unused, timestamped directory under `default_parent`, and its acquired lock. Nothing is created."""
        timestamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
        for attempt in itertools.count(1):
            run = cls(cls.default_parent / (timestamp if attempt == 1 else f"{timestamp}_{attempt}"))
            with suppress(RunInUseError):
                lock = run.acquire_lock()
                if not run.directory.exists():
                    break
                lock.release()
        return run, lock

    @classmethod
    def find_newest_unfinished(cls) -> Self:
        runs = [run for run in map(cls, cls.default_parent.glob("[!.]*")) if run.is_started and not run.is_finished]
        if not runs:
            raise InputError(
                f"There is no unfinished {cls.kind} under {cls.default_parent}/ to resume. Specify one with --out."
            )
        return max(runs, key=lambda run: run.settings_file.stat().st_mtime)

    @contextmanager
    def stage_replacement(self, settings: RunSettings) -> Iterator[Self]:
        """Yield a new run with `settings` in a temporary directory. The caller must hold this directory's lock.

        If the block succeeds, the new run's files atomically replace this run's. The user's own files are kept.
        """
        parent_directory = self.directory.resolve().parent
        parent_directory.mkdir(parents=True, exist_ok=True)
        with create_temporary_directory(parent_directory, DirectoryPrefix.RUN) as staging_directory:
            staged_run = type(self)(staging_directory)
            staged_run.write_settings(settings)
            yield staged_run
            staged_files = sorted(path for path in staging_directory.rglob("*") if path.is_file())
            additions = [path.relative_to(staging_directory).as_posix() for path in staged_files]
            removals = [path.relative_to(self.directory).as_posix() for path in self._list_generated_files()]
            replace_files(self.directory, staging_directory, dict.fromkeys(additions), dict.fromkeys(removals))

    def remove_work_files(self) -> None:
        """Delete the files that only an unfinished run needs, and any subdirectory that this leaves empty."""
        files = self._find_files(WORK_FILES)
        for file in files:
            file.unlink()
        subdirectories = {parent for file in files for parent in file.relative_to(self.directory).parents[:-1]}
        for subdirectory in sorted(subdirectories, reverse=True):
            if not any((self.directory / subdirectory).iterdir()):
                (self.directory / subdirectory).rmdir()

    def is_reserved_path(self, path: Path) -> bool:
        """Return whether `path` is this directory, or one of a finished run's files. Neither needs to exist."""
        run_paths = (self.directory, self.settings_file, self.timm_config, self.onnx_network)
        return path.resolve() in {run_path.resolve() for run_path in (*run_paths, *self._list_output_files())}

    def _list_output_files(self) -> tuple[Path, ...]:
        model_files = (self.tflite, self.float_onnx, self.int8_onnx, self.float_weights, self.quantized_weights)
        return (self.metrics, *model_files, self.manifest, self.leakage_index, self.report)

    def _list_generated_files(self) -> list[Path]:
        """Return the paths of all files that the run in this directory may have written, except its settings."""
        if not self.is_started:
            return []
        record = read_record(self.settings_file)
        uses_built_in_dataset = not (record["data"] or record.get("calibration"))
        patterns = WORK_FILES + NETWORK_FILES + (DIGIT_FILES if uses_built_in_dataset else ())
        return [*self._list_output_files(), *self._find_files(patterns)]

    def _find_files(self, patterns: Iterable[str]) -> list[Path]:
        """Return the files that match the glob `patterns`, including any that an interrupted write left as .partial."""
        patterns = [pattern + suffix for pattern in patterns for suffix in ("", ".partial")]
        return [file for pattern in patterns for file in self.directory.glob(pattern)]


class BackboneDirectory(RunDirectory):
    """The output of `qat pretrain`: float weights without class labels."""

    kind = "backbone"
    default_parent = Path("backbones")

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.settings_file = directory / "backbone.json"
        self.float_weights = directory / "backbone.safetensors"

    @property
    def is_finished(self) -> bool:
        return self.float_weights.exists()

    def _list_output_files(self) -> tuple[Path, ...]:
        return (self.float_weights,)
