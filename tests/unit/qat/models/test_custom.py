"""Tests users' own PyTorch modules: errors reported before training, and Python constructs that are hard to trace."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from firmware_gen.utils.errors import InputError
from qat import api
from qat.layers import BatchNorm, Conv, update_bn_statistics
from qat.models import build_network
from qat.preflight.exportable import require_export_matches_network
from tests.support.custom_modules import register_module
from tests.support.export_checks import export_model, quantize_and_calibrate
from tests.support.oracle import run_tflm_reference

SIZE = 12


def build_network_with_unsupported_layer(class_count):
    return nn.Sequential(Conv(3, 4), nn.LogSigmoid(), nn.Flatten(), nn.Linear(16 * 16 * 4, class_count))


def build_network_with_fixed_input_size(class_count):
    return nn.Sequential(Conv(3, 4, stride=2), nn.Flatten(), nn.Linear(12 * 12 * 4, class_count))


def build_network_with_extra_output(class_count):
    return nn.Sequential(nn.Flatten(), nn.Linear(16 * 16 * 3, class_count + 1))


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (build_network_with_unsupported_layer, "LogSigmoid"),
        (build_network_with_fixed_input_size, "nearest size that it takes is 23"),
        (build_network_with_extra_output, r"must return \[1, 10\]"),
        (None, "has no attribute"),
    ],
)
def test_invalid_module_is_rejected_before_training(factory, message, tmp_path, monkeypatch):
    model_name = register_module(monkeypatch, factory).model if factory else "torch.nn:missing_function"
    with pytest.raises(InputError, match=message):
        api.train(model=model_name, size=16, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


class ChannelsLastClassifier(nn.Module):
    """Applies `body(self, x)` between a normalized convolution and a pooled linear layer."""

    def __init__(self, class_count, body, **conv_options):
        super().__init__()
        self.conv, self.norm = Conv(3, 4, **conv_options), BatchNorm(4, affine=False)
        self.relu, self.body, self.head = nn.ReLU(inplace=True), body, nn.Linear(4, class_count)

    def forward(self, images):
        return self.head(self.body(self, self.norm(self.conv(images))).mean((1, 2)))


def add_through_alias(_network, x):
    alias = x
    alias += x.sigmoid()
    return alias * x


def write_to_slice(_network, x):
    x[..., :2] *= 2
    return x


EXPORTABLE_OPTIONS = {
    "in-place module": {"body": lambda network, x: network.relu(x) + x},
    "in-place function": {"body": lambda _, x: functional.silu(x, inplace=True) * x},
    "in-place add through alias": {"body": add_through_alias},
    "rectangular kernel": {
        "body": lambda network, x: network.relu(x),
        "kernel": (3, 5),
        "stride": (2, 1),
        "padding": (0, 3),
        "dilation": (1, 2),
    },
}


@pytest.mark.parametrize("case", EXPORTABLE_OPTIONS)
def test_tflm_output_matches_float_logits(case, monkeypatch):
    torch.manual_seed(0)
    recipe = register_module(monkeypatch, partial(ChannelsLastClassifier, **EXPORTABLE_OPTIONS[case]))
    recipe, images = recipe.model_copy(update={"size": SIZE}), torch.randint(-128, 128, (8, SIZE, SIZE, 3)) / 128
    require_export_matches_network(recipe, 5)
    network = build_network(recipe, 5)
    update_bn_statistics(network, images)
    model = export_model(quantize_and_calibrate(network.eval(), images))
    outputs = run_tflm_reference(model, list((128 * images[:, None]).numpy().astype(np.int8)))
    output_tensor, integers = model.graph.outputs[0], np.frombuffer(b"".join(outputs), np.int8).astype(float)
    logits = (integers - output_tensor.zero_point) * output_tensor.scale
    assert logits == pytest.approx(network(images).detach().ravel(), abs=0.03)


def test_in_place_write_to_slice_is_rejected(tmp_path, monkeypatch):
    recipe = register_module(monkeypatch, partial(ChannelsLastClassifier, body=write_to_slice))
    with pytest.raises(InputError, match="cannot be exported correctly"):
        api.train(model=recipe.model, size=SIZE, out=tmp_path / "run")
