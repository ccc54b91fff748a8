"""Caches images that have no labels.

These images come from the `--data` of `qat pretrain`, or from three options of `qat train`: `--unknown`
(out-of-distribution images), `--unlabelled` (images for distillation) and `--backgrounds` (replacement backgrounds).
"""

from collections.abc import Sequence
from pathlib import Path

from firmware_gen.datasets.archives import extract_to_cache
from firmware_gen.datasets.directories import walk_images
from firmware_gen.datasets.downloads import PUBLIC_DATASETS, download_dataset
from firmware_gen.imaging.bit_depth import detect_bit_depth
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status
from qat.data.pixel_cache import PixelCache

MAX_PRINTED_ERRORS = 10


def cache_unlabeled_images(sources: Sequence[str], cache: PixelCache, min_bit_depth: int | None = None) -> None:
    """Write the images in `sources` to `cache`. Unreadable files are reported and skipped, since no metric needs them.

    The bit depth of 16-bit files is detected from their sample values, so dark images can give too low a value. Pass
    the labeled images' bit depth as `min_bit_depth`, so that all images from one camera are scaled alike.
    """
    paths = [path for source in sources for path in list_image_paths(source)]
    bit_depth = max(filter(None, (detect_bit_depth(paths), min_bit_depth)), default=None)
    if errors := cache.write_readable_images(paths, bit_depth):
        print_status(
            "\n  ".join([f"Files skipped, since they cannot be read: {len(errors):,}.", *errors[:MAX_PRINTED_ERRORS]])
        )
    if not len(cache):
        cache.path.unlink()
        raise InputError(f"None of the images in {', '.join(sources)} can be read.")


def list_image_paths(source: str) -> list[Path]:
    if source in PUBLIC_DATASETS:
        # A public dataset's test split is never trained on.
        root = download_dataset(source)
        return list(walk_images(root / "train" if (root / "train").is_dir() else root))
    paths = list(walk_images(Path(source) if Path(source).is_dir() else extract_to_cache(Path(source))))
    if not paths:
        raise InputError(f"{source} contains no images.")
    return paths
