"""Describes each image by a vector of features, from a backbone, a run or a teacher."""

import math
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.imaging.preprocessing import Pixels
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.errors import InputError
from qat.data.batches import normalize_pixels
from qat.layers import WEIGHT_LAYERS, flatten_positions
from qat.models import build_network
from qat.runs.directory import BackboneDirectory, RunDirectory
from qat.runs.init_checkpoint import load_init_weights
from qat.runs.recipe import Recipe

# A backbone's features separate classes better at this input size than at the smaller size that it was pretrained at.
MIN_BACKBONE_INPUT_SIZE = 160
# See `_pool_positions`.
MIN_ROW_LENGTH, POSITION_GROUP_SIZE = 32, 64


class FeatureExtractor(ABC):
    input_spec: InputSpec

    @torch.inference_mode()
    def extract_features(self, pixels: Pixels) -> Array:
        """Return the [images, features] float32 array for a batch of `pixels` that match `input_spec`."""
        features = torch.cat(self._compute_feature_blocks(torch.from_numpy(pixels)), 1).float().cpu().numpy()
        if not np.isfinite(features).all():
            raise InputError("The network's features are not finite. Use a different --model or --teacher.")
        return features

    @abstractmethod
    def _compute_feature_blocks(self, pixels: Tensor) -> list[Tensor]:
        """Return tensors of shape [images, channels]."""


class NetworkFeatureExtractor(FeatureExtractor):
    """Pools the input of every convolution and linear layer.

    The last layer describes only what the network was trained to distinguish. Earlier layers add color and texture.
    """

    def __init__(self, checkpoint: RunDirectory, device: torch.device) -> None:
        recipe = checkpoint.settings.recipe
        self.device, self.input_spec = device, recipe.input_spec
        # Building a network draws initial weights, which must not advance the caller's random number generator.
        with torch.random.fork_rng([]):
            if isinstance(checkpoint, BackboneDirectory):
                network = build_network(checkpoint.resolve_network_copy(recipe), class_count=2)
                load_init_weights(checkpoint, network, [None, None])
            else:
                from qat.training.float_training import load_float_network  # Slow to import.

                network = load_float_network(checkpoint)
        # Of the networks that a backbone can have, only UtVAA is known to accept any input size.
        is_resizable = isinstance(checkpoint, BackboneDirectory) and recipe.model.startswith("utvaa")
        if is_resizable and self.input_spec.longer_side < MIN_BACKBONE_INPUT_SIZE:
            self.input_spec = replace(self.input_spec, height=MIN_BACKBONE_INPUT_SIZE, width=MIN_BACKBONE_INPUT_SIZE)
        self.network = network.eval().to(device)

    def _compute_feature_blocks(self, pixels: Tensor) -> list[Tensor]:
        blocks: list[Tensor] = []
        previous_input: Tensor | None = None

        def pool_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            nonlocal previous_input
            # Consecutive layers can share an input, as the query, key and value projections do. An input whose first
            # axis is not the batch, such as a table of positions, does not describe an image.
            if inputs[0] is not previous_input and len(inputs[0]) == len(pixels):
                blocks.extend(_pool_positions(flatten_positions(layer, inputs[0])))
            previous_input = inputs[0]

        with ExitStack() as hooks:
            for layer in self.network.modules():
                if isinstance(layer, WEIGHT_LAYERS):
                    hooks.enter_context(layer.register_forward_pre_hook(pool_input))
            self.network(normalize_pixels(pixels.to(self.device)))
        return blocks


class TeacherFeatureExtractor(FeatureExtractor):
    """Concatenates a teacher's global features with the mean of its last feature map."""

    def __init__(self, name: str, device: torch.device) -> None:
        from qat.training.distillation.teacher import Teacher

        self.teacher = Teacher(name, Recipe().teacher_size).freeze(device)
        self.input_spec = InputSpec.square(self.teacher.input_size)

    def _compute_feature_blocks(self, pixels: Tensor) -> list[Tensor]:
        global_features, feature_maps = self.teacher.extract_features(pixels)
        return [global_features, feature_maps.mean((1, 2))]


def _pool_positions(x: Tensor) -> list[Tensor]:
    """Return the per-channel mean, standard deviation and maximum of the [batch, positions, channels] `x`."""
    batch_size, position_count, channel_count = x.shape
    if position_count == 1:
        return [x[:, 0]]
    # A CPU reduces short rows several times slower than long ones, so neighboring positions are joined into one row.
    group_size = math.gcd(position_count, POSITION_GROUP_SIZE) if channel_count < MIN_ROW_LENGTH else 1
    rows = x.reshape(batch_size, -1, group_size * channel_count)
    group_shape = batch_size, group_size, channel_count
    mean = rows.mean(1).view(group_shape).mean(1)
    variance = (rows - mean.repeat(1, group_size)[:, None]).square_().mean(1).view(group_shape).mean(1)
    return [mean, variance.sqrt(), rows.amax(1).view(group_shape).amax(1)]
