"""The steps that `qat train` and `qat pretrain` share: lock the output directory, start or resume, run, clean up."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from firmware_gen.datasets.sources import load_label_map
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status
from qat.pipeline.inheritance import find_requested_checkpoint, get_stored_path, require_explicit_custom_model
from qat.pipeline.request import TrainingRequest
from qat.runs.directory import RunDirectory
from qat.runs.recipe import make_recipe, merge_settings

if TYPE_CHECKING:
    from qat.distributed import DistributedContext


def run_pipeline[Directory: RunDirectory](
    request: TrainingRequest,
    directory_class: type[Directory],
    *,
    initialize: Callable[[TrainingRequest, Directory], None],
    restore: Callable[[Directory], None],
    execute: Callable[[Directory, DistributedContext], None],
) -> Directory:
    """Train into the output directory of `request`, and return that directory.

    The main process (rank 0) first calls `initialize` for a new run, or `restore` to rebuild a resumed run's caches.
    Every process then calls `execute`, which must skip the steps whose results are already on disk.
    """
    from qat.distributed import open_distributed_context  # Imports PyTorch.

    with open_distributed_context(request.device) as context, ExitStack() as exit_stack:

        def prepare_directory() -> Path:
            run = lock_output_directory(request, directory_class, exit_stack)
            if not (request.resume and run.is_started):
                initialize(request, run)
            elif not run.is_finished:
                restore(run)
            return run.directory

        run = directory_class(context.run_on_main_process(prepare_directory))
        if context.run_on_main_process(lambda: run.is_finished):
            print_status(f"{run.directory} is already finished.")
        else:
            execute(run, context)
        context.run_on_main_process(run.remove_work_files)
    return run


def lock_output_directory[Directory: RunDirectory](
    request: TrainingRequest, directory_class: type[Directory], exit_stack: ExitStack
) -> Directory:
    """Select and validate the output directory of `request`, and lock it until `exit_stack` closes."""
    if request.resume and request.overwrite:
        raise InputError("--resume and --overwrite cannot be used together.")
    if request.output_directory:
        run = directory_class(request.output_directory)
        lock = run.acquire_lock()
    elif request.resume:
        run = directory_class.find_newest_unfinished()
        lock = run.acquire_lock()
    else:
        run, lock = directory_class.reserve_new()
    exit_stack.callback(lock.release)
    if request.resume and run.is_started:
        require_explicit_custom_model(request, run)
        _require_unchanged_settings(request, run)
        return run
    if request.resume and not request.output_directory:
        # An earlier process was killed while moving the run's first files into the directory, and `acquire_lock` has
        # rolled back that move.
        raise InputError(f"{run.directory} was interrupted before training began. Start it again without --resume.")
    run.require_available(request.overwrite)
    for option, paths in ({"data": request.resolved_data} | request.resolved_unlabeled_sources).items():
        if any(Path(path).is_relative_to(run.directory.resolve()) for path in paths):
            raise InputError(f"--{option} is inside the output directory {run.directory}. Use a different --out.")
    return run


def _require_unchanged_settings(request: TrainingRequest, run: RunDirectory) -> None:
    """Raise InputError if `request` explicitly sets any value that differs from the one stored in `run`."""
    stored = run.settings
    stored_recipe = stored.recipe.model_dump()
    requested_recipe = make_recipe(merge_settings(stored_recipe, request.explicit_settings)).model_dump()
    changed_names = [name for name in stored_recipe if requested_recipe[name] != stored_recipe[name]]
    if request.data and request.resolved_data != stored.data:
        changed_names.append("data")
    for role, paths in request.resolved_unlabeled_sources.items():
        if paths != getattr(stored, role):
            changed_names.append(role)
    # Any board is accepted if none is stored, because version 1 of the settings.json format had no board.
    if request.board and stored.board not in (None, request.resolved_board):
        changed_names.append("board")
    if request.label_map and load_label_map(request.label_map) != stored.renames:
        changed_names.append("label map")
    if request.explicit_init and get_stored_path(find_requested_checkpoint(request, run)) != stored.init:
        changed_names.append("init")
    if changed_names:
        raise InputError(
            f"--resume cannot change {', '.join(changed_names)}: {run.directory} was started with other settings."
        )
