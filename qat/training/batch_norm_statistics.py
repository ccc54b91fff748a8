"""Re-estimates BatchNorm statistics on unaugmented training images, at the start and the end of fine-tuning.

At the start, the pretrained statistics do not match the new dataset. Training mode uses batch statistics, so even the
first step would compute a different function than the pretrained network does. At the end, the running statistics lag
behind the weights and describe augmented images.
"""

from collections import Counter
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from qat.data.batches import DatasetSplit, normalize_pixels
from qat.layers import BATCH_NORM_LAYERS, BatchNorm, FoldableBatchNorm
from qat.runs.recipe import Recipe

MAX_IMAGE_COUNT = 256

Norm = nn.BatchNorm1d | nn.BatchNorm2d


def recalibrate_batch_norms(network: nn.Module, train_split: DatasetSplit, recipe: Recipe) -> None:
    """Replace the running statistics with those that the current weights produce on `train_split`."""
    _estimate_statistics(network, train_split, recipe, preserve_function=False)


def reparameterize_batch_norms(network: nn.Module, train_split: DatasetSplit, recipe: Recipe) -> None:
    """Recalibrate the running statistics, and adjust each weight and bias so that inference is unchanged.

    Training mode then computes almost the same function as evaluation mode.
    """
    _estimate_statistics(network, train_split, recipe, preserve_function=True)


@torch.no_grad()
def _estimate_statistics(
    network: nn.Module, train_split: DatasetSplit, recipe: Recipe, preserve_function: bool
) -> None:
    # A module can freeze a BatchNorm by overriding `train`. Such layers are skipped.
    device_by_norm = {
        layer: layer.running_mean.device
        for layer in network.train().modules()
        if isinstance(layer, BATCH_NORM_LAYERS) and layer.training and layer.running_mean is not None
    }
    network.eval()
    if not device_by_norm:
        return
    batch_counts = Counter[Norm]()

    def update_statistics(norm: Norm, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].movedim(-1, 1) if isinstance(norm, BatchNorm) else inputs[0]
        # Skip a FoldableBatchNorm (a BatchNorm that the ONNX importer added) with a 1x1 input, because it never updates
        # its statistics. If `preserve_function` is set, also skip a norm without a weight and bias, because it cannot
        # compensate for new statistics.
        is_affine = isinstance(norm.weight, nn.Parameter) and isinstance(norm.bias, nn.Parameter)
        if (isinstance(norm, FoldableBatchNorm) and x.shape[2:] == (1, 1)) or (preserve_function and not is_affine):
            return
        batch_counts[norm] += 1
        _accumulate_statistics(norm, x, 1 / batch_counts[norm], preserve_function)

    generator = torch.Generator().manual_seed(recipe.seed)
    sample_indices = train_split.sample_epoch(recipe.balance, generator)[:MAX_IMAGE_COUNT]
    device = next(iter(device_by_norm.values()))
    with ExitStack() as hooks:
        for norm in device_by_norm:
            hooks.enter_context(norm.register_forward_pre_hook(update_statistics))
        # Without gradients, a batch of twice the training batch size uses less memory than a training step.
        for batch_indices in sample_indices.tensor_split(max(1, len(sample_indices) // (2 * recipe.batch_size))):
            network(normalize_pixels(train_split.read_pixels(batch_indices).to(device)))


def _accumulate_statistics(norm: Norm, x: Tensor, batch_weight: float, preserve_function: bool) -> None:
    """Blend the statistics of `x` into the running statistics, weighted by `batch_weight`. Channels are on axis 1."""
    assert norm.running_mean is not None and norm.running_var is not None
    reduced_axes = [0, *range(2, x.ndim)]
    batch_mean = x.mean(reduced_axes, keepdim=True)
    batch_variance = (x - batch_mean).square_().mean(reduced_axes)
    mean = norm.running_mean.lerp(batch_mean.flatten(), batch_weight)
    # The law of total variance, over the earlier batches and this one.
    variance_of_means = batch_weight * (1 - batch_weight) * (batch_mean.flatten() - norm.running_mean).square()
    variance = norm.running_var.lerp(batch_variance, batch_weight) + variance_of_means
    if preserve_function:
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        norm.bias.add_(scale * (mean - norm.running_mean))
        norm.weight.copy_(scale * (variance + norm.eps).sqrt())
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
