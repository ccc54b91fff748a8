"""A training run stores one bit depth for its 16-bit image files, and decodes all of them with that depth."""

import json

import numpy as np
import pytest

from firmware_gen.utils.errors import InputError
from qat.data.dataset import open_dataset, prepare_dataset
from tests.support.datasets import prepare_run
from tests.support.images_16_bit import read_scaled_pixels, write_16_bit_dataset


def test_labeled_and_unlabeled_images_use_one_bit_depth_before_and_after_resuming(tmp_path):
    # `unknown` holds the run's out-of-distribution images, which have no labels.
    unknown = write_16_bit_dataset(tmp_path / "unknown", 12, ["dark"], seed=1)
    run = prepare_run(tmp_path / "run", write_16_bit_dataset(tmp_path / "data", 12), unknown=(str(unknown),))
    for _ in range(2):
        dataset = open_dataset(run)
        for index, image in enumerate(dataset.train.images):
            assert np.array_equal(dataset.train.read_image(index), read_scaled_pixels(image.path, 12))
        assert np.array_equal(dataset.unknown.read([0])[0], read_scaled_pixels(unknown / "dark/0.png", 12))
        run.remove_work_files()
        prepare_dataset(run, run.directory)


def test_resumed_run_without_bit_depth_key_keeps_16_bits(tmp_path):
    run = prepare_run(tmp_path / "run", write_16_bit_dataset(tmp_path / "data", 14))
    record = json.loads(run.manifest.read_text())
    del record["bit_depth"]
    run.manifest.write_text(json.dumps(record))
    assert open_dataset(run).bit_depth == 16


def test_invalid_stored_bit_depth_is_rejected(tmp_path):
    run = prepare_run(tmp_path / "run", write_16_bit_dataset(tmp_path / "data", 12))
    run.manifest.write_text(json.dumps(json.loads(run.manifest.read_text()) | {"bit_depth": 3}))
    with pytest.raises(InputError, match=r"split\.json is damaged: bit_depth is 3"):
        open_dataset(run)
