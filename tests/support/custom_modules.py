"""Small PyTorch classifiers for `qat train --model`. Each has one construct that the model importer must handle."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

from qat.models import build_network
from qat.runs.recipe import Recipe

SIZE = 8


class Classifier(nn.Module):
    """An NCHW classifier whose `forward(network, images)` function is replaceable.

    The main head, `head`, is registered first, so an importer that takes the last linear layer gets `auxiliary_head`.
    """

    def __init__(self, class_count, forward=None, reparametrize=lambda layer: layer):
        super().__init__()
        self.head, self.stem = reparametrize(nn.Linear(8, class_count)), reparametrize(nn.Conv2d(3, 8, 3, 2, 1))
        self.norm, self.output_norm = nn.BatchNorm2d(8), nn.BatchNorm1d(class_count)
        self.auxiliary_head = nn.Linear(8, class_count)
        self.run_forward = forward or Classifier.compute_logits

    def compute_feature_map(self, images):
        return self.norm(self.stem(images)).relu()

    def compute_features(self, images):
        return self.compute_feature_map(images).mean((2, 3))

    def compute_logits(self, images):
        return self.head(self.compute_features(images))

    def compute_auxiliary_logits(self, images):
        return self.auxiliary_head(self.compute_features(images))

    def forward(self, images):
        return self.run_forward(self, images)


class PatchClassifier(nn.Module):
    """A classifier with no convolution. It runs on both NCHW and NHWC input, with different results."""

    def __init__(self, class_count):
        super().__init__()
        self.embedding, self.head = nn.Linear(12, 4), nn.Linear(64, class_count)

    def forward(self, images):
        patches = images.reshape(-1, 3, 4, 2, 4, 2).permute(0, 2, 4, 1, 3, 5).reshape(-1, 16, 12)
        return self.head(self.embedding(patches).relu().flatten(1))


@dataclass
class ClassifierOutput:
    features: torch.Tensor
    logits: torch.Tensor
    loss: None = None


def prune_half(layer):
    return prune.l1_unstructured(layer, "weight", 0.5)


def classify_frozen_features(network, images):
    with torch.no_grad():
        features = network.compute_features(images)
    return network.head(features)


def classify_squeezed_features(network, images):
    return network.head(functional.adaptive_avg_pool2d(network.compute_feature_map(images), 1).squeeze())


REPARAMETRIZATIONS = {
    "prune": prune_half,
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm_hook": nn.utils.spectral_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
}


def register_module(monkeypatch, factory, **settings):
    """Make `factory` importable, and return a training recipe that builds its network with `factory`."""
    monkeypatch.setattr(nn, "make_test_module", factory, raising=False)
    return Recipe(model="torch.nn:make_test_module", size=SIZE, **settings)


def build_module(monkeypatch, factory, class_count=5, **settings):
    torch.manual_seed(0)
    return build_network(register_module(monkeypatch, factory, **settings), class_count).eval()
