"""A file of decoded and resized images, so that training decodes each image only once."""

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from firmware_gen.imaging.image_hash import compute_image_hash
from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.imaging.preprocessing import Pixels, convert_channels, decode_image, resize_to_input
from firmware_gen.storage.files import open_atomic
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import track_progress
from firmware_gen.utils.threads import map_in_threads


class PixelCache:
    """Consecutive uint8 images of shape `input_spec.shape`, without a header.

    The file is not memory-mapped, because mapped pages would make the process's resident size grow with the dataset.
    """

    def __init__(self, path: Path, input_spec: InputSpec) -> None:
        self.path = path
        self.input_spec = input_spec

    def __len__(self) -> int:
        return self.path.stat().st_size // self.input_spec.byte_count

    def write_images(self, paths: Sequence[Path], bit_depth: int | None = None) -> list[bytes]:
        """Cache the images in `paths`, and return their perceptual hashes. `bit_depth` is passed to `decode_image`."""
        with open_atomic(self.path) as file:
            image_hashes, errors = self._decode_to_file(paths, file, bit_depth, compute_hashes=True)
            if errors:
                raise InputError("\n  ".join([f"Fix or remove these {len(errors)} files:", *errors]))
        return image_hashes

    def write_readable_images(self, paths: Sequence[Path], bit_depth: int | None = None) -> list[str]:
        """Cache the readable images in `paths`, and return an error message for each unreadable one."""
        with open_atomic(self.path) as file:
            _, errors = self._decode_to_file(paths, file, bit_depth, compute_hashes=False)
        return errors

    def read(self, indices: Sequence[int], input_spec: InputSpec | None = None) -> Pixels:
        """Return the images at `indices` as an NHWC array, resized to `input_spec` if it is given."""
        batch = np.empty((len(indices), *self.input_spec.shape), np.uint8)
        with self.path.open("rb") as file:
            for image, index in zip(batch, indices, strict=True):
                file.seek(index * image.nbytes)
                if file.readinto(image.data) != image.nbytes:
                    raise InputError(f"{self.path} is truncated. Delete it, and it will be rebuilt.")
        return np.stack([resize_to_input(image, input_spec) for image in batch]) if input_spec else batch

    def _decode_to_file(
        self, paths: Sequence[Path], file: BinaryIO, bit_depth: int | None, compute_hashes: bool
    ) -> tuple[list[bytes], list[str]]:
        """Append the readable images to `file`. Return their hashes, and an error for each unreadable image."""

        def load_image(path: Path) -> tuple[Pixels, bytes] | InputError:
            try:
                pixels = decode_image(path, bit_depth)
            except InputError as error:
                return error
            resized_pixels = convert_channels(resize_to_input(pixels, self.input_spec), self.input_spec)
            return resized_pixels, compute_image_hash(pixels) if compute_hashes else b""

        image_hashes, errors = [], []
        for result in track_progress(map_in_threads(load_image, paths), "Reading images", len(paths)):
            if isinstance(result, InputError):
                errors.append(str(result))
            else:
                pixels, image_hash = result
                file.write(pixels.data)
                image_hashes.append(image_hash)
        return image_hashes, errors
