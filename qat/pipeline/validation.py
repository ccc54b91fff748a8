"""Rejects an invalid `qat train` or `qat pretrain` request before PyTorch is imported, which takes seconds."""

import os
from collections.abc import Callable
from contextlib import ExitStack

from firmware_gen.utils.terminal import suppress_status
from qat.pipeline.lifecycle import lock_output_directory
from qat.pipeline.request import TrainingRequest
from qat.runs.directory import RunDirectory, RunSettings
from qat.runs.recipe import NONE


def validate_request[Directory: RunDirectory](
    request: TrainingRequest,
    directory_class: type[Directory],
    resolve_settings: Callable[[TrainingRequest, Directory], RunSettings],
) -> None:
    """Do a dry run of the first steps of `run_pipeline`, and raise their errors.

    PyTorch is imported only to read a timm or ONNX network or a custom module, after the checks that do not need it.
    """
    # Under torchrun, the ranks would compete for the lock. `run_pipeline` broadcasts rank 0's error instead.
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return
    with suppress_status(), ExitStack() as exit_stack:
        run = lock_output_directory(request, directory_class, exit_stack)
        if request.resume and run.is_started:
            return
        if (board := request.resolved_board) and board != NONE:
            from firmware_gen.deployment import load_board  # Imports the compiler.

            load_board(board)
        resolve_settings(request, run)
