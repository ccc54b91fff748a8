"""The features of the shipped networks."""

import numpy as np
import pytest
import torch

from qat.audit.features import NetworkFeatureExtractor
from qat.runs.init_checkpoint import find_init_checkpoint


@pytest.mark.parametrize("name", ["general", "tomato"])
def test_features_describe_each_image_independently_of_its_batch(name):
    extractor = NetworkFeatureExtractor(find_init_checkpoint(name), torch.device("cpu"))
    pixels = np.random.default_rng(0).integers(0, (256, 128, 64), (3, *extractor.input_spec.shape), np.uint8)
    features = extractor.extract_features(pixels)
    np.testing.assert_allclose(extractor.extract_features(pixels[1:2])[0], features[1], rtol=1e-2, atol=1e-3)
    # The first layer's input is the normalized image.
    images = pixels / 128 - 1
    expected = np.concatenate([images.mean((1, 2)), images.std((1, 2)), images.max((1, 2))], 1)
    np.testing.assert_allclose(features[:, :9], expected, atol=1e-4)
