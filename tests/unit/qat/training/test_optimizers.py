"""Tests learning rate scaling, and the loading of optimizer states that earlier releases saved."""

import pytest
import torch
from torch import nn

from firmware_gen.imaging.input_spec import InputSpec
from qat.models import build_network
from qat.runs.recipe import Recipe
from qat.training.distillation.pretraining import PretrainingStudent
from qat.training.optimizers import Optimizers
from tests.support.custom_modules import Classifier, build_module


def run_step(optimizers, network):
    sum(parameter.square().sum() for parameter in network.parameters()).backward()
    optimizers.step(0.01)


def create_legacy_state(network):
    """Return an optimizer state in which AdamW updates the last registered weight matrix instead of the classifier.

    Muon updates the remaining matrices. Earlier releases grouped parameters this way. `Optimizers` still uses that
    grouping for a ParameterList, because a ParameterList has no classifier.
    """
    optimizers = Optimizers(nn.ParameterList(network.parameters()), Recipe(), 0.0)
    run_step(optimizers, network)
    return optimizers.state_dict()


def test_legacy_pretraining_state_is_loaded_completely():
    student = PretrainingStudent(build_network(Recipe(size=32), 7), InputSpec.square(32), 5)
    legacy_state, optimizers = create_legacy_state(student), Optimizers(student, Recipe(), 0.0)
    optimizers.load_state_dict(legacy_state)
    torch.testing.assert_close(optimizers.state_dict(), legacy_state)
    run_step(optimizers, student)


def test_state_with_different_parameter_groups_is_discarded(monkeypatch, capsys):
    network = build_module(monkeypatch, Classifier)
    optimizers = Optimizers(network, Recipe(), 0.0)
    optimizers.load_state_dict(create_legacy_state(network))
    assert not optimizers.state_dict()
    assert "optimizer state is reset" in "".join(capsys.readouterr())
    run_step(optimizers, network)


def test_scaled_learning_rate_changes_small_and_large_weights_by_the_same_fraction():
    network = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    for layer, value in zip(network, (0.01, 0.3, 0.0), strict=True):
        nn.init.constant_(layer.weight, value).grad = torch.ones(4, 4)
    optimizers = Optimizers(network, Recipe(optimizer="adamw"), 0.0, scale_learning_rate=True)
    optimizers.update_rate_scales()
    optimizers.step(2e-3)
    assert [layer.weight[0, 0].item() for layer in network] == pytest.approx([0.0099, 0.297, -2e-3], rel=1e-4)
