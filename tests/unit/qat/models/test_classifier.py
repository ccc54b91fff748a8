"""Finding the classifier layer in the autograd graph, and initializing it from a checkpoint with different classes."""

from functools import partial

import pytest
import torch
from torch import nn

from firmware_gen.utils.errors import InputError
from qat.layers import IMPORTED_CLASSIFIER_BIAS
from qat.report.diagnostics import extract_features
from qat.runs.directory import RunDirectory
from qat.runs.init_checkpoint import load_init_weights
from qat.runs.weights import save_tensors
from tests.support.custom_modules import REPARAMETRIZATIONS, SIZE, Classifier, PatchClassifier, build_module
from tests.support.export_checks import convert_to_pixels, make_random_images, randomize_parameters


class PrototypeClassifier(Classifier):
    """The classifier is a parameter whose last axis is the class."""

    def __init__(self, class_count):
        super().__init__(class_count, lambda network, x: network.compute_features(x) @ network.prototypes)
        self.prototypes = nn.Parameter(torch.randn(8, class_count))


# Network factories, keyed by how the network implements its classifier. In "registered first", the classifier runs
# last but is not the last submodule.
FACTORIES = {
    "registered first": Classifier,
    "batch norm on logits": partial(
        Classifier, forward=lambda network, x: network.output_norm(network.compute_logits(x))
    ),
    "two heads": partial(
        Classifier, forward=lambda network, x: network.compute_logits(x) + network.compute_auxiliary_logits(x)
    ),
    "parameter": PrototypeClassifier,
    "prune": partial(Classifier, reparametrize=REPARAMETRIZATIONS["prune"]),
    "weight_norm": partial(Classifier, reparametrize=REPARAMETRIZATIONS["weight_norm"]),
}


def save_checkpoint(directory, network, labels):
    run = RunDirectory(directory)
    save_tensors(run.float_weights, network.state_dict(), {"labels": list(labels)})
    return run


# Each character is a class label. The checkpoint has the classes "abc", so "a" and "c" are shared but reordered.
@pytest.mark.parametrize("labels", ["cxa", "cxayz"])
@pytest.mark.parametrize("case", FACTORIES)
def test_init_checkpoint_keeps_the_logits_of_shared_classes(case, labels, monkeypatch, tmp_path):
    source, images = randomize_parameters(build_module(monkeypatch, FACTORIES[case], 3), SIZE), make_random_images(SIZE)
    target = build_module(monkeypatch, FACTORIES[case], len(labels))
    load_init_weights(save_checkpoint(tmp_path, source, "abc"), target, labels)
    torch.testing.assert_close(target(images)[:, [2, 0]], source(images)[:, [0, 2]])
    assert target(images).isfinite().all()


def test_checkpoint_with_different_layers_is_rejected(monkeypatch, tmp_path):
    checkpoint = save_checkpoint(tmp_path, build_module(monkeypatch, PatchClassifier, 3), "abc")
    with pytest.raises(InputError, match=r"no weights of shape \[3, 8\] for network.head.weight"):
        load_init_weights(checkpoint, build_module(monkeypatch, Classifier, 3), "abc")


def test_features_are_the_input_of_the_classifier(monkeypatch):
    def forward(network, images):
        logits = network.compute_logits(images)
        network.auxiliary_head(torch.zeros(len(images), 8))
        return logits

    network, images = build_module(monkeypatch, partial(Classifier, forward=forward)), make_random_images(SIZE)
    expected = network.network.compute_features(images.permute(0, 3, 1, 2)).detach()
    assert extract_features(network, list(convert_to_pixels(images))) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("case", ["batch norm on logits", "two heads"])
def test_new_class_starts_with_only_the_initial_bias(case, monkeypatch, tmp_path):
    source, target = (randomize_parameters(build_module(monkeypatch, FACTORIES[case], 3), SIZE) for _ in range(2))
    load_init_weights(save_checkpoint(tmp_path, source, "abc"), target, "axc")
    expected = IMPORTED_CLASSIFIER_BIAS * (2 if case == "two heads" else 1)
    assert target(make_random_images(SIZE))[:, 1].tolist() == pytest.approx([expected] * 4, abs=1e-6)


def test_new_class_gets_a_gradient_through_a_final_relu(monkeypatch, tmp_path):
    factory = partial(Classifier, forward=lambda network, images: network.compute_logits(images).relu())
    source, target = (build_module(monkeypatch, factory, 3) for _ in range(2))
    for network in (source, target):
        nn.init.ones_(network.network.head.bias)
    load_init_weights(save_checkpoint(tmp_path, source, "abc"), target, "axc")
    target(make_random_images(SIZE))[:, 1].sum().backward()
    assert target.network.head.weight.grad[1].any()
