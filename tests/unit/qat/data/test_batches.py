from pathlib import Path

import pytest
import torch

from firmware_gen.datasets.image_record import ImageRecord
from qat.data.batches import DatasetSplit


def create_split(count_by_source_and_label, labels):
    images = [
        ImageRecord(Path("unused"), label, "train", source)
        for (source, label), count in count_by_source_and_label.items()
        for _ in range(count)
    ]
    return DatasetSplit("train", images, labels, None)


@pytest.mark.parametrize(("balance", "expected_rare_count"), [(0, 100), (0.5, 250), (1, 500)])
def test_balance_oversamples_rare_class(balance, expected_rare_count):
    """A `balance` of 0 draws each image once, and 1 draws each class equally often."""
    split = create_split({("lab", "common"): 900, ("lab", "rare"): 100}, ["common", "rare"])
    sample_indices = split.sample_epoch(balance, torch.Generator().manual_seed(0))
    assert len(sample_indices) == 1000
    assert int(split.class_indices[sample_indices].sum()) == pytest.approx(expected_rare_count, abs=20)


def test_class_prior_is_computed_for_each_source_dataset():
    split = create_split({("lab", "a"): 9, ("lab", "b"): 1, ("farm", "b"): 4}, ["a", "b"])
    assert split.compute_class_prior(0.5, 0.8)[[0, -1]].flatten().tolist() == pytest.approx([0.7, 0.3, 0.1, 0.9])
    assert (split.compute_class_prior(0.5, 0) == 0.5).all()
