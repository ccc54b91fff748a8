import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from firmware_gen.imaging.input_spec import InputSpec, ResizeMode
from firmware_gen.imaging.preprocessing import (
    compute_resize_geometry,
    decode_image,
    find_content_rectangle,
    preprocess_image,
    resize_image,
    resize_to_input,
)

# These tests register Pillow's HEIF plugin only to save HEIC files. `decode_image` does not need the registration.
pillow_heif.register_heif_opener()

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
FULL_SIZE = InputSpec(30, 40)
LOSSLESS_SAVE_OPTIONS = {
    "a.png": {},
    "a.bmp": {},
    "a.tiff": {},
    "a.webp": {"lossless": True},
    "a.HEIC": {"format": "HEIF", "quality": -1, "chroma": 444, "matrix_coefficients": 0},
    "png-content.JPG.jpg": {"format": "PNG"},
}


def build_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def test_downscaling_is_area_average_and_upscaling_is_bilinear():
    assert np.abs(resize_image(PIXELS, 10, 10) - PIXELS.reshape(10, 3, 10, 4, 3).mean((1, 3))).max() <= 1
    bilinear = np.asarray(Image.fromarray(PIXELS).resize((97, 64), Image.Resampling.BILINEAR), int)
    assert np.abs(resize_image(PIXELS, 64, 97) - bilinear).max() <= 1
    assert np.array_equal(resize_image(PIXELS, 30, 40), PIXELS)


@pytest.mark.parametrize("name", LOSSLESS_SAVE_OPTIONS)
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_lossless_formats_give_identical_pixels(name, mode, tmp_path):
    Image.fromarray(PIXELS).convert(mode).save(tmp_path / name, **LOSSLESS_SAVE_OPTIONS[name])
    assert np.array_equal(preprocess_image(tmp_path / name, InputSpec(16, 16)), resize_image(PIXELS, 16, 16))


@pytest.mark.parametrize("name", sorted(set(LOSSLESS_SAVE_OPTIONS) - {"a.bmp"}))
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(6, 1), (3, 2), (8, 3)])
def test_exif_orientation_is_applied(name, orientation, quarter_turns, tmp_path):
    rotated_image = Image.fromarray(np.rot90(PIXELS, quarter_turns))
    rotated_image.save(tmp_path / name, exif=build_exif(orientation), **LOSSLESS_SAVE_OPTIONS[name])
    assert np.array_equal(preprocess_image(tmp_path / name, FULL_SIZE), PIXELS)


def test_exif_orientation_is_applied_to_avif(tmp_path):
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "a.avif", quality=100, subsampling="4:4:4", exif=build_exif(6))
    assert np.abs(decode_image(tmp_path / "a.avif") - PIXELS.astype(int)).max() <= 3


@pytest.mark.parametrize(
    ("mode", "name"), [("L", "a.png"), ("LA", "a.png"), ("P", "a.png"), ("P", "a.gif"), ("CMYK", "a.tif")]
)
def test_color_modes_give_identical_pixels(mode, name, tmp_path):
    Image.fromarray(PIXELS[..., 0]).convert("RGB" if mode == "CMYK" else "L").convert(mode).save(tmp_path / name)
    assert np.array_equal(preprocess_image(tmp_path / name, FULL_SIZE), PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_16_bit_samples_are_scaled_to_8_bits(name, tmp_path):
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(tmp_path / name)
    assert np.array_equal(preprocess_image(tmp_path / name, FULL_SIZE), PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("source_size", "resize_mode", "expected_source", "expected_destination"),
    [
        ((240, 320), "stretch", (0, 0, 240, 320), (0, 0, 64, 96)),
        ((240, 320), "crop", (13, 0, 213, 320), (0, 0, 64, 96)),
        ((101, 400), "crop", (0, 124, 101, 152), (0, 0, 64, 96)),
        ((240, 320), "letterbox", (0, 0, 240, 320), (0, 5, 64, 85)),
        ((10, 1000), "letterbox", (0, 0, 10, 1000), (31, 0, 1, 96)),
        ((1000, 1), "letterbox", (0, 0, 1000, 1), (0, 47, 64, 1)),
    ],
)
def test_resize_geometry_is_centered_and_never_empty(source_size, resize_mode, expected_source, expected_destination):
    geometry = compute_resize_geometry(*source_size, InputSpec(64, 96, 3, ResizeMode(resize_mode)))
    assert geometry == (expected_source, expected_destination)


def test_crop_keeps_the_center():
    assert np.array_equal(resize_to_input(PIXELS, InputSpec(30, 20, 3, ResizeMode.CROP)), PIXELS[:, 10:30])


def test_letterbox_pads_with_mid_gray():
    input_spec = InputSpec(21, 20, 3, ResizeMode.LETTERBOX)
    pixels = resize_to_input(PIXELS, input_spec)
    assert np.array_equal(pixels, np.pad(resize_image(PIXELS, 15, 20), [(3, 3), (0, 0), (0, 0)], constant_values=128))
    assert find_content_rectangle(pixels, input_spec) == (3, 0, 15, 20)
    assert find_content_rectangle(np.full_like(pixels, 128), input_spec) == (0, 0, 21, 20)
