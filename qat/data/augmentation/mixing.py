"""MixUp (Zhang et al., 2018) and CutMix (Yun et al., 2019), drawn separately for each sample."""

from torch import Tensor

from qat.data.augmentation.sampling import StratifiedSample, sample_boxes, sample_symmetric_beta
from qat.runs.recipe import Augmentation

# MixUp and CutMix draw the weight of the second image from the distribution Beta(alpha, alpha).
MIXUP_ALPHA = 0.2
CUTMIX_ALPHA = 1.0


def mix_batch(augmentation: Augmentation, spatial_tensors: list[Tensor], global_tensors: list[Tensor]) -> None:
    """Randomly apply CutMix, MixUp or neither, in place. Each sample is mixed with the previous one in the batch.

    `spatial_tensors` are NHWC: first the images, then any feature maps that are aligned with them. `global_tensors`
    have one value or vector per sample, such as a soft label, and are interpolated with the weight of the mixed-in
    image.
    """
    if not (probability := augmentation.cutmix + augmentation.mixup):
        return
    images = spatial_tensors[0]
    sample = StratifiedSample(len(images), images.device)
    subset = sample.select(0, probability)
    indices, previous_indices = subset.indices, (subset.indices - 1) % len(images)
    is_cutmix = sample.sorted_values[: len(indices)] < augmentation.cutmix
    # A sample has an empty box unless it gets CutMix, and a MixUp weight of 0 unless it gets MixUp.
    boxes = sample_boxes(sample_symmetric_beta(indices, CUTMIX_ALPHA) * is_cutmix)
    mixup_weights = sample_symmetric_beta(indices, MIXUP_ALPHA) * (subset.is_selected & ~is_cutmix)
    weight_maps = [
        boxes.compute_masks(*tensor.shape[1:]).add_(mixup_weights.view(-1, 1, 1, 1)) for tensor in spatial_tensors
    ]
    mean_weights = weight_maps[0].mean((1, 2, 3))
    global_weights = [mean_weights.view(-1, *[1] * (tensor.ndim - 1)) for tensor in global_tensors]
    for tensor, weights in zip(spatial_tensors + global_tensors, weight_maps + global_weights, strict=True):
        previous_rows = tensor.index_select(0, previous_indices)
        tensor[indices] = tensor.index_select(0, indices).lerp_(previous_rows, weights.to(tensor.dtype))
