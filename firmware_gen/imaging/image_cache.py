"""Keeps resized images in memory, so that hashing, scoring and reporting share one decoding of each file."""

from pathlib import Path

from firmware_gen.imaging.bit_depth import FULL_BIT_DEPTH
from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.imaging.preprocessing import Pixels, decode_image, resize_to_input

MAX_CACHE_BYTES = 512 * 2**20


class ImageCache:
    """RGB images with the height and width of `input_spec`. Images beyond MAX_CACHE_BYTES are not stored."""

    def __init__(self, input_spec: InputSpec) -> None:
        self._input_spec = input_spec
        self._images: dict[tuple[Path, int], Pixels] = {}

    def add(self, path: Path, bit_depth: int | None, pixels: Pixels) -> Pixels:
        """Resize `pixels`, which is the result of `decode_image(path, bit_depth)`, and store and return the result."""
        resized = resize_to_input(pixels, self._input_spec)
        if (len(self._images) + 1) * resized.nbytes <= MAX_CACHE_BYTES:
            self._images[path, bit_depth or FULL_BIT_DEPTH] = resized
        return resized

    def load(self, path: Path, bit_depth: int | None) -> Pixels:
        """Return the resized image in `path`, and decode the file only if it is not cached."""
        cached = self._images.get((path, bit_depth or FULL_BIT_DEPTH))
        return self.add(path, bit_depth, decode_image(path, bit_depth)) if cached is None else cached
