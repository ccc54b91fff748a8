"""Reduces a teacher's features to their principal components, because a tiny student cannot learn every channel."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from qat.runs.weights import load_tensors, save_tensors
from qat.training.feature_maps import ImageFeatures

GLOBAL_COMPONENT_COUNT, MAP_COMPONENT_COUNT = 256, 128
# The tensor names in projection.safetensors, in the order of the fields of `PcaProjection`.
# "whole" refers to the global (per-image) features, "map" to the feature maps, and "axes" to the principal components.
STORED_KEYS = ("whole_mean", "whole_axes", "map_mean", "map_axes")


@dataclass(frozen=True)
class PcaProjection:
    global_mean: Tensor
    # [teacher channels, components]
    global_components: Tensor
    # [height, width, teacher channels]. Subtracting a mean per position removes the teacher's positional encoding.
    # A student could not predict that encoding from a random crop.
    map_mean: Tensor
    map_components: Tensor

    @classmethod
    def fit(cls, features: ImageFeatures) -> Self:
        global_features, feature_maps = features
        return cls(
            global_features.mean(0),
            _compute_components(global_features, GLOBAL_COMPONENT_COUNT),
            feature_maps.mean(0),
            _compute_components(feature_maps, MAP_COMPONENT_COUNT),
        )

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Self:
        tensors, _ = load_tensors(path)
        return cls(*(tensors[key].to(device) for key in STORED_KEYS))

    def save(self, path: Path) -> None:
        save_tensors(path, dict(zip(STORED_KEYS, vars(self).values(), strict=True)), {})

    @property
    def global_channel_count(self) -> int:
        return self.global_components.shape[1]

    @property
    def map_channel_count(self) -> int:
        return self.map_components.shape[1]

    def project_features(self, features: ImageFeatures) -> ImageFeatures:
        """Return the projected features. Each of the two tensors has mean 0 and mean square 1 on the fitted data."""
        return ImageFeatures(
            (features.global_features - self.global_mean) @ self.global_components,
            (features.feature_maps - self.map_mean) @ self.map_components,
        )


def _compute_components(features: Tensor, component_count: int) -> Tensor:
    """Return the [channels, component_count] matrix that standardizes centered features and applies PCA."""
    centered = (features - features.mean(0)).flatten(0, -2)
    std = centered.std(0) + 1e-6
    standardized = centered / std
    variances, eigenvectors = torch.linalg.eigh((standardized.T @ standardized).double().cpu() / len(standardized))
    mean_variance = variances[-component_count:].mean().clamp(min=1e-12)
    components: Tensor = eigenvectors[:, -component_count:].flip(1) / mean_variance.sqrt()
    return components.to(features) / std[:, None]
