"""Extracting the logits from the output of a user-supplied PyTorch module."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from firmware_gen.utils.errors import InputError
from qat.preflight.exportable import require_export_matches_network
from qat.report.diagnostics import compute_grad_cam
from tests.support.custom_modules import (
    SIZE,
    Classifier,
    ClassifierOutput,
    build_module,
    classify_frozen_features,
    classify_squeezed_features,
    register_module,
)
from tests.support.export_checks import convert_to_pixels, make_random_images

FORWARDS = {
    "softmax": lambda network, x: network.compute_logits(x).softmax(1),
    "softmax in evaluation only": lambda network, x: (
        network.compute_logits(x) if network.training else functional.softmax(network.compute_logits(x), dim=-1)
    ),
    "softmax before a view": lambda network, x: nn.Softmax2d()(network.compute_logits(x)[..., None, None]).view(
        len(x), -1
    ),
    "logarithm of a softmax": lambda network, x: torch.log(network.compute_logits(x).softmax(1)),
    "log_softmax": lambda network, x: functional.log_softmax(network.compute_logits(x), 1),
    "sigmoid": lambda network, x: torch.sigmoid(network.compute_logits(x)),
    "sigmoid in place": lambda network, x: network.compute_logits(x).sigmoid_(),
    "dict": lambda network, x: {"aux": network.compute_auxiliary_logits(x), "logits": network.compute_logits(x)},
    "dataclass": lambda network, x: ClassifierOutput(network.compute_features(x), network.compute_logits(x)),
    "tuple with features": lambda network, x: (network.compute_features(x), network.compute_logits(x)),
    "auxiliary output last": lambda network, x: (network.compute_logits(x), network.compute_auxiliary_logits(x)),
    "auxiliary output first in training": lambda network, x: (
        (network.compute_auxiliary_logits(x), network.compute_logits(x))
        if network.training
        else network.compute_logits(x)
    ),
    "squeeze": classify_squeezed_features,
    "no_grad": classify_frozen_features,
}


@pytest.mark.parametrize("case", FORWARDS)
def test_wrapped_module_returns_the_logits_in_training_and_evaluation_mode(case, monkeypatch):
    network = build_module(monkeypatch, partial(Classifier, forward=FORWARDS[case]))
    reference = build_module(monkeypatch, Classifier)
    for training, image_count in ((False, 1), (False, 4), (True, 4)):
        images = make_random_images(SIZE, image_count)
        torch.testing.assert_close(network.train(training)(images), reference.train(training)(images))


@pytest.mark.parametrize("case", ["softmax before a view", "dict", "no_grad"])
def test_logits_are_exported(case, monkeypatch):
    factory = partial(Classifier, forward=FORWARDS[case])
    require_export_matches_network(register_module(monkeypatch, factory), 5)
    pixels = convert_to_pixels(make_random_images(SIZE)[0])
    assert compute_grad_cam(build_module(monkeypatch, factory), pixels, 0).ndim == 2


@pytest.mark.parametrize("activation", [torch.sigmoid, lambda logit: logit.squeeze(1)])
def test_single_output_becomes_two_classes_with_the_same_probability(activation, monkeypatch):
    def make_module(_class_count):
        return Classifier(1, lambda network, x: activation(network.output_norm(network.compute_logits(x))))

    network, images = build_module(monkeypatch, make_module, class_count=2), make_random_images(SIZE)
    torch.manual_seed(0)
    module = Classifier(1).eval()
    expected = module.output_norm(module(images.permute(0, 3, 1, 2))).sigmoid()
    torch.testing.assert_close(network(images).softmax(1), torch.cat([1 - expected, expected], 1))


def test_mean_of_softmaxes_keeps_its_probabilities(monkeypatch):
    def forward(network, images):
        heads = (network.compute_logits, network.compute_auxiliary_logits)
        return sum((10 * head(images)).softmax(1) for head in heads) / 2

    network, images = build_module(monkeypatch, partial(Classifier, forward=forward)), make_random_images(SIZE)
    assert torch.allclose(network(images).softmax(1), network.network(images.permute(0, 3, 1, 2)), atol=0.01)
    require_export_matches_network(register_module(monkeypatch, partial(Classifier, forward=forward)), 5)


def test_ambiguous_main_output_is_rejected(monkeypatch):
    def forward(network, images):
        return network.compute_auxiliary_logits(images), network.output_norm(network.compute_logits(images))

    with pytest.raises(InputError, match=r"ambiguous: output\[0\] and output\[1\]"):
        build_module(monkeypatch, partial(Classifier, forward=forward))
