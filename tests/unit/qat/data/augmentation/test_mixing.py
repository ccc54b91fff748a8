import pytest
import torch

from qat.data.augmentation.mixing import mix_batch
from qat.runs.recipe import Augmentation


def create_one_hot_images(batch_size, height, width):
    """Return non-contiguous NHWC images whose channel i is the weight of the original image i."""
    return torch.eye(batch_size)[:, :, None, None].repeat(1, 1, height, width).permute(0, 2, 3, 1)


@pytest.mark.parametrize(("mixup", "cutmix"), [(1, 0), (0, 1), (0.3, 0.35), (0.8, 0.8)])
def test_all_tensors_are_mixed_with_the_weights_of_the_pixels(mixup, cutmix):
    torch.manual_seed(0)
    images, feature_maps = create_one_hot_images(9, 36, 60), create_one_hot_images(9, 12, 20)
    targets, scalars = torch.eye(9), torch.arange(9.0)
    mix_batch(Augmentation(mixup=mixup, cutmix=cutmix), [images, feature_maps], [targets, scalars])
    assert targets.diagonal().min() < 0.9
    assert torch.allclose(targets, images.mean((1, 2)), atol=1e-4)
    assert torch.allclose(scalars, targets @ torch.arange(9.0), atol=1e-4)
    assert torch.allclose(feature_maps, images[:, 1::3, 1::3])
    # Only an image and the previous one contribute, even if that one is mixed too.
    assert torch.allclose(targets.diagonal() + targets.roll(1, 1).diagonal(), torch.ones(9))


def test_mixup_and_cutmix_have_their_probabilities():
    torch.manual_seed(0)
    images = torch.rand(1000, 16, 16, 1)
    original_images = images.clone()
    mix_batch(Augmentation(mixup=0.2, cutmix=0.3), [images], [])
    is_original, is_previous = images == original_images, images == original_images.roll(1, 0)
    is_unchanged = is_original.all((1, 2, 3))
    is_cutmix = (is_original | is_previous).all((1, 2, 3)) & ~is_unchanged
    # A few weights round to 0 or 1.
    assert float(is_unchanged.float().mean()) == pytest.approx(0.5, abs=0.02)
    assert float(is_cutmix.float().mean()) == pytest.approx(0.3, abs=0.02)
