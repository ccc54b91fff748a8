"""Tests `qat pretrain`, and training from the resulting backbone. The teacher models are tiny random networks."""

import pytest
import torch

from firmware_gen.utils.errors import InputError
from qat import api
from qat.runs.weights import load_tensors
from qat.training.distillation.teacher import Teacher
from tests.support.images import write_images
from tests.support.instrumented_qat import run_in_two_processes
from tests.support.training import (
    assert_identical_weights,
    interrupt_after_epoch,
    train_until_calibration,
    write_teacher,
)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), count=20)


def test_backbone_learns_resumes_exactly_and_initializes_a_run(image_directory, tmp_path, monkeypatch, capsys):
    (tmp_path / "corrupt").mkdir()
    (tmp_path / "corrupt/broken.jpg").write_text("not an image")
    data = [image_directory, tmp_path / "corrupt"]
    settings = {"teacher": write_teacher(tmp_path / "teacher", "dino"), "size": 32, "batch_size": 8, "epochs": 6}
    backbone_directory = api.pretrain(data, out=tmp_path / "uninterrupted", **settings)
    assert "broken.jpg" in capsys.readouterr().out
    weights, metadata = load_tensors(backbone_directory / "backbone.safetensors")
    assert metadata["history"][-1]["train_loss"] < 0.8 * metadata["history"][1]["train_loss"]

    with interrupt_after_epoch("pretraining", 2):
        api.pretrain(data, out=tmp_path / "resumed", **settings)
    # Resuming must use the cached features, without loading the teacher.
    monkeypatch.setattr(Teacher, "__init__", None)
    resumed_directory = api.pretrain((), out=tmp_path / "resumed", resume=True)
    assert_identical_weights(load_tensors(resumed_directory / "backbone.safetensors")[0], weights)
    assert {path.name for path in resumed_directory.iterdir()} == {"backbone.json", "backbone.safetensors"}

    run = train_until_calibration(image_directory, init=backbone_directory, size=64, epochs=0, out=tmp_path / "run")
    assert torch.equal(load_tensors(run.float_weights)[0]["stem.0.weight"], weights["stem.0.weight"])
    with pytest.raises(InputError, match="model utvaa-tiny, which --init cannot change"):
        api.train(image_directory, init=backbone_directory, model="utvaa-large", out=tmp_path / "other")


def test_two_processes_pretrain_a_cvt_network(image_directory, tmp_path):
    options = "--data", image_directory, "--teacher", write_teacher(tmp_path / "teacher", "resnet")
    output = run_in_two_processes(
        "pretrain", *options, "--model=swift-lite-cvt", "--size=32", "--epochs=2", cwd=tmp_path
    )
    assert output.count("in 2 processes") == 1
    (weights_path,) = tmp_path.glob("backbones/*/backbone.safetensors")
    assert len(load_tensors(weights_path)[1]["history"]) == 3
