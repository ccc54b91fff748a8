"""Checks that a command's output files replace neither its inputs nor each other."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from firmware_gen.datasets.layouts import scan_directory
from firmware_gen.imaging.preprocessing import is_image_name
from firmware_gen.storage.model_files import ModelFiles
from firmware_gen.utils.errors import InputError
from qat.runs.directory import RunDirectory
from qat.runs.source_run import find_source_run


def require_distinct_outputs(
    path_by_option: Mapping[str, str | Path | None],
    input_paths: Iterable[str | Path | None],
    sources: Sequence[str | Path] = (),
) -> None:
    """Raise an `InputError` if a value of `path_by_option` is another output, one of `input_paths`, or an image.

    Each of `sources` is a dataset. It is protected if it is a file, and its label files are if it is a directory.
    """
    existing_inputs = [Path(path) for path in (*input_paths, *sources) if path and Path(path).is_file()]
    option_by_path: dict[Path, str] = {}
    for option, path in ((option, Path(path)) for option, path in path_by_option.items() if path):
        if (first_option := option_by_path.setdefault(path.resolve(), option)) != option:
            raise InputError(f"{first_option} and {option} both name {path}. Give each its own file.")
        if path.is_dir():
            raise InputError(f"{option} {path} is a directory. Pass a file name.")
        # An option whose value was omitted takes the first file of a shell wildcard, as in `--csv *.jpg`.
        if path.is_file() and (
            is_image_name(path.name)
            or any(map(path.samefile, existing_inputs))
            or any(_is_label_file(path, Path(source)) for source in sources)
        ):
            raise InputError(f"{option} {path} would overwrite an input file. Choose another name.")


def list_model_paths(files: ModelFiles) -> list[Path]:
    """Return the paths of the model in `files`, and of the records that its run stores beside it."""
    run = RunDirectory(files.directory)
    return [files.tflite, *files.list_sidecar_files(), *([run.settings_file, run.metrics] if run.is_started else [])]


def list_run_sources(files: ModelFiles) -> Sequence[str]:
    """Return the datasets of the run that exported `files`. The result is empty if its settings are unreadable."""
    with suppress(InputError):
        if run := find_source_run(files):
            return run.settings.data
    return ()


def _is_label_file(path: Path, source: Path) -> bool:
    """Return whether the dataset directory `source` takes labels or groups from the existing file `path`."""
    if not (source.is_dir() and path.parent.resolve().is_relative_to(source.resolve())):
        return False
    # An invalid dataset is reported later, by the command that reads it.
    with suppress(InputError):
        return any(file.is_file() and path.samefile(file) for file in scan_directory(source).label_files)
    return False
