"""Converts a raw camera frame to 8-bit RGB, with results that are bit-exact with the firmware's conversion."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np

from firmware_gen.imaging.frame_spec import FRAME_FORMAT_NAMES, FrameSpec
from firmware_gen.imaging.preprocessing import Pixels
from firmware_gen.utils.arrays import Array


class FrameFormat(IntEnum):
    """The pixel format of a frame. The values equal those of the firmware's C enumeration."""

    RGB888 = 0
    RGB565 = 1
    RGB565_BIG_ENDIAN = 2
    YUYV = 3
    UYVY = 4
    GREY = 5
    YUV420 = 6


# The other formats have 2 bytes per pixel. The entry for YUV420 describes its luma plane.
BYTES_PER_PIXEL = {FrameFormat.RGB888: 3, FrameFormat.GREY: 1, FrameFormat.YUV420: 1}
# The full-range BT.601 coefficients of (U, V) for red, green and blue, in Q16 fixed point.
CHROMA_WEIGHTS = (0, 91881), (-22554, -46802), (116130, 0)


@dataclass(frozen=True)
class FrameLayout:
    format: FrameFormat
    width: int
    height: int
    # The distance in bytes between the starts of consecutive rows.
    stride: int

    @classmethod
    def from_spec(cls, frame: FrameSpec) -> Self:
        """Return the layout of `frame` without row padding."""
        frame_format = FrameFormat(FRAME_FORMAT_NAMES.index(frame.format))
        return cls(frame_format, frame.width, frame.height, frame.width * BYTES_PER_PIXEL.get(frame_format, 2))

    @property
    def byte_count(self) -> int:
        return self.stride * (self.height * 3 // 2 if self.format == FrameFormat.YUV420 else self.height)

    def convert_to_rgb(self, content: bytes) -> Pixels:
        """Return `content` as RGB of shape [height, width, 3]. Raise ValueError if `content` has another layout."""
        frame, bytes_per_pixel = np.frombuffer(content, np.uint8), BYTES_PER_PIXEL.get(self.format, 2)
        rows = frame[: self.height * self.stride].reshape(self.height, self.stride)
        pixels = rows[:, : self.width * bytes_per_pixel].reshape(self.height, self.width, bytes_per_pixel)
        match self.format:
            case FrameFormat.RGB888:
                return pixels
            case FrameFormat.GREY:
                return pixels.repeat(3, 2)
            case FrameFormat.RGB565:
                return _convert_rgb565(pixels[..., 1], pixels[..., 0])
            case FrameFormat.RGB565_BIG_ENDIAN:
                return _convert_rgb565(pixels[..., 0], pixels[..., 1])
            case FrameFormat.YUYV:
                return _convert_yuv(pixels[..., 0], pixels[..., 1].reshape(self.height, -1, 2).transpose(2, 0, 1))
            case FrameFormat.UYVY:
                return _convert_yuv(pixels[..., 1], pixels[..., 0].reshape(self.height, -1, 2).transpose(2, 0, 1))
            case FrameFormat.YUV420:
                chroma = frame[rows.size :].reshape(2, self.height // 2, self.stride // 2)[..., : self.width // 2]
                return _convert_yuv(pixels[..., 0], chroma)


def _convert_rgb565(high_bytes: Array, low_bytes: Array) -> Pixels:
    """Return RGB888. Each channel is expanded to 8 bits by replicating its high bits."""
    red, green, blue = high_bytes >> 3, (high_bytes & 7) << 3 | low_bytes >> 5, low_bytes & 31
    return np.stack([red << 3 | red >> 2, green << 2 | green >> 4, blue << 3 | blue >> 2], 2)


def _convert_yuv(luma: Array, chroma: Array) -> Pixels:
    """Return RGB888. `chroma` holds U and V, as [2, height, width / 2] or, for 4:2:0, [2, height / 2, width / 2]."""
    u, v = chroma.astype(np.int32) - 128
    rgb = np.empty((*luma.shape, 3), np.uint8)
    for channel, (u_weight, v_weight) in enumerate(CHROMA_WEIGHTS):
        offsets = ((u_weight * u + v_weight * v + 32768) >> 16).astype(np.int16)
        rgb[..., channel] = (luma + offsets.repeat(2, 1).repeat(len(luma) // len(u), 0)).clip(0, 255)
    return rgb
