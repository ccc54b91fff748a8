"""Records a network's intermediate feature maps, for feature distillation and Grad-CAM."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.utils.errors import InputError
from qat.layers import has_channels_first_convolution, to_channels_last

# Unpadded convolutions and rounding change the aspect ratio of a non-square feature map. Its shorter side may differ by
# this many pixels from the length that the image's aspect ratio gives.
MAX_ASPECT_ERROR = 2


class ImageFeatures(NamedTuple):
    # [batch, channels]: one embedding per image.
    global_features: Tensor
    # [batch, height, width, channels]
    feature_maps: Tensor


class FeatureMapRecorder:
    """Records the layer outputs that are feature maps: larger than 1x1, and with the image's aspect ratio."""

    def __init__(self, network: nn.Module) -> None:
        self.is_channels_first = has_channels_first_convolution(network)

    def to_channels_last(self, feature_map: Tensor) -> Tensor:
        """Convert `feature_map` from the network's layout to NHWC."""
        return to_channels_last(feature_map) if self.is_channels_first else feature_map

    def is_feature_map(self, output: Tensor, image_shape: torch.Size) -> bool:
        """Return whether `output` is a feature map of NHWC images of `image_shape`, and not a tensor of tokens."""
        if output.ndim != 4:
            return False
        height, width = self.to_channels_last(output).shape[1:3]
        image_height, image_width = image_shape[1:3]
        if image_height == image_width:
            return height == width > 1
        aspect_error = abs(height * image_width - width * image_height) / max(image_height, image_width)
        is_transposed = (width - height) * (image_width - image_height) < 0
        return min(height, width) > 1 and aspect_error <= MAX_ASPECT_ERROR and not is_transposed

    def record_feature_maps(
        self, network: nn.Module, images: Tensor, layers: Iterable[nn.Module]
    ) -> tuple[Tensor, list[tuple[nn.Module, Tensor]]]:
        """Run `network`, and return its output and the `(layer, feature_map)` pairs of `layers` in execution order.

        The feature maps are in the network's own layout.
        """
        recorded_maps: list[tuple[nn.Module, Tensor]] = []

        def record_output(layer: nn.Module, _inputs: object, output: object) -> None:
            if isinstance(output, Tensor) and self.is_feature_map(output, images.shape):
                recorded_maps.append((layer, output))

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(record_output))
            return network(images), recorded_maps


class FeatureMapHook:
    """Extracts the last feature map of a network."""

    def __init__(self, network: nn.Module, input_spec: InputSpec) -> None:
        self.recorder = FeatureMapRecorder(network)
        with torch.no_grad():
            images = torch.zeros(1, *input_spec.shape)
            _, recorded_maps = self.recorder.record_feature_maps(network.eval(), images, network.modules())
        if not recorded_maps:
            raise InputError("Distillation from --teacher needs a network with a feature map larger than 1x1.")
        self.layer, feature_map = recorded_maps[-1]
        self.channel_count = self.recorder.to_channels_last(feature_map).shape[3]
        self.feature_map: Tensor | None = None
        self.image_shape = images.shape

    def attach(self) -> AbstractContextManager[object]:
        """Return the context in which `run_network` works. `torch.compile` cannot trace the registration of a hook."""
        return self.layer.register_forward_hook(self._record_output)

    def run_network(self, network: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output of `network` and its last feature map, as [batch, height, width, channels]."""
        self.image_shape = images.shape
        output = network(images)
        feature_map, self.feature_map = self.feature_map, None
        assert feature_map is not None, "run_network was called outside of attach()."
        return output, self.recorder.to_channels_last(feature_map)

    def _record_output(self, _layer: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and self.recorder.is_feature_map(output, self.image_shape):
            self.feature_map = output
