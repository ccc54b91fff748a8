"""The training loop: epochs, validation, early stopping and checkpoints.

Every phase uses it. A phase is one stage of training, such as pretraining, float training or QAT.
"""

import copy
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import create_progress_bar, print_status
from qat.distributed import DistributedContext
from qat.runs.recipe import Recipe
from qat.runs.weights import add_key_prefix, load_tensors, save_tensors, select_by_prefix
from qat.training.fixed_scale_fake_quant import apply_fixed_scale_fake_quant
from qat.training.loader import RawBatch, SampleTable
from qat.training.optimizers import Optimizers
from qat.training.phases import Phase

MAX_GRADIENT_NORM = 3.0


@dataclass(frozen=True)
class EpochMetrics:
    """The results of one epoch. The field names are stored in checkpoints and weights files."""

    # Epoch 0 is the validation before the first training step, and has no `train_loss`.
    number: int
    train_loss: float | None
    val_loss: float
    # None for data without labels.
    val_top1: float | None
    seconds: float


class BaseTrainer[Batch](ABC):
    """Trains `network` for one `Phase`. A subclass provides the data, the loss and the validation."""

    def __init__(
        self, network: nn.Module, phase: Phase, recipe: Recipe, images_per_epoch: int, context: DistributedContext
    ) -> None:
        self.network = network.to(context.device)
        self.phase, self.recipe, self.context = phase, recipe, context
        self.optimizers = self._create_optimizers()
        self.batch_size = max(min(recipe.batch_size, images_per_epoch), 2 * context.world_size)
        self.steps_per_epoch = max(1, images_per_epoch // self.batch_size)
        self.history: list[EpochMetrics] = []
        self.best_weights: dict[str, Tensor] = {}
        # The fraction of the phase that has passed.
        self.progress = 0.0

    @abstractmethod
    def sample_epoch(self, generator: torch.Generator) -> Tensor:
        """Return the shuffled sample indices of one epoch."""

    @abstractmethod
    def create_sample_table(self) -> SampleTable:
        """Return the table whose rows are the raw batch of each sample index."""

    @abstractmethod
    def prepare_batch(self, raw_batch: RawBatch, input_spec: InputSpec) -> Batch:
        """Augment `raw_batch`, and resize its images to `input_spec`. This must not synchronize with the host."""

    @abstractmethod
    def compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        """Return the scalar training loss. `network` is `self.network` or its data-parallel wrapper."""

    @abstractmethod
    def compute_validation_metrics(self) -> tuple[float, float | None]:
        """Return the validation loss and the top-1 accuracy, which is None for data without labels."""

    def select_best_epoch(self) -> EpochMetrics:
        """Return the epoch in `history` whose weights are kept."""
        return self.history[-1]

    def should_stop_early(self) -> bool:
        return False

    def finish_epoch(self, epoch_number: int) -> None:  # noqa: B027
        """Called after the last step of each epoch, before validation."""

    def read_batch(self, sample_indices: Tensor) -> RawBatch:
        return self._sample_table.read(sample_indices)

    @contextmanager
    def attach_hooks(self) -> Iterator[None]:
        """Return the context in which the network has the forward hooks that training needs."""
        # `coarse_activations` is the recipe key that fake-quantizes activations at a fixed scale in float training.
        with apply_fixed_scale_fake_quant(self.network) if self.recipe.coarse_activations else nullcontext():
            yield

    def fit(self, checkpoint_path: Path) -> list[EpochMetrics]:
        """Train, load the best epoch's weights into the network, and return the metrics of all epochs.

        Training resumes from `checkpoint_path` if that file exists, and rewrites it after each epoch.
        """
        with self.attach_hooks():
            if self.context.run_on_main_process(checkpoint_path.exists):
                self._load_checkpoint(checkpoint_path)
            else:
                self._validate_epoch(None, time.monotonic())
            self._train_remaining_epochs(checkpoint_path)
        if self.phase.is_fine_tuning and (best_epoch := self.select_best_epoch()) is not self.history[-1]:
            print_status(
                f"Keeping {self.phase.name} epoch {best_epoch.number}, with val top-1 {best_epoch.val_top1:.2%}."
            )
        self.network.load_state_dict(self.best_weights)
        self.network.to(self.context.device)
        return self.history

    def iterate_raw_batches(self, epoch_number: int) -> Iterator[RawBatch]:
        """Seed the global random generator for `epoch_number`, and yield this process's batches of that epoch.

        The seeds are derived from `epoch_number`, so a resumed run gets the batches of an uninterrupted one.
        """
        seed_sequence = np.random.SeedSequence([self.recipe.seed, epoch_number, *self.phase.name.encode()])
        shared_seed, *rank_seeds = seed_sequence.generate_state(1 + self.context.world_size).tolist()
        torch.manual_seed(rank_seeds[self.context.rank])
        epoch_indices = self.sample_epoch(torch.Generator().manual_seed(shared_seed))
        # Every batch is full. Leftover samples are dropped, and a dataset smaller than one batch is repeated.
        epoch_indices = epoch_indices[torch.arange(self.steps_per_epoch * self.batch_size) % len(epoch_indices)]
        for sample_indices in epoch_indices.view(self.steps_per_epoch, -1):
            yield self.read_batch(self.context.get_local_shard(sample_indices))

    def run_step(self, network: nn.Module, raw_batch: RawBatch, input_spec: InputSpec) -> Tensor:
        """Augment `raw_batch` to `input_spec`, update the weights from it, and return its detached loss."""
        return self.train_step(network, self.prepare_batch(raw_batch, input_spec))

    def train_step(self, network: nn.Module, batch: Batch) -> Tensor:
        """Update the weights from one batch, and return its detached loss."""
        with nullcontext() if self.phase.is_quantized else self.context.autocast_bfloat16():
            loss = self.compute_loss(network, batch)
        loss.backward()  # type: ignore[no-untyped-call]
        nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM, foreach=self.context.device.type != "mps")
        self.optimizers.step(self.phase.compute_learning_rate(self.progress))
        return loss.detach()

    @cached_property
    def _sample_table(self) -> SampleTable:
        return self.create_sample_table()

    def _create_optimizers(self) -> Optimizers:
        return Optimizers(self.network, self.recipe, self.phase.weight_decay, self.phase.scale_learning_rate)

    def _train_remaining_epochs(self, checkpoint_path: Path) -> None:
        parallel_network = self.context.wrap_data_parallel(self.network)
        # Progress is weighted by image area, so that the time estimate allows for the larger images of later epochs.
        epoch_costs = [spec.pixel_count / self.recipe.input_spec.pixel_count for spec in self.phase.input_specs]
        with create_progress_bar() as progress_bar:
            bar_id = progress_bar.add_task("", total=math.fsum(epoch_costs))
            progress_bar.update(bar_id, completed=math.fsum(epoch_costs[: len(self.history) - 1]))
            while len(self.history) <= self.phase.epochs and not self.should_stop_early():
                epoch_number, start_time, losses = len(self.history), time.monotonic(), []
                progress_bar.update(bar_id, description=f"{self.phase.name} epoch {epoch_number}/{self.phase.epochs}")
                for loss in self._train_epoch(parallel_network, epoch_number):
                    losses.append(loss)
                    progress_bar.advance(bar_id, epoch_costs[epoch_number - 1] / self.steps_per_epoch)
                self.finish_epoch(epoch_number)
                self._validate_epoch(float(self.context.all_reduce_mean(torch.stack(losses).mean())), start_time)
                self._print_epoch(self.history[-1])
                if self.context.is_main_process:
                    self._save_checkpoint(checkpoint_path)

    def _train_epoch(self, network: nn.Module, epoch_number: int) -> Iterator[Tensor]:
        """Run the steps of one epoch, and yield the loss of each."""
        network.train()
        self.optimizers.update_rate_scales()
        for step_index, raw_batch in enumerate(self.iterate_raw_batches(epoch_number)):
            self.progress = (epoch_number - 1 + (step_index + 0.5) / self.steps_per_epoch) / self.phase.epochs
            yield self.run_step(network, raw_batch, self.phase.input_specs[epoch_number - 1])

    def _validate_epoch(self, train_loss: float | None, start_time: float) -> None:
        """Append the epoch's metrics to `history`, and copy the weights if it is the best epoch so far."""
        if train_loss is not None and not np.isfinite(train_loss):
            raise InputError(f"Training diverged: the loss is {train_loss}. Lower learning_rate in the recipe.")
        self.context.broadcast_buffers(self.network)
        val_loss, val_top1 = self.context.run_on_main_process(self.compute_validation_metrics)
        seconds = time.monotonic() - start_time
        self.history.append(EpochMetrics(len(self.history), train_loss, val_loss, val_top1, seconds))
        if self.select_best_epoch() is self.history[-1]:
            self.best_weights = copy.deepcopy(self.network.state_dict())

    def _print_epoch(self, epoch: EpochMetrics) -> None:
        input_spec = self.phase.input_specs[epoch.number - 1]
        top1_text = "" if epoch.val_top1 is None else f"val top-1 {epoch.val_top1:.2%}, "
        print_status(
            f"{self.phase.name} epoch {epoch.number}/{self.phase.epochs} at {input_spec}: "
            f"loss {epoch.train_loss:.3f}, val loss {epoch.val_loss:.3f}, {top1_text}{epoch.seconds:.0f} s"
        )

    def _save_checkpoint(self, path: Path) -> None:
        tensors = (
            add_key_prefix("network", self.network.state_dict())
            | add_key_prefix("best", self.best_weights)
            | add_key_prefix("optimizer", self.optimizers.state_dict())
        )
        save_with_history(path, tensors, self.history)

    def _load_checkpoint(self, path: Path) -> None:
        tensors, metadata = load_tensors(path)
        self.network.load_state_dict(select_by_prefix("network", tensors))
        self.best_weights = select_by_prefix("best", tensors)
        # Brevitas replaces its learned scale parameters in `load_state_dict`, so create the optimizers afterwards.
        self.network.to(self.context.device)
        self.optimizers = self._create_optimizers()
        self.optimizers.load_state_dict(select_by_prefix("optimizer", tensors))
        self.history = [EpochMetrics(**fields) for fields in metadata["history"]]
        print_status(f"Resuming after {self.phase.name} epoch {self.history[-1].number}.")


def save_with_history(path: Path, tensors: dict[str, Tensor], history: list[EpochMetrics], **metadata: object) -> None:
    """Write `tensors` to the safetensors file `path`, with `metadata` and `history` in its header."""
    save_tensors(path, tensors, metadata | {"history": [asdict(epoch) for epoch in history]})
