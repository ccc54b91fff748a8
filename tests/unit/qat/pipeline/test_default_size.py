"""The default input size does not enlarge the images."""

import pytest
from PIL import Image
from torch import nn

from firmware_gen.datasets.image_record import ImageRecord
from qat.pipeline.default_size import limit_default_size
from qat.pipeline.request import TrainingRequest
from qat.pipeline.settings import resolve_training_settings
from qat.runs.directory import RunDirectory
from qat.training.loaded_weights import LoadedWeights
from tests.support.onnx_models import GraphBuilder
from tests.support.training import TINY_MODEL


def build_fixed_size_network(class_count):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 96 * 96, class_count))


def resolve_size(directory, image_sizes, init=None, has_classifier=False, test_count=0, **settings):
    images = [
        ImageRecord(directory / f"{index}.png", str(index % 2), split="test" if index < test_count else None)
        for index in range(len(image_sizes))
    ]
    for image, size in zip(images, image_sizes, strict=True):
        Image.new("L", size).save(image.path)
    request = TrainingRequest((directory,), settings=settings, init=init)
    run_settings = resolve_training_settings(request, RunDirectory(directory / "run"))
    return limit_default_size(request, run_settings, images, LoadedWeights(has_classifier, has_classifier)).recipe.size


@pytest.mark.parametrize(
    ("image_size", "options", "expected_size"),
    [
        ((128, 128), {}, 128),
        ((640, 480), {}, 256),
        ((160, 120), {}, 96),
        ((120, 160), {"resize": "crop"}, 96),
        ((160, 120), {"resize": "letterbox"}, 160),
        ((16, 16), {}, 32),
        ((160, 120), {"model": "swift-lite-cvt"}, 120),
        ((50, 50), {"model": TINY_MODEL}, 48),
        ((50, 50), {"size": 256}, 256),
        ((50, 50), {"init": "tomato"}, 256),
        ((50, 50), {"model": TINY_MODEL, "has_classifier": True}, 96),
        ((50, 50), {"model": f"{__name__}:build_fixed_size_network"}, 96),
    ],
    ids=str,
)
def test_only_a_default_size_is_reduced(image_size, options, expected_size, tmp_path):
    assert resolve_size(tmp_path, [image_size] * 2, **options) == expected_size


def test_median_image_decides(tmp_path):
    assert resolve_size(tmp_path, [(20, 20), (130, 130), (900, 900)]) == 128


def test_images_of_a_given_test_split_are_ignored(tmp_path):
    assert resolve_size(tmp_path, [(40, 40)] * 3 + [(130, 130)] * 2, test_count=3) == 128


@pytest.mark.parametrize(("shape", "expected_size"), [((1, 3, 48, 64), (64, 48)), ((1, 3, "height", "width"), 40)])
def test_onnx_file_keeps_a_fixed_size(shape, expected_size, tmp_path):
    model = GraphBuilder(shape).add_stem().add_head().save(tmp_path)
    assert resolve_size(tmp_path, [(40, 40)] * 2, model=model) == expected_size
