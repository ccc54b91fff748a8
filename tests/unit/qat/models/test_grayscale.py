"""One-channel inputs: RGB weights carry over, and a one-channel network keeps its own input."""

import json

import pytest
import torch
from torch import nn

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.utils.errors import InputError
from qat.models import build_network, find_architecture
from qat.preflight.exportable import require_export_matches_network, require_exportable
from qat.runs.directory import RunDirectory
from qat.runs.init_checkpoint import load_init_weights
from qat.runs.recipe import Recipe
from qat.runs.weights import save_tensors
from tests.support.onnx_models import GraphBuilder
from tests.support.tiny_network import TINY_RECIPE
from tests.support.training import initialize_run_on_color_dataset

LABELS = ["a", "b", "c"]
GRAY_IMAGES = torch.rand(2, 32, 64, 1, generator=torch.Generator().manual_seed(0)) * 2 - 1


def build_seeded_network(**settings):
    torch.manual_seed(0)
    return build_network(Recipe(size="64x32", **settings), len(LABELS)).eval()


def assert_same_logits_as_rgb(gray_network, rgb_network):
    expected = rgb_network(GRAY_IMAGES.repeat(1, 1, 1, 3))
    # An untrained network's logits depend only weakly on the image, so the tolerance is relative to that dependence.
    tolerance = 0.02 * float((expected[0] - expected[1]).detach().abs().max())
    assert tolerance > 0
    torch.testing.assert_close(gray_network(GRAY_IMAGES), expected, rtol=0, atol=tolerance)


def build_gray_cnn(class_count):
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 6 * 10, class_count))


def build_gray_mlp(class_count):
    return nn.Sequential(nn.Flatten(), nn.Linear(8 * 12, class_count))


def build_gray_onnx(shape):
    graph = GraphBuilder(shape)
    if shape[3] == 1:
        graph.add("Transpose", perm=[0, 3, 1, 2])
    return graph.add("Conv", graph.make_weights(8, 1, 3, 3)).add_head()


@pytest.mark.parametrize("model", ["utvaa-tiny", "swift-lite-cvt"])
@pytest.mark.parametrize("is_checkpoint_gray", [False, True])
def test_checkpoint_gives_the_same_logits_with_the_other_channel_count(model, is_checkpoint_gray, tmp_path):
    networks = {grayscale: build_seeded_network(model=model, grayscale=grayscale) for grayscale in (False, True)}
    checkpoint, stored_network = RunDirectory(tmp_path), networks[is_checkpoint_gray]
    for _ in range(30):
        # The initial BatchNorm statistics would attenuate the image to nothing.
        stored_network.train()(GRAY_IMAGES.repeat(1, 1, 1, 1 if is_checkpoint_gray else 3))
    save_tensors(checkpoint.float_weights, stored_network.eval().state_dict(), {"labels": LABELS})
    load_init_weights(checkpoint, networks[not is_checkpoint_gray], LABELS)
    assert_same_logits_as_rgb(networks[True], networks[False])


def write_timm_config(directory, input_size, mean, std):
    pytest.importorskip("timm")
    pretrained_config = {"input_size": input_size, "mean": mean, "std": std, "first_conv": "conv1.0"}
    (directory / "config.json").write_text(
        json.dumps({"architecture": "test_resnet", "pretrained_cfg": pretrained_config})
    )
    return str(directory)


def test_timm_stem_is_reduced_to_one_channel(tmp_path):
    model = write_timm_config(tmp_path, [3, 32, 32], [0.4, 0.5, 0.6], [0.2, 0.3, 0.4])
    gray_network = build_seeded_network(model=model, grayscale=True)
    assert gray_network.network.conv1[0].weight.shape[1] == 1
    assert_same_logits_as_rgb(gray_network, build_seeded_network(model=model))


def test_one_channel_timm_network_keeps_its_shape(tmp_path):
    model = write_timm_config(tmp_path, [1, 32, 64], [0.5], [0.25])
    architecture = find_architecture(model)
    assert (architecture.get_default_size(), architecture.is_grayscale()) == ((64, 32), True)
    assert build_seeded_network(model=model, grayscale=True)(GRAY_IMAGES).shape == (2, len(LABELS))


@pytest.mark.parametrize("kind", ["module", "onnx"])
def test_rgb_network_receives_three_copies_and_exports(kind, tmp_path):
    graph = GraphBuilder().add_stem().add_head()
    model, class_count = (TINY_RECIPE["model"], 3) if kind == "module" else (graph.save(tmp_path), 5)
    networks = []
    for grayscale in (False, True):
        torch.manual_seed(0)
        recipe = Recipe(model=model, size="64x32", normalize="imagenet", grayscale=grayscale)
        networks.append(build_network(recipe, class_count).eval())
    assert_same_logits_as_rgb(networks[1], networks[0])
    require_exportable(recipe, list("abcde")[:class_count])
    require_export_matches_network(recipe, class_count)


@pytest.mark.parametrize("function_name", ["build_gray_cnn", "build_gray_mlp"])
def test_one_channel_module_is_detected(function_name, tmp_path):
    run = initialize_run_on_color_dataset(tmp_path, model=f"{__name__}:{function_name}", size="12x8")
    assert run.settings.recipe.input_spec == InputSpec(8, 12, 1)


@pytest.mark.parametrize("shape", [(1, 1, 12, 16), (1, 12, 16, 1), (1, "channels", 12, 16)], ids=str)
def test_one_channel_onnx_file_keeps_its_shape(shape, tmp_path):
    model = build_gray_onnx(shape).save(tmp_path)
    architecture = find_architecture(model)
    assert (architecture.get_default_size(), architecture.is_grayscale()) == ((16, 12), True)
    require_export_matches_network(Recipe(model=model, size="16x12", grayscale=True, normalize="0:1"), 5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"grayscale": False}, "Omit --no-grayscale"), ({"grayscale": True, "normalize": "imagenet"}, "one mean")],
)
def test_rgb_setting_for_a_one_channel_network_is_rejected(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        build_network(Recipe(model=build_gray_onnx((1, 1, 16, 16)).save(tmp_path), size=16, **settings), 5)
