"""Training and exporting pruned and reparametrized modules."""

from functools import partial

import pytest
import torch

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.model.model import Model
from qat import api
from qat.export.float_onnx import export_float_onnx
from tests.support.custom_modules import REPARAMETRIZATIONS, SIZE, Classifier, build_module, prune_half, register_module
from tests.support.export_checks import (
    assert_same_function,
    make_random_images,
    quantize_network,
)
from tests.support.images import write_images
from tests.support.oracle import run_onnx


@pytest.mark.parametrize("case", REPARAMETRIZATIONS)
def test_export_after_a_training_step_has_the_updated_weights(case, monkeypatch):
    network = build_module(monkeypatch, partial(Classifier, reparametrize=REPARAMETRIZATIONS[case]))
    images = make_random_images(SIZE)
    network.train()(images).square().mean().backward()
    torch.optim.SGD(network.parameters(), lr=0.5).step()
    # Export before any forward pass, which would recompute the reparametrized weights.
    quantized = quantize_network(network.eval(), SIZE)
    float_onnx = export_float_onnx(network, InputSpec.square(SIZE))
    assert_same_function(quantized, network, images)
    assert run_onnx(float_onnx, images[:1].numpy()) == pytest.approx(network(images[:1]).detach(), abs=1e-4)


def test_pruned_module_with_auxiliary_output_and_softmax_trains(monkeypatch, tmp_path):
    def forward(network, images):
        probabilities = network.compute_logits(images).softmax(1)
        return (probabilities, network.compute_auxiliary_logits(images)) if network.training else probabilities

    recipe = register_module(monkeypatch, partial(Classifier, forward=forward, reparametrize=prune_half))
    data, run_directory = write_images(tmp_path / "images", count=30), tmp_path / "run"
    settings = {"model": recipe.model, "size": SIZE, "epochs": 20, "qat_epochs": 5, "learning_rate": 0.1}
    run = api.train(data, out=run_directory, **settings)
    assert run.metrics["int8_top1"] == 1
    assert min(prediction.probability for prediction in api.predict(run_directory, sorted(data.glob("*/0.png")))) > 0.7
    operators = Model.load(run_directory / "model.tflite").graph.operators
    assert "SOFTMAX" not in [operator.kind for operator in operators]
    stem = next(operator for operator in operators if operator.kind == "CONV_2D")
    assert (stem.inputs[1].data == 0).mean() >= 0.5
