"""Tests distillation from a fine-tuned teacher. The teacher is a tiny random network."""

import pytest
import torch

from firmware_gen.utils.errors import InputError
from qat import api
from qat.runs.weights import load_tensors
from qat.training.distillation.online import OnlineDistillationTrainer
from tests.support.images import write_images
from tests.support.training import TINY_MODEL, assert_identical_weights, interrupt_after_epoch, write_teacher


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), count=20)


def test_training_includes_unlabeled_images_and_resumes_exactly(image_directory, tmp_path, monkeypatch):
    target_batches, compute_loss = [], OnlineDistillationTrainer.compute_loss

    def record_targets(trainer, network, batch):
        target_batches.append(batch.targets[0])
        return compute_loss(trainer, network, batch)

    monkeypatch.setattr(OnlineDistillationTrainer, "compute_loss", record_targets)
    extra_images = write_images(tmp_path / "extra", count=4, size=40)
    settings = {"model": TINY_MODEL, "size": 32, "epochs": 3, "qat_epochs": 0}
    settings |= {"teacher": write_teacher(tmp_path / "teacher", "resnet"), "teacher_size": 32, "teacher_epochs": 2}
    settings |= {"unlabelled": extra_images, "unknown": extra_images / "red", "backgrounds": extra_images / "blue"}
    expected_directory = api.train(image_directory, out=tmp_path / "uninterrupted", **settings).folder
    is_unlabeled = torch.cat(target_batches).sum(1) == 0
    assert 0.15 < is_unlabeled.float().mean() < 0.45
    assert not (expected_directory / "work").exists()

    with interrupt_after_epoch("float", 2):
        api.train(image_directory, out=tmp_path / "resumed", **settings)
    resumed_directory = api.train(out=tmp_path / "resumed", model=TINY_MODEL, resume=True).folder
    assert_identical_weights(
        *(load_tensors(directory / "float.safetensors")[0] for directory in (resumed_directory, expected_directory))
    )


def test_teacher_epochs_require_a_teacher(image_directory, tmp_path):
    with pytest.raises(InputError, match="needs a --teacher"):
        api.train(image_directory, teacher_epochs=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_unlabeled_images_require_teacher_epochs(image_directory, tmp_path):
    with pytest.raises(InputError, match="set --teacher-epochs"):
        api.train(image_directory, unlabelled=image_directory, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
