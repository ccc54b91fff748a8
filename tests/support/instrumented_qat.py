"""Runs `qat` with hooks for tests of signal handling and of multi-process training.

The slow final steps of a run are shortened, as in `tests.support.fast_training`.
"""

import os
import runpy
import time
from pathlib import Path

import pytest
import torch

from firmware_gen.utils import terminal
from qat import cli
from qat.pipeline import train as train_pipeline
from qat.training.trainer import BaseTrainer
from tests.support.commands import run_command
from tests.support.fast_training import reduce_final_steps

# If this environment variable names a training phase, that phase pauses in its second epoch until a signal arrives.
PAUSE_PHASE_VARIABLE = "QAT_TEST_PAUSE_PHASE"
# Both files are written in the working directory.
PAUSE_MARKER, RANK_WEIGHTS_FILE = "paused", "rank{}.pt"


def run_in_two_processes(*arguments, cwd):
    """Run `qat` under torchrun with two processes on the loopback interface, and return the output."""
    rendezvous_options = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    # Forked workers do not have to import PyTorch again.
    worker_options = "--nproc-per-node=2", "--start-method=fork", "--run-path", __file__
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        return run_command("torch.distributed.run", *rendezvous_options, *worker_options, *arguments, cwd=cwd)


def install_hooks(patch):
    train_step, train_quantized_network = BaseTrainer.train_step, train_pipeline.train_quantized_network

    def step_and_pause(trainer, *arguments):
        loss = train_step(trainer, *arguments)
        if trainer.phase.name == os.getenv(PAUSE_PHASE_VARIABLE) and len(trainer.history) == 2:
            Path(PAUSE_MARKER).touch()
            # Unlike signal.pause(), this loop cannot miss a signal that arrives just before it.
            while True:
                time.sleep(0.01)
        return loss

    def train_and_save_weights(network, float_network, run, task, context):
        train_quantized_network(network, float_network, run, task, context)
        torch.save(network.state_dict() | float_network.state_dict(), RANK_WEIGHTS_FILE.format(context.rank))

    patch.setattr(BaseTrainer, "train_step", step_and_pause)
    patch.setattr(train_pipeline, "train_quantized_network", train_and_save_weights)


if __name__ == "__main__":
    reduce_final_steps(pytest.MonkeyPatch())
    install_hooks(pytest.MonkeyPatch())
    # `terminal` reads the RANK environment variable at import. A forked worker imported it before torchrun set RANK,
    # so the module is run again here.
    terminal.console.quiet = runpy.run_path(terminal.__file__)["console"].quiet
    cli.main()
