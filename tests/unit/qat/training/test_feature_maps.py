"""The last feature map of a non-square input, for distillation and Grad-CAM."""

import numpy as np
import pytest

from qat.models import build_network
from qat.report.diagnostics import compute_grad_cam
from qat.runs.recipe import Recipe
from qat.training.feature_maps import FeatureMapHook
from tests.support.training import TINY_MODEL


@pytest.mark.parametrize(
    ("model", "expected_shape", "expected_channel_count"),
    [("utvaa-tiny", (4, 6), 288), ("swift-lite-cvt", (4, 6), 256), (TINY_MODEL, (29, 45), 32)],
)
def test_last_feature_map_of_a_non_square_input_is_found(model, expected_shape, expected_channel_count):
    recipe = Recipe(model=model, size="96x64", grayscale=True)
    network = build_network(recipe, 3).eval()
    assert FeatureMapHook(network, recipe.input_spec).channel_count == expected_channel_count
    pixels = np.random.default_rng(0).integers(0, 256, recipe.input_spec.shape, np.uint8)
    assert compute_grad_cam(network, pixels, 0).shape == expected_shape
