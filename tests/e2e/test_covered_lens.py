"""Tests that a model that is trained on very few images rejects the frames of a covered lens."""

import itertools
import shutil

import numpy as np
from PIL import Image

from qat import api
from tests.support.paths import SHARED_DIRECTORY, requires_shared_data

FLOWERS_DIRECTORY = SHARED_DIRECTORY / "data/few-photos/flowers"
UNIFORM_COLORS = list(itertools.product((0, 20, 64, 128, 192, 255), repeat=3))
# The mean and the standard deviation of each dark frame.
DARK_NOISE_LEVELS = [(3, 2), (10, 4), (20, 8)]


@requires_shared_data
def test_model_trained_on_12_images_per_class_rejects_a_covered_lens(tmp_path):
    rng, data = np.random.default_rng(0), tmp_path / "data"
    for class_directory in FLOWERS_DIRECTORY.glob("train/*/"):
        (data / class_directory.name).mkdir(parents=True)
        for path in sorted(class_directory.iterdir())[:12]:
            shutil.copy(path, data / class_directory.name)
    frames = [np.full((64, 64, 3), color) for color in UNIFORM_COLORS]
    frames += [rng.normal(mean, std, (64, 64, 3)) for mean, std in DARK_NOISE_LEVELS]
    frame_paths = [tmp_path / f"frame{index}.png" for index in range(len(frames))]
    for path, frame in zip(frame_paths, frames, strict=True):
        Image.fromarray(frame.clip(0, 255).astype(np.uint8)).save(path)
    run = api.train(data, size=64, epochs=2, qat_epochs=0, report=False, out=tmp_path / "run")
    predictions = zip(frame_paths, api.predict(run.folder, frame_paths), strict=True)
    assert [path.name for path, prediction in predictions if prediction.known] == []
    new_images = sorted(FLOWERS_DIRECTORY.glob("val/*/*"))
    assert np.mean([prediction.known for prediction in api.predict(run.folder, new_images)]) >= 0.85
