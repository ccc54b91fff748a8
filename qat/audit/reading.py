"""Decodes each image once, for its features, its perceptual hash and its thumbnail."""

from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import IO

import numpy as np

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.imaging.image_hash import compute_image_hash
from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.imaging.preprocessing import Pixels, convert_channels, decode_image, resize_to_input
from firmware_gen.report.html import encode_thumbnail_url
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import track_progress
from firmware_gen.utils.threads import map_in_threads

# A small batch keeps the feature maps in the CPU's cache.
BATCH_SIZE = 16


class ThumbnailStore:
    """Holds thumbnails in `file`, because the images that a report shows are known only after all have been read."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.offset_by_path: dict[Path, int] = {}

    def add_url(self, path: Path, url: str) -> None:
        """Store the data URL `url`. All calls must precede the first call of `read_url`."""
        self.offset_by_path[path] = self.file.tell()
        self.file.write(f"{url}\n".encode())

    def read_url(self, path: str) -> str:
        self.file.seek(self.offset_by_path[Path(path)])
        return self.file.readline().decode().rstrip()


class ImageReader:
    def __init__(self, input_spec: InputSpec, bit_depth: int | None, thumbnails: ThumbnailStore | None) -> None:
        self.input_spec, self.bit_depth, self.thumbnails = input_spec, bit_depth, thumbnails
        # The readable images so far and their hashes, in the order of the batches' rows.
        self.images: list[ImageRecord] = []
        self.image_hashes: list[bytes] = []
        # One message for each unreadable file.
        self.errors: list[str] = []

    def read_batches(self, images: Sequence[ImageRecord]) -> Iterator[Pixels]:
        """Yield the readable `images` in batches that match `input_spec`. Raise InputError if none is readable."""
        yield from map(np.stack, batched(self._read_images(images), BATCH_SIZE, strict=False))
        if not self.images:
            raise InputError(f"None of the {len(images):,} images is readable. For example: {min(self.errors)}")

    def _read_images(self, images: Sequence[ImageRecord]) -> Iterator[Pixels]:
        results = track_progress(map_in_threads(self._read_image, images), "Reading images", len(images))
        for result, image in zip(results, images, strict=True):
            if isinstance(result, InputError):
                self.errors.append(str(result))
                continue
            pixels, image_hash, thumbnail_url = result
            self.images.append(image)
            self.image_hashes.append(image_hash)
            if self.thumbnails:
                self.thumbnails.add_url(image.path, thumbnail_url)
            yield pixels

    def _read_image(self, image: ImageRecord) -> tuple[Pixels, bytes, str] | InputError:
        try:
            pixels = decode_image(image.path, self.bit_depth)
        except InputError as error:
            return error
        resized_pixels = convert_channels(resize_to_input(pixels, self.input_spec), self.input_spec)
        return resized_pixels, compute_image_hash(pixels), encode_thumbnail_url(pixels) if self.thumbnails else ""
