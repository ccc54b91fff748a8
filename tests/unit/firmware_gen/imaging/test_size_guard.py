"""`decode_image` has its own limit on an image's pixel count, and leaves Pillow's process-wide limit unchanged."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from firmware_gen.imaging import preprocessing
from firmware_gen.imaging.bit_depth import find_max_sample
from firmware_gen.imaging.preprocessing import decode_image
from firmware_gen.imaging.size_guard import suppress_size_warning
from firmware_gen.utils.errors import InputError

# These tests need Pillow's HEIF plugin only to save HEIC files. `decode_image` does not need it to be registered.
pillow_heif.register_heif_opener()

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
FILE_NAMES = "a.jpg", "a.png", "a.tiff", "a.webp", "a.gif", "a.heic"


def test_errors_for_truncated_and_oversized_images_name_the_file(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "valid.jpg")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "valid.jpg").read_bytes()[:900])
    (tmp_path / "huge.ppm").write_bytes(b"P6 20000 20000 255 ")
    for name, expected_message in (("truncated.jpg", "cannot be read"), ("huge.ppm", "250,000,000 pixels, the limit")):
        with pytest.raises(InputError, match=f"{name}.*{expected_message}"):
            decode_image(tmp_path / name)


def test_limit_applies_when_pillow_limit_is_disabled(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    (tmp_path / "huge.ppm").write_bytes(b"P6 20000 20000 255 ")
    with pytest.raises(InputError, match="250,000,000 pixels, the limit"):
        decode_image(tmp_path / "huge.ppm")


def test_importing_and_decoding_do_not_modify_pillow(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.heic")
    script = (
        "from PIL import Image\n"
        "get_state = lambda: (Image.MAX_IMAGE_PIXELS, Image._decompression_bomb_check)\n"
        "initial_state = get_state()\n"
        "from firmware_gen.imaging.preprocessing import decode_image\n"
        "print(decode_image('a.heic').shape, get_state() == initial_state, 'HEIF' in Image.OPEN)\n"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"(30, 40, 3) True False\n"


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("action", ["always", "error"])
def test_size_warning_is_suppressed_only_for_the_decoding_call(name, action, tmp_path, monkeypatch):
    path = tmp_path / name
    Image.fromarray(PIXELS).save(path)
    expected_pixels, convert_to_rgb, warning_types = decode_image(path), preprocessing._convert_to_rgb, []

    def record_warning_types():
        try:
            Image.open(path).close()
        except Image.DecompressionBombWarning as error:
            warning_types.append({type(error)})
        else:
            warning_types.append({warning.category for warning in caught_warnings})
            caught_warnings.clear()

    def open_in_other_thread_then_convert(image):
        assert not caught_warnings
        executor.submit(record_warning_types).result()
        return convert_to_rgb(image)

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(preprocessing, "_convert_to_rgb", open_in_other_thread_then_convert)
    with (
        warnings.catch_warnings(record=True, action=action, category=Image.DecompressionBombWarning) as caught_warnings,
        ThreadPoolExecutor(1) as executor,
    ):
        assert np.array_equal(decode_image(path), expected_pixels)
        assert not caught_warnings
        record_warning_types()
    # The first entry is from the other thread during decoding, and the second from this thread afterwards.
    assert warning_types == [{Image.DecompressionBombWarning}] * 2


def test_other_warnings_are_not_suppressed():
    with pytest.warns(UserWarning, match="unrelated"), suppress_size_warning():
        warnings.warn("unrelated", stacklevel=1)


@pytest.mark.parametrize("name", FILE_NAMES)
def test_image_over_pillow_limit_is_decoded_while_other_threads_keep_that_limit(name, tmp_path, monkeypatch):
    path = tmp_path / name
    Image.fromarray(PIXELS).save(path)
    expected_pixels, exception_types = decode_image(path), set()
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 400)
    with ThreadPoolExecutor(2) as executor:
        decoding = executor.submit(decode_image, path)
        while not (exception_types and decoding.done()):
            exception_types.add(type(executor.submit(Image.open, path).exception()))
            wait([decoding], timeout=0.02)
    assert np.array_equal(decoding.result(), expected_pixels)
    assert exception_types == {Image.DecompressionBombError}


def test_image_over_pillow_limit_is_decoded_in_daemonic_worker_of_script_without_main_guard(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    (tmp_path / "script.py").write_text(
        "import multiprocessing\n"
        "from PIL import Image\n"
        "from firmware_gen.imaging.preprocessing import decode_image\n"
        "print('started', flush=True)\n"
        "Image.MAX_IMAGE_PIXELS = 400\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool:\n"
        "    print(pool.apply(decode_image, ['a.png']).shape)\n"
    )
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path) == b"started\n(30, 40, 3)\n"


def test_bit_depth_is_detected_in_image_over_pillow_limit(tmp_path, monkeypatch):
    Image.fromarray(np.full((30, 40), 4000, np.uint16)).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 400)
    assert find_max_sample(tmp_path / "a.png") == 4000


def test_avif_limit_is_half_of_pillow_limit(tmp_path, monkeypatch):
    Image.fromarray(PIXELS).save(tmp_path / "a.avif")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2400)
    assert decode_image(tmp_path / "a.avif").shape == PIXELS.shape
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2398)
    with pytest.raises(InputError, match="more than 1,199 pixels"):
        decode_image(tmp_path / "a.avif")
