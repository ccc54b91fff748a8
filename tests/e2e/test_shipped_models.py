"""Tests the shipped `tomato` model and the shipped `general` backbone."""

import json

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_image, load_sample_images

from firmware_gen.deployment import IntegerModelRunner
from firmware_gen.harness.samples import generate_random_input
from firmware_gen.imaging.preprocessing import resize_image
from firmware_gen.model.float_model import FloatModel
from firmware_gen.model.model import Model
from firmware_gen.storage.files import read_record
from qat import api
from qat.data.augmentation.corruptions import CORRUPTIONS
from qat.data.batches import normalize_pixels
from qat.models import build_network
from qat.runs.init_checkpoint import DEFAULT_BACKBONE, find_init_checkpoint
from qat.runs.recipe import Recipe
from qat.runs.weights import load_tensors
from tests.support.commands import run_command
from tests.support.export_checks import quantize_and_calibrate
from tests.support.paths import SHARED_DIRECTORY, requires_shared_data

TOMATO = find_init_checkpoint("tomato")


def test_tomato_files_have_the_same_labels_and_float_weights():
    model, (weights, metadata) = Model.load(TOMATO.tflite), load_tensors(TOMATO.float_weights)
    assert model.labels == metadata["labels"] == read_record(TOMATO.metrics)["labels"]
    network = build_network(TOMATO.settings.recipe, len(model.labels)).eval()
    network.load_state_dict(weights)
    input_values = generate_random_input(model, 0)
    onnx_logits = FloatModel(TOMATO.float_onnx, model).compute_scores(input_values)
    assert np.allclose(network(torch.tensor(input_values) / 128).detach(), onnx_logits, atol=1e-3)


@requires_shared_data
def test_tomato_reproduces_its_recorded_accuracy_on_a_dataset_with_a_subset_of_its_classes(tmp_path):
    data = SHARED_DIRECTORY / "data/plantdoc-tomato"
    run_command("qat", "eval", "tomato", "--data", data, "--json", tmp_path / "eval.json")
    metrics = json.loads((tmp_path / "eval.json").read_text())
    expected = read_record(TOMATO.metrics)["sources"]["plantdoc-tomato"]
    assert all(metrics[key] == expected[key] for key in ("images", "float_top1", "int8_top1"))


@requires_shared_data
def test_tomato_classifies_unprocessed_camera_files():
    images = sorted(SHARED_DIRECTORY.glob("data/field-photos/*"))
    assert run_command("qat", "predict", "tomato", *images, "--top", 1).count("%\n") == len(images) > 0


def test_tomato_flags_a_building_and_a_dark_frame_as_out_of_distribution(tmp_path):
    Image.fromarray(load_sample_image("china.jpg")).save(tmp_path / "building.png")
    Image.new("RGB", (64, 64), (6, 6, 8)).save(tmp_path / "dark.png")
    assert [prediction.known for prediction in api.predict("tomato", sorted(tmp_path.iterdir()))] == [False, False]


@requires_shared_data
def test_tomato_stays_accurate_under_each_corruption():
    model, rng = Model.load(TOMATO.tflite), np.random.default_rng(0)
    paths = sorted(SHARED_DIRECTORY.glob("data/plantvillage-tomato/val/*/*"))[::12]
    runner, clean_images = IntegerModelRunner(model, len(paths)), list(map(model.load_image, paths))
    for title, corrupt in CORRUPTIONS.values():
        outputs = (runner.run(model.encode_pixels(corrupt(pixels, rng))) for pixels in clean_images)
        labels = [model.labels[model.postprocess(output).index] for output in outputs]
        assert np.mean([label == path.parent.name for label, path in zip(labels, paths, strict=True)]) > 0.9, title


def test_general_backbone_keeps_a_high_sqnr_in_int8():
    """The signal-to-quantization-noise ratio (SQNR) must exceed 13 dB.

    It was 1 dB for a backbone that was pretrained without `coarse_activations` (fixed-scale fake quantization).
    """
    network = build_network(Recipe(), 256).eval()
    network.load_state_dict(load_tensors(DEFAULT_BACKBONE / "backbone.safetensors")[0])
    crops = [
        resize_image(pixels[top : top + 200, left : left + 200], 96, 96)
        for pixels in load_sample_images().images
        for top in (0, 110, 220)
        for left in (0, 150, 300, 440)
    ]
    images = normalize_pixels(torch.tensor(np.array(crops)))
    quantized_network = quantize_and_calibrate(network, images)
    with torch.no_grad():
        float_outputs, quantized_outputs = network(images), quantized_network(images)
    assert 10 * torch.log10(float_outputs.var(0).mean() / (quantized_outputs - float_outputs).square().mean()) > 13
