import numpy as np
import pytest
import torch

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.imaging.preprocessing import convert_to_grayscale
from qat.data.augmentation.batch_transforms import sample_random_views
from qat.data.augmentation.mixing import mix_batch
from qat.data.augmentation.rand_augment import COLOR_OPERATIONS
from qat.runs.recipe import Augmentation

# `untouched` is the probability that an image skips cropping, shifting, rotation and color jitter.
DISABLED = {"untouched": 0, "crop_area": 1, "flip_horizontal": False, "rotation": 0, "color_jitter": 0}
PIXELS = torch.randint(30, 220, (16, 24, 24, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


def augment_batch(**settings):
    """Return PIXELS and their one-hot targets after only the augmentations that `settings` enables."""
    torch.manual_seed(0)
    augmentation, targets = Augmentation(**DISABLED | settings), torch.eye(16)
    images, _ = sample_random_views(PIXELS, augmentation, InputSpec.square(24))
    mix_batch(augmentation, [images], [targets])
    return images, targets


@pytest.mark.parametrize(
    "settings", [{}, {"untouched": 1, "crop_area": 0.3, "rotation": 30, "shift": 0.2, "color_jitter": 0.5}], ids=str
)
def test_disabled_or_skipped_augmentation_preserves_pixels(settings):
    assert torch.allclose(augment_batch(**settings)[0], PIXELS.float(), atol=0.01)


@pytest.mark.parametrize(
    "settings",
    [
        *({name: True} for name in ("flip_horizontal", "flip_vertical", "quarter_turns")),
        *({name: 0.5} for name in ("crop_area", "shift", "color_jitter", "erasing")),
        *({name: 1} for name in ("mixup", "cutmix", "rand_augment_operations")),
        {"rotation": 20},
    ],
    ids=str,
)
def test_augmentation_changes_images_and_keeps_pixels_and_targets_valid(settings):
    images, targets = augment_batch(**settings)
    assert not torch.allclose(images, PIXELS.float(), atol=0.02)
    assert 0 <= images.min() <= images.max() <= 255
    assert torch.allclose(targets.sum(1), torch.ones(16))


def test_cutmix_target_weight_equals_retained_pixel_fraction():
    images, targets = augment_batch(cutmix=1)
    retained_fraction = torch.isclose(images, PIXELS.float(), atol=0.01).all(3).float().mean((1, 2))
    assert torch.allclose(targets.diagonal(), retained_fraction, atol=0.001)


def test_erasing_has_its_probability_and_area_range():
    torch.manual_seed(0)
    pixels = torch.zeros(200, 40, 60, 3, dtype=torch.uint8)
    images, _ = sample_random_views(pixels, Augmentation(**DISABLED, erasing=0.25), InputSpec(40, 60))
    erased_fractions = (images == 128).float().mean((1, 2, 3))
    erased_fractions = erased_fractions[erased_fractions > 0]
    assert len(erased_fractions) == 50
    assert 0.01 < erased_fractions.min() < 0.06 and 0.28 < erased_fractions.max() < 0.36


@pytest.mark.parametrize("operation", COLOR_OPERATIONS, ids=lambda operation: operation.__name__)
def test_color_operation_changes_images_within_valid_range(operation):
    images = operation(PIXELS.float(), torch.full((16, 1, 1, 1), 0.5))
    assert not np.allclose(images, PIXELS)
    assert 0 <= images.min() <= images.max() <= 255


@pytest.mark.parametrize("source_size", [(32, 96), (64, 64)], ids=str)
@pytest.mark.parametrize(
    "settings", [{}, {"quarter_turns": True}, {"rotation": 180}, {"rand_augment_operations": 1}], ids=str
)
def test_view_of_a_non_square_image_is_not_distorted(settings, source_size):
    torch.manual_seed(0)
    pixels, (source_height, source_width) = torch.zeros(56, *source_size, 1, dtype=torch.uint8), source_size
    _, transforms = sample_random_views(pixels, Augmentation(**DISABLED | settings), InputSpec(16, 48, 1))
    # From output pixels to source pixels. Without distortion, the two singular values of each matrix are equal.
    matrices = torch.tensor([[source_width], [source_height]]) * transforms[:, :2, :2] / torch.tensor([48, 16])
    largest, smallest = torch.linalg.svdvals(matrices).T
    # RandAugment's default shear factor is 0.09.
    assert (largest / smallest).max() < (1.1 if "rand_augment_operations" in settings else 1.001)


def test_rgb_pixels_give_grayscale_views():
    images, _ = sample_random_views(PIXELS, Augmentation(**DISABLED), InputSpec(24, 24, 1))
    assert np.allclose(images, convert_to_grayscale(PIXELS.numpy()), atol=1)


@pytest.mark.parametrize("operation", COLOR_OPERATIONS, ids=lambda operation: operation.__name__)
def test_color_operation_treats_a_gray_image_like_its_rgb_copy(operation):
    gray, magnitude = PIXELS[..., :1].float(), torch.full((16, 1, 1, 1), 0.5)
    assert torch.allclose(operation(gray, magnitude), operation(gray.repeat(1, 1, 1, 3), magnitude), atol=0.01)
