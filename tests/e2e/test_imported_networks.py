"""Tests the import, training and export of networks from timm, torchvision, ONNX files and pretrained modules."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from firmware_gen.backends.native.host_engine import HostEngine
from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.utils.errors import InputError
from qat import api
from qat.data.dataset import open_dataset
from qat.models import build_network
from qat.models.adaptation import adapt_network
from qat.runs.directory import RunDirectory
from qat.runs.recipe import Recipe
from qat.runs.weights import load_tensors
from qat.training.float_training import load_float_network
from tests.support.export_checks import count_operators, export_and_verify, make_random_images, randomize_parameters
from tests.support.images import write_images
from tests.support.oracle import run_tflm_reference
from tests.support.training import (
    COLOR_LABELS,
    export_onnx_file,
    train_until,
    train_until_calibration,
    write_color_images,
    write_color_onnx,
)

timm, torchvision = pytest.importorskip("timm"), pytest.importorskip("torchvision")
pytestmark = pytest.mark.usefixtures("fast_training")

SIZE = 32
IMAGENET_MEAN, IMAGENET_STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def randomize_network(network):
    return randomize_parameters(adapt_network(network, InputSpec.square(SIZE), None), SIZE)


def write_timm_directory(directory, architecture, class_count=5):
    """Save a timm network with random weights and ImageNet normalization in `directory`, and return the network."""
    torch.manual_seed(0)
    network = timm.create_model(architecture, num_classes=class_count)
    randomize_network(network)
    preprocessing = {"mean": IMAGENET_MEAN.tolist(), "std": IMAGENET_STD.tolist(), "input_size": [3, SIZE, SIZE]}
    pretrained_config = network.pretrained_cfg | preprocessing
    config = {"architecture": architecture, "num_classes": class_count, "pretrained_cfg": pretrained_config}
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), directory / "model.safetensors")
    return network


@pytest.mark.parametrize(("architecture", "transpose_count"), [("mobilenet_v2", 0), ("shufflenet_v2_x0_5", 16)])
def test_torchvision_network_is_bit_exact_with_tflm(architecture, transpose_count):
    torch.manual_seed(0)
    model = export_and_verify(randomize_network(getattr(torchvision.models, architecture)(num_classes=5)), SIZE)
    assert count_operators(model)["TRANSPOSE"] == transpose_count
    input_values = (128 * make_random_images(SIZE, 1)).numpy().astype(np.int8)
    assert [HostEngine(model).run(input_values)] == run_tflm_reference(model, [input_values])


def test_timm_normalization_is_folded_into_the_first_layer(tmp_path):
    timm_network = write_timm_directory(tmp_path / "net", "mobilenetv3_small_050")
    network, images = build_network(Recipe(model=str(tmp_path / "net"), size=SIZE), 5).eval(), make_random_images(SIZE)
    imagenet_images = ((images * 128 + 128) / 255 - IMAGENET_MEAN) / IMAGENET_STD
    actual = network.network.conv_stem(images.permute(0, 3, 1, 2))
    expected = timm_network.conv_stem(imagenet_images.permute(0, 3, 1, 2).contiguous())
    # The first output row and column are excluded because they read the zero padding. Zero means mid-gray after
    # folding, but the ImageNet mean in the original network.
    assert torch.allclose(actual[..., 1:, 1:], expected[..., 1:, 1:], atol=1e-4)
    model = export_and_verify(network, SIZE)
    assert [operator.kind for operator in model.graph.operators[:3]] == ["PAD", "CONV_2D", "HARD_SWISH"]
    assert count_operators(model)["TRANSPOSE"] == 0


@pytest.mark.parametrize(("source", "copied_file_name"), [("timm", "config.json"), ("onnx", "source.onnx")])
def test_resume_eval_and_init_work_after_the_source_is_deleted(source, copied_file_name, tmp_path):
    timm_network = write_timm_directory(tmp_path / "source", "test_resnet", class_count=7)
    settings = {"model": str(tmp_path / "source")}
    if source == "onnx":
        settings = {"model": export_onnx_file(timm_network, tmp_path / "source/n.onnx", SIZE), "normalize": "imagenet"}
    data = write_images(tmp_path / "images", count=8)
    run = train_until("train_float_network", data, epochs=8, qat_epochs=1, out=tmp_path / "run", **settings)
    shutil.rmtree(tmp_path / "source")

    metrics = api.train(out=run.directory, resume=True).metrics
    assert metrics["int8_top1"] == metrics["float_top1"] == 1
    assert [path.name for path in (run.directory / "network").iterdir()] == [copied_file_name]
    assert api.evaluate(run.directory, html=tmp_path / "report.html")["int8_top1"] == 1
    assert "Grad-CAM" in (tmp_path / "report.html").read_text()

    child_run = train_until_calibration(data, init=run.directory, epochs=0, out=tmp_path / "child")
    expected_logits = load_float_network(run)(make_random_images(SIZE))
    shutil.rmtree(run.directory)
    assert torch.equal(load_float_network(child_run)(make_random_images(SIZE)), expected_logits)


def test_run_keeps_the_class_order_of_the_onnx_metadata(tmp_path):
    data = write_color_images(tmp_path / "images")
    model = write_color_onnx(tmp_path, names="{0: 'Red', 1: 'Green', 2: 'Blue'}")
    run = api.train(data, model=model, normalize="0:1", epochs=0, qat_epochs=0, out=tmp_path / "run")
    assert (run.metrics["float_top1"], run.metrics["int8_top1"]) == (1, 1)
    assert run.metrics["labels"] == COLOR_LABELS
    assert api.evaluate(run.folder)["float_top1"] == 1
    assert [prediction.label for prediction in api.predict(run.folder, data / "red/0.png")] == ["red"]
    child_run = train_until("train_float_network", data, init=run.folder, out=tmp_path / "child")
    assert open_dataset(child_run).labels == COLOR_LABELS


def test_pretrained_module_keeps_its_batch_norm_statistics_with_zero_epochs(tmp_path, monkeypatch):
    norm = nn.BatchNorm2d(3)
    norm.running_mean += 0.5

    def build_pretrained_network(_class_count):
        return nn.Sequential(copy.deepcopy(norm), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    monkeypatch.setattr(nn, "pretrained", build_pretrained_network, raising=False)
    data, run = write_images(tmp_path / "images", count=8), RunDirectory(tmp_path / "run")
    settings = {"normalize": "128,128", "labels": COLOR_LABELS, "size": 8, "epochs": 0}
    api.train(data, model="torch.nn:pretrained", out=run.directory, **settings)
    assert load_tensors(run.float_weights)[0]["network.0.running_mean"].tolist() == [0.5] * 3
    # `hardening` (BatchNorm weight clamping and quantization noise) is the default for a pretrained network.
    assert run.settings.recipe.hardening


@pytest.mark.parametrize(
    ("name", "message"),
    [("text.onnx", "not an ONNX file"), ("missing.onnx", "does not exist"), ("", "not a timm network")],
)
def test_path_that_is_not_a_network_is_rejected(name, message, tmp_path):
    (tmp_path / "text.onnx").write_text("Not a model")
    with pytest.raises(InputError, match=message):
        api.train(model=str(tmp_path / name), out=tmp_path / "run")


def test_normalize_is_rejected_for_a_built_in_network(tmp_path):
    with pytest.raises(InputError, match="does not support the setting 'normalize'"):
        api.train(normalize="imagenet", out=tmp_path / "run")
