"""The shape and the preprocessing of a model's image input, shared by training, evaluation and device tests."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple, Self


class ResizeMode(StrEnum):
    """How a source image is mapped to the input's height and width."""

    # Scale each axis independently, so the aspect ratio can change and no pixel is cropped.
    STRETCH = "stretch"
    # Keep the aspect ratio, and fill the input with the center of the image.
    CROP = "crop"
    # Keep the aspect ratio, fit the whole image into the input, and pad the rest.
    LETTERBOX = "letterbox"


class Normalization(NamedTuple):
    """The model receives (byte - mean) / std. Each tuple has one value for all channels, or one per channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


# The normalization of every model that `qat` exports. Its results are exact in int8, and the value 0 is mid-gray.
DEFAULT_NORMALIZATION = Normalization(mean=(128,), std=(128,))


@dataclass(frozen=True)
class InputSpec:
    """An image input of `height` by `width` pixels, with 3 (RGB) or 1 (grayscale) `channels`."""

    height: int
    width: int
    channels: int = 3
    resize_mode: ResizeMode = ResizeMode.STRETCH
    normalization: Normalization = DEFAULT_NORMALIZATION

    @classmethod
    def square(cls, size: int) -> Self:
        """Return the spec of an RGB input of `size` by `size` pixels."""
        return cls(size, size)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one image: (height, width, channels)."""
        return self.height, self.width, self.channels

    @property
    def pixel_count(self) -> int:
        return self.height * self.width

    @property
    def byte_count(self) -> int:
        """The size of one image with one byte per channel."""
        return self.pixel_count * self.channels

    @property
    def longer_side(self) -> int:
        return max(self.height, self.width)

    def scale_to_longer_side(self, longer_side: int) -> Self:
        """Return this spec, scaled so that its longer side is `longer_side` pixels. The aspect ratio is preserved."""
        scale = longer_side / self.longer_side
        return replace(self, height=round(self.height * scale), width=round(self.width * scale))

    @property
    def size_text(self) -> str:
        """The width and the height in the syntax of --size, such as "96" or "160x128"."""
        return str(self.width) if self.height == self.width else f"{self.width}x{self.height}"

    def __str__(self) -> str:
        return f"{self.size_text} px"
