"""Tests that the whole augmentation runs on any batch shape, and that a CUDA graph could capture it."""

import pytest
import torch

from firmware_gen.imaging.input_spec import InputSpec
from qat.data.augmentation.backgrounds import MASK_SIZE, count_backgrounds, replace_backgrounds
from qat.data.augmentation.batch_transforms import sample_random_views
from qat.data.augmentation.camera import apply_camera_corruptions
from qat.data.augmentation.mixing import mix_batch
from qat.runs.recipe import Augmentation
from tests.support.host_sync import forbid_host_synchronization

AUGMENTATION = Augmentation(
    shift=0.1, flip_vertical=True, quarter_turns=True, rand_augment_operations=2, erasing=0.3, mixup=0.3, cutmix=0.3
)


def augment_random_batch(batch_size, height, width, channel_count, device):
    def sample_pixels(*shape):
        return torch.randint(256, shape, dtype=torch.uint8, device=device)

    pixels, masks = sample_pixels(batch_size, 40, 40, channel_count), sample_pixels(batch_size, MASK_SIZE, MASK_SIZE)
    backgrounds = sample_pixels(count_backgrounds(batch_size, AUGMENTATION.backgrounds), 40, 40, channel_count)
    pixels, _ = replace_backgrounds(pixels, masks, backgrounds, AUGMENTATION.backgrounds)
    images, transforms = sample_random_views(pixels, AUGMENTATION, InputSpec(height, width, channel_count))
    apply_camera_corruptions(images, AUGMENTATION.camera)
    mix_batch(AUGMENTATION, [images], [torch.eye(batch_size, device=device)])
    return images, transforms


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("channel_count", [3, 1])
def test_augmentation_needs_no_host_synchronization_after_first_call(channel_count, device):
    augment_random_batch(5, 21, 30, channel_count, device)
    with forbid_host_synchronization():
        images, transforms = augment_random_batch(5, 21, 30, channel_count, device)
    assert (images.device.type, transforms.device.type) == (device, device)


@pytest.mark.parametrize("shape", [(1, 32, 32), (2, 1, 1), (3, 5, 47), (29, 33, 16)], ids=str)
@pytest.mark.parametrize("channel_count", [3, 1])
def test_any_batch_shape_gives_contiguous_images_in_valid_range(channel_count, shape):
    torch.manual_seed(0)
    for _ in range(10):
        images, transforms = augment_random_batch(*shape, channel_count, "cpu")
        assert (images.shape, transforms.shape) == ((*shape, channel_count), (shape[0], 3, 3))
        assert images.is_contiguous() and images.dtype == torch.float32
        assert 0 <= images.min() <= images.max() <= 255
