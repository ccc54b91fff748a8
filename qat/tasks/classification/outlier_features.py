"""Provides outliers for fitting the out-of-distribution head. They are precomputed features of generic real images.

This package ships a pretrained backbone, together with that backbone's features for a sample of its pretraining images.
A ridge regression maps those features into the feature space of a newly trained network. The regression is fitted by
running both networks on the same images.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from qat.data.batches import normalize_pixels
from qat.layers import get_classifier_name, to_channels_first, to_channels_last
from qat.models import build_network
from qat.runs.directory import BackboneDirectory
from qat.runs.init_checkpoint import DEFAULT_BACKBONE
from qat.runs.weights import load_tensors

OUTLIER_FEATURES_PATH = DEFAULT_BACKBONE / "everyday.safetensors"
# The ridge regularization, relative to the mean variance of the features.
RIDGE_FRACTION = 0.01


class ReferenceBackbone:
    """The shipped backbone without its classifier."""

    def __init__(self, device: torch.device) -> None:
        backbone = BackboneDirectory(DEFAULT_BACKBONE)
        recipe, (weights, _) = backbone.settings.recipe, load_tensors(backbone.float_weights)
        self.network, self.input_spec = build_network(recipe, 1), recipe.input_spec
        classifier_name = get_classifier_name(self.network)
        self.network.set_submodule(classifier_name, nn.Identity())
        self.network.load_state_dict({key: weights[key] for key in weights if not key.startswith(classifier_name)})
        self.network.to(device).eval()

    @torch.no_grad()
    def extract_features(self, images: Tensor) -> Tensor:
        """Return [batch, channels] features on the CPU, for NHWC `images` of any size with values from 0 to 255."""
        # Antialiasing is slow, and has an effect only when downscaling.
        is_downscaling = max(images.shape[1:3]) > min(size := self.input_spec.shape[:2])
        resized_images = functional.interpolate(
            to_channels_first(images.float().expand(-1, -1, -1, 3)), size, mode="bilinear", antialias=is_downscaling
        )
        features: Tensor = self.network(normalize_pixels(to_channels_last(resized_images)))
        return features.cpu()


def load_outlier_features() -> Tensor:
    """Return the reference backbone's [images, channels] features of generic images."""
    return load_tensors(OUTLIER_FEATURES_PATH)[0]["features"].float()


def transfer_outlier_features(reference_features: Tensor, network_features: Tensor) -> Tensor:
    """Return the shipped outlier features, mapped into the feature space of `network_features`.

    The two arguments are the [images, channels] features of the same images, from the reference backbone and from
    the trained network.
    """
    reference_mean, network_mean = reference_features.mean(0), network_features.mean(0)
    centered = reference_features - reference_mean
    gram_matrix = centered.T @ centered
    ridge = RIDGE_FRACTION * gram_matrix.diag().mean() * torch.eye(len(gram_matrix))
    linear_map: Tensor = torch.linalg.solve(gram_matrix + ridge, centered.T @ (network_features - network_mean))
    return (load_outlier_features() - reference_mean) @ linear_map + network_mean
