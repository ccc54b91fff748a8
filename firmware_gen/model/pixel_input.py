"""Converts uint8 pixels to a model's input tensor: normalization, quantization and channel layout."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from firmware_gen.imaging.input_spec import DEFAULT_NORMALIZATION, InputSpec, Normalization, ResizeMode
from firmware_gen.imaging.preprocessing import Pixels
from firmware_gen.tflite.graph import Graph, Tensor
from firmware_gen.tflite.metadata import METADATA_KEY, read_metadata
from firmware_gen.tflite.standard_metadata import read_input_normalization
from firmware_gen.tflite.supported_operators import find_quantized_tensor
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.errors import InputError

# The normalizations that can be inferred from the quantization range of the input tensor.
RANGE_NORMALIZATIONS = {
    "0:1": Normalization((0,), (255,)),
    "-1:1": Normalization((127.5,), (127.5,)),
    "0:255": Normalization((0,), (1,)),
}
NAMED_NORMALIZATIONS = RANGE_NORMALIZATIONS | {
    "imagenet": Normalization((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
}
NORMALIZE_CHOICES = "0:1|-1:1|0:255|imagenet|MEAN,STD"
# Calibration images rarely contain pure black and white. Each end of the input's quantization range may therefore
# differ from normalized black or white, by up to this fraction of the distance between black and white.
RANGE_TOLERANCE = 0.025
# A --normalize value is rejected if it maps the 256 pixel values to fewer quantization levels than this.
MIN_DISTINCT_LEVELS = 8
# In LSBs: the rounding error of 0.5, plus a margin for the float32 precision of a tensor's scale.
MAX_ROUNDING_ERROR = 0.51
PIXEL_VALUES = np.arange(256)


class UnknownNormalizationError(InputError):
    """The input has the shape of an image, but its normalization is neither stored nor inferable."""


@dataclass(frozen=True)
class PixelInput:
    spec: InputSpec
    channels_first: bool
    # Shape (channels, 256): the input tensor's value for each channel and pixel value.
    lookup_table: Array

    @property
    def pixel_bytes(self) -> int:
        return self.spec.byte_count

    @property
    def buffer_bytes(self) -> int:
        """The RAM that the device needs to reorder interleaved pixels for a channels-first input.

        The model consumes all of channel 0 first, so the other channels are buffered until the image is complete.
        """
        return self.spec.pixel_count * (self.spec.channels - 1) if self.channels_first else 0

    @cached_property
    def xor_mask(self) -> int | None:
        """The mask for which every input value equals `pixel ^ mask`, or None if the device needs `lookup_table`."""
        mask = 0x80 if self.lookup_table.dtype == np.int8 else 0
        is_xor = self.lookup_table.itemsize == 1 and (self.lookup_table.view(np.uint8) == PIXEL_VALUES ^ mask).all()
        return mask if is_xor and not self.channels_first else None

    def encode(self, pixels: Pixels) -> Array:
        """Return the input tensor, with a batch axis, for uint8 `pixels` of shape (height, width, channels)."""
        if self.xor_mask is not None:
            return (pixels ^ np.uint8(self.xor_mask)).view(self.lookup_table.dtype)[None]
        values: Array = self.lookup_table[np.arange(self.spec.channels), pixels]
        return np.ascontiguousarray(values.transpose(2, 0, 1) if self.channels_first else values)[None]


def find_pixel_input(graph: Graph, normalize: str | None, resize: str | None = None) -> PixelInput | None:
    """Return the pixel conversion for the input of `graph`, or None if that input is not a single image.

    `normalize` and `resize` are the values of --normalize and --resize, which override the model's metadata.
    """
    tensor = graph.input
    is_image = len(tensor.shape) == 4 and tensor.shape[0] == 1 and {tensor.shape[1], tensor.shape[3]} & {1, 3}
    if graph.other_inputs or not is_image:
        if normalize or resize:
            option, inputs = "--normalize" if normalize else "--resize", " and ".join(map(str, graph.inputs))
            raise InputError(f"{option} needs a model with one image input, but this model takes {inputs}")
        return None
    channels_first = tensor.shape[3] not in (1, 3)
    height, width, channels = (tensor.shape[axis] for axis in ((2, 3, 1) if channels_first else (1, 2, 3)))
    resize_mode = _resolve_resize_mode(graph, resize)
    normalization = parse_normalization(normalize) or _read_stored_normalization(graph) or _infer_normalization(graph)
    mean, std = (np.array(values, float) for values in normalization)
    if not ({len(mean), len(std)} <= {1, channels} and np.isfinite([*mean, *std]).all()):
        raise InputError(
            f"its normalization needs one finite mean and std, or one pair for each of its {channels} channels"
        )
    if (std <= 0).any():
        raise InputError(f"its normalization has the standard deviation {std.min():g}, which must be above 0")
    real_values = np.broadcast_to((PIXEL_VALUES - mean[:, None]) / std[:, None], (channels, 256))
    if normalize:
        level_count = len(np.unique(_quantize_table(real_values, find_quantized_tensor(graph, tensor))))
        if level_count < MIN_DISTINCT_LEVELS:
            raise InputError(
                f"--normalize {normalize} maps all pixels from black to white to only {level_count} quantization levels"
            )
    spec = InputSpec(height, width, channels, resize_mode, normalization)
    return PixelInput(spec, channels_first, _quantize_table(real_values, tensor))


def parse_normalization(text: str | None) -> Normalization | None:
    """Parse a --normalize value. The result is in pixel units, where white is 255."""
    if text is None:
        return None
    if text in NAMED_NORMALIZATIONS:
        return NAMED_NORMALIZATIONS[text]
    try:
        numbers = tuple(map(float, text.split(",")))
    except ValueError:
        numbers = ()
    if len(numbers) not in (2, 6):
        raise InputError(
            f"--normalize takes {NORMALIZE_CHOICES}, not {text!r}. "
            "MEAN,STD may also be three means followed by three standard deviations"
        )
    mean, std = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
    # Keras and TFLite give mean and std for pixels in [0, 255]. PyTorch gives them for [0, 1], so its std is below 1.
    if max(std) < 1:
        return Normalization(tuple(255 * value for value in mean), tuple(255 * value for value in std))
    if max(*std, *mean) == 1:
        raise InputError(
            f"--normalize {text} is ambiguous: it could be for pixels in [0, 255] or in [0, 1]. Use 0:255 or 0:1"
        )
    return Normalization(mean, std)


def _resolve_resize_mode(graph: Graph, resize: str | None) -> ResizeMode:
    if resize is None:
        metadata = read_metadata(graph)
        return metadata.resize_mode if metadata else ResizeMode.STRETCH
    if resize not in ResizeMode:
        raise InputError(f"--resize takes {'|'.join(ResizeMode)}, not {resize!r}")
    return ResizeMode(resize)


def _read_stored_normalization(graph: Graph) -> Normalization | None:
    if METADATA_KEY in graph.metadata:  # The model was exported by `qat`.
        return DEFAULT_NORMALIZATION
    stored = read_input_normalization(graph)
    return Normalization(*map(tuple, stored)) if stored else None


def _infer_normalization(graph: Graph) -> Normalization:
    """Return the entry of RANGE_NORMALIZATIONS that matches the quantization range of the input."""
    tensor = find_quantized_tensor(graph, graph.input)
    limits = np.iinfo(tensor.dtype)
    real_range = (np.array([limits.min, limits.max]) - tensor.zero_point) * float(tensor.scale)
    for normalization in RANGE_NORMALIZATIONS.values():
        pixel_range = real_range * normalization.std + normalization.mean
        if np.allclose(pixel_range, [0, 255], rtol=0, atol=255 * RANGE_TOLERANCE):
            return normalization
    raise UnknownNormalizationError(
        f"The model's input ranges from {real_range[0]:.3g} to {real_range[1]:.3g}, which matches no standard image "
        f"normalization. Specify it with --normalize {NORMALIZE_CHOICES}, or pass the raw tensor as a .bin file."
    )


def _quantize_table(real_values: Array, tensor: Tensor) -> Array:
    """Convert `real_values`, of shape (channels, 256), to the type and quantization of `tensor`."""
    if tensor.dtype.kind == "f":
        return real_values.astype(tensor.dtype)
    limits = np.iinfo(tensor.dtype)
    levels = (real_values / float(tensor.scale) + tensor.zero_point).clip(limits.min, limits.max)
    # With the normalization -1:1, every pixel value falls halfway between two levels. Mapping pixel value n to the
    # n-th level then has the same error as rounding, and lets the device use an XOR instead of a lookup table.
    if tensor.dtype.itemsize == 1 and np.abs(levels - (PIXEL_VALUES + limits.min)).max() <= MAX_ROUNDING_ERROR:
        levels = np.broadcast_to(PIXEL_VALUES + limits.min, real_values.shape)
    return np.asarray(levels.round().astype(tensor.dtype))
