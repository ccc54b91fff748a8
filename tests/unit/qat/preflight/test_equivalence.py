"""The checks that compare an imported module with its export before training."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.utils.errors import InputError
from qat.models.adaptation import adapt_network
from qat.preflight.equivalence import require_equivalent_export
from qat.preflight.exportable import require_export_matches_network, require_exportable
from qat.quantization import network as quantized_network
from qat.quantization.activations import UnaryOp
from qat.quantization.passes import optimize_graph
from tests.support.custom_modules import Classifier, register_module
from tests.support.export_checks import make_random_images, randomize_parameters

SIZE = 10


class TransformClassifier(nn.Module):
    """A convolution to 8 channels, then `transform(layers, feature_map)`, then a linear layer on the flat result."""

    def __init__(self, transform, layers):
        super().__init__()
        self.stem, self.layers, self.transform = nn.Conv2d(3, 8, 3, padding=1), nn.Sequential(*layers), transform
        self.head = nn.Linear(transform(self.layers, torch.zeros(2, 8, SIZE, SIZE))[0].numel(), 5)

    def forward(self, images):
        return self.head(self.transform(self.layers, self.stem(images)).flatten(1))


def apply_average_pools(_layers, x):
    x = functional.avg_pool2d(functional.avg_pool2d(x, 3, 2, 1), 3, 1, 1, count_include_pad=False)
    return functional.avg_pool2d(x, 2, ceil_mode=True)


def apply_adaptive_pools(_layers, x):
    return functional.adaptive_max_pool2d(functional.adaptive_avg_pool2d(x, (5, 4)), (3, 1))


def apply_squeeze_and_excitation(layers, x):
    return x * layers[1](layers[0](functional.adaptive_avg_pool2d(x, 1)).relu_()).sigmoid().expand_as(x)


def apply_in_place_residual(layers, x):
    output = layers(x)
    output += x
    return functional.relu(output, inplace=True)


def apply_self_attention(layers, x):
    tokens = x.flatten(2).transpose(1, 2)
    return layers[0](tokens, tokens, tokens, need_weights=False)[0].mean(1)


# Each case is a transform and a function that creates its layers.
EQUIVALENT_CASES = {
    "average pools": (apply_average_pools, list),
    "adaptive pools": (apply_adaptive_pools, list),
    "squeeze and excitation": (apply_squeeze_and_excitation, lambda: [nn.Conv2d(8, 2, 1), nn.Conv2d(2, 8, 1)]),
    "residual": (apply_in_place_residual, lambda: [nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)]),
    "attention": (apply_self_attention, lambda: [nn.MultiheadAttention(8, 2, batch_first=True)]),
}


def double_first_channels(feature_map):
    feature_map[:, :4] *= 2
    return feature_map


def register_transform(monkeypatch, transform):
    """Return a recipe for a classifier that applies `transform` to its feature map."""

    def forward(network, images):
        return network.head(transform(network.norm(network.stem(images))).mean((2, 3)))

    return register_module(monkeypatch, partial(Classifier, forward=forward))


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda x: double_first_channels(x).tanh(), r"lowered graph .* first node that differs is tanh .*torch.cat"),
        (lambda x: x + 1e-5 * double_first_channels(x.clone()).tanh(), "first node that differs is tanh"),
        (functional.dropout, r"first node that differs is dropout .*training=self.training"),
        (lambda x: x.relu() / len(x), r"first node that differs is head \(Linear\).* batch size"),
        (lambda x: x.tanh() if torch.compiler.is_exporting() else x, "traced graph .* first node that differs is head"),
        (lambda x: x.relu() if torch.jit.is_tracing() else x.tanh(), "float.onnx .* first node that differs is tanh"),
    ],
)
def test_mismatch_names_the_first_node_that_differs(transform, cause, monkeypatch):
    with pytest.raises(InputError, match=cause):
        require_export_matches_network(register_transform(monkeypatch, transform), 5)


@pytest.mark.parametrize("case", EQUIVALENT_CASES)
def test_correct_export_is_accepted(case):
    torch.manual_seed(0)
    transform, create_layers = EQUIVALENT_CASES[case]
    network = adapt_network(TransformClassifier(transform, create_layers()), InputSpec.square(SIZE), None)
    assert require_equivalent_export(randomize_parameters(network, SIZE), make_random_images(SIZE), case, 8) is None


def test_faulty_optimization_pass_is_detected(monkeypatch):
    def optimize_with_fault(graph):
        next(node for node in graph.nodes if isinstance(node, UnaryOp)).function = torch.sigmoid
        optimize_graph(graph)

    monkeypatch.setattr(quantized_network, "optimize_graph", optimize_with_fault)
    with pytest.raises(InputError, match=r"optimized graph .* first node that differs is tanh"):
        require_export_matches_network(register_transform(monkeypatch, torch.tanh), 5)


def test_failed_onnx_export_names_the_operator_and_prints_nothing(monkeypatch, capfd):
    recipe = register_transform(monkeypatch, lambda x: x.erfinv() if torch.jit.is_tracing() else x)
    with pytest.raises(InputError, match=r"cannot be written as float\.onnx.*erfinv"):
        require_export_matches_network(recipe, 5)
    assert capfd.readouterr() == ("", "")


def test_failure_in_the_backward_pass_is_rejected(monkeypatch):
    with pytest.raises(InputError, match=r"fails in a training step.*inplace operation"):
        require_exportable(register_transform(monkeypatch, lambda x: x.sigmoid().add_(1)), list("ab"))


def test_frozen_module_is_rejected_unless_float_epochs_is_zero(monkeypatch):
    recipe = register_module(monkeypatch, lambda count: Classifier(count).requires_grad_(False))
    require_exportable(recipe.model_copy(update={"epochs": 0}), list("ab"))
    with pytest.raises(InputError, match="no trainable parameter"):
        require_exportable(recipe, list("ab"))
