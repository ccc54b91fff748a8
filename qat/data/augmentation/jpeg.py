"""The loss of baseline JPEG compression with 4:2:0 chroma subsampling, for a batch on any device."""

import io
import math
from functools import cache
from typing import NamedTuple

import torch
from PIL import Image, JpegImagePlugin
from torch import Tensor
from torch.nn import functional

RGB_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))
# In pixels: the size of a DCT block, and of a minimum coded unit, which has one block of each chroma plane.
BLOCK_SIZE, MCU_SIZE = 8, 16


class _Constants(NamedTuple):
    # The [64, 64] matrix from a flattened block to its coefficients.
    block_dct: Tensor
    # The [2, 64] quantization tables of luma and chroma at quality 50.
    base_tables: Tensor
    rgb_to_ycbcr: Tensor
    ycbcr_to_rgb: Tensor


def compress_jpeg(images: Tensor, quality: Tensor) -> Tensor:
    """Return the NCHW `images` after encoding and decoding. `quality` is [batch], on libjpeg's scale of 1 to 100."""
    _, channel_count, height, width = images.shape
    constants = _get_constants(images.device)
    # Adding 0.5 to each dividend gives libjpeg's integer division despite floating-point rounding.
    percentage = torch.where(quality < 50, 5000.5 / quality, 200 - 2 * quality).floor()
    tables = ((constants.base_tables * percentage[:, None, None] + 50.5) / 100).floor().clamp(1, 255)
    if height % MCU_SIZE or width % MCU_SIZE:
        images = functional.pad(images, (0, -width % MCU_SIZE, 0, -height % MCU_SIZE), "replicate")
    centered = images - 128
    decoded = _quantize_blocks(centered, tables[:, :1]) if channel_count == 1 else _compress_rgb(centered, tables)
    return decoded[:, :, :height, :width].add_(128).clamp_(0, 255)


def _compress_rgb(images: Tensor, tables: Tensor) -> Tensor:
    """Return the zero-centered NCHW `images` after quantization with the [batch, 2, 64] luma and chroma `tables`."""
    count, constants = len(images), _get_constants(images.device)
    ycbcr = torch.bmm(constants.rgb_to_ycbcr.expand(count, 3, 3), images.flatten(2)).view(images.shape)
    luma, chroma = ycbcr[:, :1], ycbcr[:, 1:]
    luma.copy_(_quantize_blocks(luma, tables[:, :1]))
    # This is `avg_pool2d`, which is several times slower on a CPU.
    row_sums = chroma[:, :, ::2] + chroma[:, :, 1::2]
    subsampled_chroma = _quantize_blocks((row_sums[..., ::2] + row_sums[..., 1::2]) / 4, tables[:, 1:])
    chroma.copy_(functional.interpolate(subsampled_chroma, scale_factor=2, mode="bilinear"))
    return torch.bmm(constants.ycbcr_to_rgb.expand(count, 3, 3), ycbcr.flatten(2)).view(images.shape)


def _quantize_blocks(planes: Tensor, tables: Tensor) -> Tensor:
    """Return the NCHW `planes` with their DCT coefficients rounded to multiples of the [batch, 1, 64] `tables`."""
    count, channel_count, height, _ = planes.shape
    block_dct = _get_constants(planes.device).block_dct
    blocks = planes.reshape(count, channel_count, height // BLOCK_SIZE, BLOCK_SIZE, -1, BLOCK_SIZE).transpose(3, 4)
    coefficients = blocks.reshape(count, -1, BLOCK_SIZE**2) @ block_dct.T
    decoded = coefficients.div_(tables).round_().mul_(tables) @ block_dct
    return decoded.view(blocks.shape).transpose(3, 4).reshape(planes.shape)


@cache
def _get_constants(device: torch.device) -> _Constants:
    index = torch.arange(BLOCK_SIZE)
    dct = functional.normalize(torch.cos((index + 0.5) * index[:, None] * math.pi / BLOCK_SIZE))
    Image.new("RGB", (1, 1)).save(encoded := io.BytesIO(), "JPEG", quality=50)
    tables = JpegImagePlugin.JpegImageFile(io.BytesIO(encoded.getvalue())).quantization
    rgb_to_ycbcr = torch.tensor(RGB_TO_YCBCR)
    constants = torch.kron(dct, dct), torch.tensor([tables[0], tables[1]]), rgb_to_ycbcr, rgb_to_ycbcr.inverse()
    return _Constants(*(constant.to(device) for constant in constants))
