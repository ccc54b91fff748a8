"""The layout, memory format and batch size of an imported module's input."""

from functools import partial

import pytest
import torch
from torch import nn

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.utils.errors import InputError
from qat.layers import Conv
from qat.preflight.exportable import require_exportable
from qat.report.diagnostics import compute_grad_cam, extract_features
from qat.training.feature_maps import FeatureMapHook
from tests.support import operator_networks
from tests.support.custom_modules import SIZE, Classifier, PatchClassifier, build_module, register_module
from tests.support.export_checks import convert_to_pixels, make_random_images


def test_module_without_convolution_receives_nchw(monkeypatch):
    network, images = build_module(monkeypatch, PatchClassifier), make_random_images(SIZE)
    torch.manual_seed(0)
    assert torch.allclose(network(images), PatchClassifier(5)(images.permute(0, 3, 1, 2).contiguous()), atol=1e-6)


def test_module_built_from_qat_layers_receives_nhwc(monkeypatch):
    module, images = nn.Sequential(Conv(3, 2), nn.Flatten(), nn.Linear(2 * SIZE**2, 5)), make_random_images(SIZE)
    assert torch.equal(build_module(monkeypatch, lambda _: module)(images), module(images))


def test_channels_last_module_is_rejected_with_a_hint_to_permute_its_input(monkeypatch):
    recipe = register_module(
        monkeypatch, lambda count: nn.Sequential(nn.Linear(3, 1), nn.Flatten(), nn.Linear(64, count))
    )
    with pytest.raises(InputError, match=r"\[1, 3, 8, 8\].*x.permute\(0, 2, 3, 1\)"):
        require_exportable(recipe, list("ab"))


def test_in_place_normalization_leaves_the_images_unchanged(monkeypatch):
    network = build_module(
        monkeypatch, partial(Classifier, forward=lambda network, x: network.compute_logits(x.sub_(0.5)))
    )
    images = make_random_images(SIZE)
    network(images)
    assert torch.equal(images, make_random_images(SIZE))


def test_module_that_calls_view_only_in_training_receives_contiguous_input(monkeypatch):
    def forward(network, images):
        return network.compute_logits(images.view(len(images), -1).view_as(images) if network.training else images)

    network = build_module(monkeypatch, partial(Classifier, forward=forward))
    assert network.train()(make_random_images(SIZE)).shape == (4, 5)


@pytest.mark.parametrize(
    ("batch_size", "message"), [(1, "runs on a batch of 1 but not on a batch of 2"), (32, "runs on a batch of 32")]
)
def test_fixed_batch_size_is_rejected_with_its_source_line(batch_size, message, monkeypatch):
    def forward(network, images):
        return network.head(network.compute_features(images).reshape(batch_size, 8))

    with pytest.raises(InputError, match=message) as rejection:
        require_exportable(register_module(monkeypatch, partial(Classifier, forward=forward)), list("ab"))
    assert "reshape(batch_size, 8)" in str(rejection.value)


def test_error_for_a_fixed_feature_count_names_the_nearest_valid_input_size(monkeypatch):
    def forward(network, images):
        return network.head(nn.functional.avg_pool2d(network.compute_feature_map(images), 4).view(-1, 8))

    recipe = register_module(monkeypatch, partial(Classifier, forward=forward)).model_copy(update={"size": 16})
    with pytest.raises(InputError, match=r"returns \[8, 2\] for 2 images.*nearest size that it takes is 14"):
        require_exportable(recipe, list("ab"))


def test_feature_map_of_nchw_module_is_returned_channels_last():
    layers = nn.Conv2d(8, 6, 3, 2, 1), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1)
    network = operator_networks.build_operator_network(operator_networks.apply_layers, *layers)
    images = make_random_images(operator_networks.SIZE)
    hook, pixels = FeatureMapHook(network, InputSpec.square(operator_networks.SIZE)), convert_to_pixels(images[0])
    assert hook.channel_count == 6
    with hook.attach():
        assert hook.run_network(network, images)[1].shape == (4, 5, 5, 6)
    assert compute_grad_cam(network, pixels, 0).shape == (5, 5)
    assert extract_features(network, [pixels])[0].shape == (6,)
