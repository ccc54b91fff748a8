"""Tests distillation from cached teacher features. The teacher is a tiny random network."""

import re

import torch
from torch.nn import functional

from firmware_gen.imaging.input_spec import InputSpec
from qat.data.augmentation.batch_transforms import sample_random_views
from qat.layers import to_channels_first, to_channels_last
from qat.runs.recipe import Augmentation
from qat.runs.weights import load_tensors
from qat.training.distillation.student import align_teacher_features
from qat.training.distillation.teacher import Teacher
from qat.training.feature_maps import ImageFeatures
from tests.support.images import write_images
from tests.support.training import train_until_calibration, write_teacher


def pool_images(images):
    return to_channels_last(functional.avg_pool2d(to_channels_first(images.float()), 4))


def test_cached_feature_map_gets_the_same_transform_as_its_image():
    torch.manual_seed(0)
    coordinates = torch.stack(torch.meshgrid(*[torch.linspace(-31 / 32, 31 / 32, 32)] * 2, indexing="ij"), 2)
    pixels = torch.cat([coordinates, coordinates[..., :1]], 2).mul(100).add(128).round().byte().expand(16, -1, -1, -1)
    # `untouched=0` crops every image, and `camera=0` disables the camera corruptions.
    augmentation = Augmentation(untouched=0, crop_area=0.3, quarter_turns=True, rotation=0, color_jitter=0, camera=0)
    images, transforms = sample_random_views(pixels, augmentation, InputSpec.square(32))
    features = align_teacher_features(ImageFeatures(torch.zeros(16, 1), pool_images(pixels)), transforms, 8, 8)
    assert (features.feature_maps - pool_images(images)).abs().mean() < 1


def test_teacher_features_are_cached_across_epochs_and_change_the_trained_weights(tmp_path, capsys, monkeypatch):
    batch_sizes, forward = [], Teacher.forward

    def record_batch_size(teacher, pixels):
        batch_sizes.append(len(pixels))
        return forward(teacher, pixels)

    monkeypatch.setattr(Teacher, "forward", record_batch_size)
    data = write_images(tmp_path / "images", count=20)
    settings = {"size": 32, "epochs": 3, "backgrounds": data / "red", "augmentation": {"cutmix": 0.5, "mixup": 0.3}}
    stem_weights = []
    for name, teacher in (("distilled", write_teacher(tmp_path / "teacher", "resnet")), ("baseline", None)):
        run = train_until_calibration(data, teacher=teacher, out=tmp_path / name, **settings)
        stem_weights.append(load_tensors(run.float_weights)[0]["stem.0.weight"])
    assert float(re.search(r"teacher's top-1 on the training images is ([\d.]+)%", capsys.readouterr().out)[1]) > 60
    # The training split has 45 of the 60 images. The teacher runs on each of them twice: to fit a PCA of its features,
    # and to fill the cache. The count does not grow with the number of epochs.
    assert sum(batch_sizes) == 2 * 45
    assert not torch.equal(*stem_weights)
