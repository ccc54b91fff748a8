"""Finds and loads the initial weights that `--init` names: a backbone, an earlier run or a shipped model.

A backbone is the output of `qat pretrain`, and a run is the output of `qat train`. A shipped model is a backbone or a
run that is installed with this package. Finding one does not import PyTorch.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from firmware_gen.storage.model_files import SHIPPED_DIRECTORY, find_model
from firmware_gen.utils.errors import InputError
from qat.runs.directory import BackboneDirectory, RunDirectory

if TYPE_CHECKING:
    from torch import Tensor, nn

DEFAULT_BACKBONE = SHIPPED_DIRECTORY / "general"
MISMATCH_HINT = "--init needs the network to have the same layers as when that run was trained."


def find_init_checkpoint(name: str | Path) -> RunDirectory:
    """Return the backbone or run `name`. An existing path takes precedence over a shipped model of the same name."""
    shipped_names = [directory.name for directory in SHIPPED_DIRECTORY.iterdir()]
    may_be_shipped = str(name) in shipped_names and not RunDirectory(Path(name)).is_started
    for directory in [Path(name), SHIPPED_DIRECTORY / name] if may_be_shipped else [Path(name)]:
        if (backbone := BackboneDirectory(directory)).is_started:
            if not backbone.is_finished:
                raise InputError(f"{name} is an unfinished backbone. Finish it with `qat pretrain --resume`.")
            return backbone
    run = RunDirectory(find_model(name).directory)
    if not (run.is_started and run.float_weights.exists()):
        raise InputError(f"{name} has no float weights. Use a run directory, a backbone or a shipped model's name.")
    return run


def load_init_weights(checkpoint: RunDirectory, network: nn.Module, labels: Sequence[str | None]) -> None:
    """Load the float weights of `checkpoint` into `network`, whose outputs are `labels`.

    The rows of per-class tensors are matched by label. A class that `checkpoint` lacks starts with zero weights.
    The first convolution is converted if only one of the two networks is grayscale.
    """
    import torch

    from qat.layers import InputAdapter, convert_stem_weight, get_class_axes, reset_classifier
    from qat.runs.weights import load_tensors

    weights, metadata = load_tensors(checkpoint.float_weights)
    if isinstance(network, InputAdapter):
        network.migrate_keys(weights)
    reset_classifier(network)
    class_axes = get_class_axes(network)
    stored_indices = {label: index for index, label in enumerate(metadata.get("labels", ()))}
    for key, initial_tensor in network.state_dict().items():
        if key in weights and _differs_only_in_image_channels(weights[key], initial_tensor):
            weights[key] = convert_stem_weight(weights[key], initial_tensor.shape[1])
        if key not in weights or not _differs_only_in_class_count(weights[key], initial_tensor, len(labels)):
            shape = list(initial_tensor.shape)
            raise InputError(f"{checkpoint.display_name} has no weights of shape {shape} for {key}. {MISMATCH_HINT}")
        if (axis := class_axes.get(key)) is not None:
            rows = [
                weights[key].select(axis, stored_indices[label]) if label in stored_indices else initial_row
                for label, initial_row in zip(labels, initial_tensor.unbind(axis), strict=True)
            ]
            weights[key] = torch.stack(rows, axis)
        elif weights[key].shape != initial_tensor.shape:
            # This tensor belongs to an auxiliary head. The logits do not depend on it, so it keeps its initial value.
            weights[key] = initial_tensor
    if unexpected_keys := weights.keys() - network.state_dict().keys():
        key = min(unexpected_keys)
        raise InputError(f"{checkpoint.display_name} has weights for {key}, which the network lacks. {MISMATCH_HINT}")
    network.load_state_dict(weights)


def _differs_only_in_image_channels(stored_tensor: Tensor, initial_tensor: Tensor) -> bool:
    return (
        stored_tensor.ndim == initial_tensor.ndim == 4
        and {stored_tensor.shape[1], initial_tensor.shape[1]} == {1, 3}
        and stored_tensor[:, 0].shape == initial_tensor[:, 0].shape
    )


def _differs_only_in_class_count(stored_tensor: Tensor, initial_tensor: Tensor, class_count: int) -> bool:
    length_pairs = zip(stored_tensor.shape, initial_tensor.shape, strict=False)
    return stored_tensor.ndim == initial_tensor.ndim and all(
        length in (stored_length, class_count) for stored_length, length in length_pairs
    )
