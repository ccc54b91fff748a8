import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from sklearn.datasets import load_sample_images

from firmware_gen.imaging.input_spec import InputSpec, ResizeMode
from firmware_gen.imaging.preprocessing import convert_to_grayscale, find_content_rectangle, resize_to_input
from qat.data.augmentation.backgrounds import compute_foreground_mask, count_backgrounds, replace_backgrounds

GREEN, RED = (60, 130, 50), (200, 20, 20)
LEAF_BOX, SHADOW_BOX, SPOT_BOX = (24, 16, 100, 104), (40, 30, 115, 115), (55, 55, 65, 65)


def draw_leaf(background_color):
    """Return an image of a green ellipse that casts a shadow, and has a spot of `background_color`."""
    image = Image.new("RGB", (128, 128), background_color)
    draw = ImageDraw.Draw(image)
    draw.ellipse(SHADOW_BOX, tuple(level // 3 for level in background_color))
    draw.ellipse(LEAF_BOX, GREEN)
    draw.ellipse(SPOT_BOX, background_color)
    return np.asarray(image)


@pytest.mark.parametrize("background_color", [(150, 145, 150), (5, 5, 5), (250, 250, 250)])
def test_mask_includes_spots_and_excludes_shadow(background_color):
    expected_mask = Image.new("L", (128, 128))
    ImageDraw.Draw(expected_mask).ellipse(LEAF_BOX, 255)
    mask = Image.fromarray(compute_foreground_mask(draw_leaf(background_color)))
    is_foreground = np.asarray(mask.resize((128, 128))) > 127
    assert (is_foreground != (np.asarray(expected_mask) > 127)).mean() < 0.03
    assert is_foreground[60, 60]


def test_image_without_chroma_is_segmented_by_luma():
    image = Image.new("RGB", (128, 128), (220, 220, 220))
    ImageDraw.Draw(image).ellipse(LEAF_BOX, GREEN)
    expected = compute_foreground_mask(np.asarray(image)) > 127
    actual = compute_foreground_mask(convert_to_grayscale(np.asarray(image)).repeat(3, 2)) > 127
    assert expected.mean() > 0.2 and (actual != expected).mean() < 0.02


def test_letterbox_padding_is_not_taken_for_the_background():
    image, input_spec = draw_leaf((60, 60, 220)), InputSpec(128, 256, 3, ResizeMode.LETTERBOX)
    pixels = resize_to_input(image, input_spec)
    mask = compute_foreground_mask(pixels, find_content_rectangle(pixels, input_spec))
    assert not mask[:, :24].any() and not mask[:, 72:].any()
    assert np.abs(mask[:, 24:72] - compute_foreground_mask(image)[:, ::2].astype(float)).mean() < 5


def replace_with_red(image, batch_size, probability):
    """Return a batch of copies of `image` after `replace_backgrounds`, and whether each background was replaced."""
    torch.manual_seed(0)
    pixels = torch.tensor(image).repeat(batch_size, 1, 1, 1)
    masks = torch.from_numpy(compute_foreground_mask(image)).repeat(batch_size, 1, 1)
    background_count = count_backgrounds(batch_size, probability)
    backgrounds = torch.tensor(RED, dtype=torch.uint8).repeat(background_count, *image.shape[:2], 1)
    new_pixels, is_replaced = replace_backgrounds(pixels, masks, backgrounds, probability)
    assert (pixels.numpy() == image).all()
    return new_pixels.numpy(), is_replaced.numpy()


@pytest.mark.parametrize("width", [128, 111])
def test_uniform_background_is_replaced(width):
    pixels, is_replaced = replace_with_red(draw_leaf((150, 150, 150))[:, :width], 10, 1)
    assert is_replaced.all()
    for image in pixels:
        red, green, _ = image.astype(int).T
        is_background, is_leaf = red > 4 * green, green > 1.3 * red
        assert is_leaf.mean() > 0.05 and is_background.mean() > 0.2 and (is_background | is_leaf).mean() > 0.85


@pytest.mark.parametrize(("probability", "expected_counts"), [(0, {0}), (0.3, {3}), (0.301, {3}), (0.45, {4, 5})])
def test_exactly_the_reported_images_are_changed(probability, expected_counts):
    image = draw_leaf((150, 150, 150))
    pixels, is_replaced = replace_with_red(image, 10, probability)
    assert is_replaced.sum() in expected_counts
    assert np.array_equal((pixels != image).any((1, 2, 3)), is_replaced)


def test_image_without_uniform_background_or_foreground_is_unchanged():
    for image in (load_sample_images().images[1][100:356, 60:316], np.full((64, 64, 3), 90, np.uint8)):
        pixels, is_replaced = replace_with_red(image, 2, 1)
        assert (pixels == image).all() and not is_replaced.any()
