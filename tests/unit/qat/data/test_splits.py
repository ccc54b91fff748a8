from collections import Counter
from pathlib import Path

import pytest

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.utils.errors import InputError
from qat.data.splits import complete_splits

SPLITS = "train", "val", "test"


def create_records(count_by_label, split=None):
    return [
        ImageRecord(Path(f"{label}{index}"), label, split)
        for label, count in count_by_label.items()
        for index in range(count)
    ]


@pytest.mark.parametrize("seed", range(10))
def test_splits_are_seeded_stratified_and_keep_duplicates_together(seed):
    images = create_records({"common": 200, "rare": 20})
    duplicate_ids = [index // 2 for index in range(len(images))]
    result = complete_splits(images, duplicate_ids, seed)
    counts = Counter((image.label, image.split) for image in result)
    assert [counts["common", split] for split in SPLITS] == [150, 20, 30]
    assert [counts["rare", split] for split in SPLITS] == [14, 2, 4]
    assert all(first.split == second.split for first, second in zip(result[::2], result[1::2], strict=True))
    assert result == complete_splits(images, duplicate_ids, seed) != complete_splits(images, duplicate_ids, seed + 1)


@pytest.mark.parametrize("seed", range(5))
def test_groups_linked_by_duplicates_are_in_one_split(seed):
    images = [ImageRecord(Path(str(index)), "ab"[index // 60], group=f"leaf{index // 3}") for index in range(120)]
    # Each group has three images. One duplicate pair links each even group to the next group.
    duplicate_ids = [index - (index % 6 == 3) for index in range(120)]
    splits = [image.split for image in complete_splits(images, duplicate_ids, seed)]
    assert set(splits) == set(SPLITS)
    assert all(len(set(splits[start : start + 6])) == 1 for start in range(0, 120, 6))


def test_missing_val_split_is_drawn_only_from_train():
    images = create_records({"a": 20, "b": 20}, "train") + create_records({"a": 3, "b": 3}, "test")
    result = complete_splits(images, range(len(images)), 0)
    assert Counter(image.split for image in result[:40]) == {"train": 36, "val": 4}
    assert result[40:] == images[40:]


@pytest.mark.parametrize(
    ("count_by_label", "expected_message"), [({"a": 9}, "two classes"), ({"a": 1, "b": 1}, "too few")]
)
def test_insufficient_dataset_is_rejected(count_by_label, expected_message):
    with pytest.raises(InputError, match=expected_message):
        complete_splits(create_records(count_by_label), range(sum(count_by_label.values())), 0)
