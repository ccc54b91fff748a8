"""The leakage index, stored as seen.json: the perceptual hashes of the images in each split of a model's dataset.

Evaluation and fine-tuning use it to keep a model's training images, and copies of them, out of the test split.
"Format 1" is the first version of the stored files. It has no seen.json, and lists images only by path.
"""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.datasets.manifest import read_bit_depth, read_manifest
from firmware_gen.imaging.bit_depth import BIT_DEPTHS, FULL_BIT_DEPTH, find_max_sample
from firmware_gen.imaging.image_hash import BASE_BYTES, LUMA_RECORD, get_digest, hash_image_files
from firmware_gen.imaging.near_duplicates import find_originals, find_similar_pairs
from firmware_gen.storage.files import read_record, write_record
from firmware_gen.storage.formats import migrate_leakage_index
from firmware_gen.storage.model_files import ModelFiles
from firmware_gen.utils.errors import DamagedFileError
from firmware_gen.utils.threads import map_in_threads

# In order of precedence: an image that occurs in several splits is attributed to the first of them.
SPLITS = ("train", "val", "test")
# The splits that influence the weights.
TRAINING_SPLITS = ("train", "val")


@dataclass
class LeakageIndex:
    hashes_by_split: dict[str, list[bytes]] = field(default_factory=lambda: {split: [] for split in SPLITS})
    # For format 1: the split of each image that cannot be hashed because its file is gone, keyed by "DIRECTORY/FILE".
    split_by_missing_path: dict[str, str] = field(default_factory=dict)
    # The bit depths that 16-bit files were decoded with. Fine-tuning on another dataset can add a depth.
    bit_depths: set[int] = field(default_factory=set)
    # True if the classifier was trained on images that this index lacks, as for a run of `qat quantize`.
    is_partial: bool = False

    def __bool__(self) -> bool:
        return any(self.hashes_by_split.values()) or bool(self.split_by_missing_path)

    @property
    def has_training_images(self) -> bool:
        """False for a firmware directory of format 1, because its image list (split.json) has only test images."""
        return bool(self.hashes_by_split["train"]) or "train" in self.split_by_missing_path.values()

    def add_images(
        self, images: Sequence[ImageRecord], image_hashes: Sequence[bytes], bit_depth: int | None = None
    ) -> None:
        """Record each hash under the split of its image. `image_hashes` were computed with `bit_depth`."""
        self.bit_depths |= {bit_depth} if bit_depth else set()
        for image, image_hash in zip(images, image_hashes, strict=True):
            if image.split in SPLITS:
                self.hashes_by_split[image.split].append(image_hash)

    def find_splits(
        self, images: Sequence[ImageRecord], image_hashes: Sequence[bytes], bit_depth: int | None = None
    ) -> list[str | None]:
        """Return each image's recorded split, or None for a new one. `image_hashes` were computed with `bit_depth`."""
        splits = self._match_hashes(image_hashes)
        # The hash of a 16-bit file depends on the bit depth, so these files are hashed again at each recorded depth.
        if other_depths := self.bit_depths - {bit_depth or FULL_BIT_DEPTH}:
            max_samples = map_in_threads(find_max_sample, [image.path for image in images])
            indices = [index for index, max_sample in enumerate(max_samples) if max_sample is not None]
            for other_depth in sorted(other_depths):
                other_hashes = hash_image_files([images[index].path for index in indices], other_depth)
                for index, split in zip(indices, self._match_hashes(other_hashes), strict=True):
                    splits[index] = next((name for name in SPLITS if name in (split, splits[index])), None)
        return [
            split or self.split_by_missing_path.get(_get_path_key(image.path))
            for image, split in zip(images, splits, strict=True)
        ]

    def _match_hashes(self, image_hashes: Sequence[bytes]) -> list[str | None]:
        split_by_digest = {
            get_digest(stored_hash): split for split in reversed(SPLITS) for stored_hash in self.hashes_by_split[split]
        }
        stored_hashes = _deduplicate([stored_hash for split in SPLITS for stored_hash in self.hashes_by_split[split]])
        indices = find_originals(image_hashes, stored_hashes)
        stored_splits = [split_by_digest[get_digest(stored_hash)] for stored_hash in stored_hashes]
        splits = [None if index is None else stored_splits[index] for index in indices]
        # The best match can hide a training image: one run may test on an image, and the run that continues it with
        # --init may train on a re-encoded copy.
        test_indices = [index for index, split in enumerate(splits) if split == "test"]
        for query, stored_index in find_similar_pairs([image_hashes[index] for index in test_indices], stored_hashes):
            if splits[test_indices[query]] == "test":
                splits[test_indices[query]] = stored_splits[stored_index]
        return splits

    def write(self, path: Path) -> None:
        """Write the index as seen.json.

        The keys "train", "val" and "test" hold the first BASE_BYTES of each hash: a digest of the pixels and a color
        thumbnail. "luma" holds the rest of each hash, a luma thumbnail, in the same order. "moved" holds
        `split_by_missing_path`. The key "partial" is present only if `is_partial` is true.
        """
        hashes = {split: _deduplicate(self.hashes_by_split[split]) for split in SPLITS}
        bases = {split: _encode_base64(image_hash[:BASE_BYTES] for image_hash in hashes[split]) for split in SPLITS}
        luma = {split: _encode_base64(image_hash[BASE_BYTES:] for image_hash in hashes[split]) for split in SPLITS}
        record = {**bases, "moved": self.split_by_missing_path, "luma": luma, "bit_depths": sorted(self.bit_depths)}
        write_record(path, record | ({"partial": True} if self.is_partial else {}))


def read_leakage_index(files: ModelFiles) -> LeakageIndex:
    """Return the model's index from seen.json, or else build it from split.json. It is empty if neither exists."""
    sidecar_files = files.list_sidecar_files()
    if files.leakage_index in sidecar_files:
        return _read_index_file(files.leakage_index)
    return _build_from_manifest(files.manifest) if files.manifest in sidecar_files else LeakageIndex()


def _read_index_file(path: Path) -> LeakageIndex:
    record = migrate_leakage_index(read_record(path))
    try:
        hashes_by_split = {split: _decode_hashes(record[split], record["luma"][split]) for split in SPLITS}
        bit_depths = set(record["bit_depths"])
        if not bit_depths <= set(BIT_DEPTHS):
            raise ValueError(f"bit_depths is {bit_depths}")
        return LeakageIndex(hashes_by_split, dict(record["moved"]), bit_depths, bool(record.get("partial")))
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedFileError(f"{path} is damaged.") from error


def _build_from_manifest(path: Path) -> LeakageIndex:
    """Index the images that split.json at `path` lists: by hash if the file still exists, and otherwise by name."""
    images, bit_depth = read_manifest(path), read_bit_depth(path) or FULL_BIT_DEPTH
    existing_images = [image for image in images if image.path.is_file()]
    missing_images = set(images) - set(existing_images)
    leakage_index = LeakageIndex(
        split_by_missing_path={
            _get_path_key(image.path): split
            for split in SPLITS[::-1]
            for image in missing_images
            if image.split == split
        }
    )
    image_hashes = hash_image_files([image.path for image in existing_images], bit_depth)
    leakage_index.add_images(existing_images, image_hashes, bit_depth)
    return leakage_index


def _deduplicate(image_hashes: Sequence[bytes]) -> list[bytes]:
    """Return one hash for each distinct pixel digest. Hashes with a luma thumbnail are preferred, and come first."""
    hash_by_digest: dict[bytes, bytes] = {}
    for image_hash in sorted(image_hashes, key=len, reverse=True):
        hash_by_digest.setdefault(get_digest(image_hash), image_hash)
    return list(hash_by_digest.values())


def _decode_hashes(encoded_bases: str, encoded_luma: str) -> list[bytes]:
    bases, thumbnails = _decode_base64(encoded_bases, BASE_BYTES), _decode_base64(encoded_luma, LUMA_RECORD.itemsize)
    thumbnails += [b""] * (len(bases) - len(thumbnails))
    return [base + thumbnail for base, thumbnail in zip(bases, thumbnails, strict=True)]


def _encode_base64(items: Iterable[bytes]) -> str:
    return base64.b64encode(b"".join(items)).decode()


def _decode_base64(text: str, item_bytes: int) -> list[bytes]:
    """Return the decoded `text` as consecutive items of `item_bytes` bytes."""
    content = base64.b64decode(text, validate=True)
    if len(content) % item_bytes:
        raise ValueError(f"{len(content)} bytes is not a multiple of {item_bytes}")
    return [content[start : start + item_bytes] for start in range(0, len(content), item_bytes)]


def _get_path_key(path: Path) -> str:
    return "/".join(path.parts[-2:])
