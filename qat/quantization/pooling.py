"""The node for max and average pooling. TFLite requires the output to have the input's scale and zero point."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from firmware_gen.tflite import graph
from firmware_gen.tflite.graph import Shape
from qat.layers import to_channels_first, to_channels_last
from qat.quantization.nodes import Node
from qat.quantization.quantizers import INT8_MIN
from qat.quantization.tflite_builder import TfliteBuilder


class Pool(Node):
    """Pools an NHWC tensor. `kind` is "max" or "avg".

    `padding` is ((top, bottom), (left, right)). Padded positions are excluded from the maximum and from the average.
    """

    def __init__(
        self,
        name: str,
        source: Node,
        kind: str,
        kernel_size: Shape,
        stride: Shape,
        padding: Sequence[Shape] = ((0, 0), (0, 0)),
    ) -> None:
        output_size = [
            (source.shape[1 + axis] + sum(padding[axis]) - kernel_size[axis]) // stride[axis] + 1 for axis in (0, 1)
        ]
        super().__init__(name, (1, *output_size, source.shape[3]), [source], None)
        self.kind, self.kernel_size, self.stride, self.padding = kind, kernel_size, stride, padding

    @property
    def padding_mode(self) -> int | None:
        """TFLite's VALID or SAME, or None if neither describes `padding`."""
        if not any(map(any, self.padding)):
            return graph.VALID
        axes = zip(self.inputs[0].shape[1:3], self.shape[1:3], self.stride, self.padding, strict=True)
        is_same = all(
            output_size == math.ceil(input_size / stride) and before == (before + after) // 2
            for input_size, output_size, stride, (before, after) in axes
        )
        return graph.SAME if is_same else None

    def compute(self, *inputs: torch.Tensor) -> torch.Tensor:
        x, pad_widths = to_channels_first(inputs[0]), [*self.padding[1], *self.padding[0]]
        if self.kind == "max":
            x = functional.pad(x, pad_widths, value=-math.inf) if any(pad_widths) else x
            return to_channels_last(functional.max_pool2d(x, self.kernel_size, self.stride))
        # Dividing by the fraction of each window that is inside the input excludes the padding from the average.
        padded_means, valid_fractions = (
            functional.avg_pool2d(functional.pad(values, pad_widths), self.kernel_size, self.stride)
            for values in (x, torch.ones_like(x[:1, :1]))
        )
        output: torch.Tensor = self.output_quantizer(to_channels_last(padded_means / valid_fractions))
        return output

    def emit(self, builder: TfliteBuilder, *inputs: graph.Tensor) -> graph.Tensor:
        source, padding_mode = inputs[0], self.padding_mode
        if padding_mode is None:
            source, padding_mode = self._emit_max_pool_padding(builder, source), graph.VALID
        return builder.add_operator(
            "MAX_POOL_2D" if self.kind == "max" else "AVERAGE_POOL_2D",
            [source],
            self.make_output_tensor(),
            padding=padding_mode,
            filterHeight=self.kernel_size[0],
            filterWidth=self.kernel_size[1],
            strideH=self.stride[0],
            strideW=self.stride[1],
        )

    def _emit_max_pool_padding(self, builder: TfliteBuilder, source: graph.Tensor) -> graph.Tensor:
        """Pad `source` with INT8_MIN, which cannot change a maximum.

        PAD fills with the zero point, so it is used if the zero point is INT8_MIN, for example after a ReLU. Otherwise
        PADV2 is used.
        """
        padded = builder.add_spatial_padding(source, f"{self.name}/pad", self.padding)
        if source.zero_point != INT8_MIN:
            pad_value = source.derive_activation(f"{self.name}/pad/value", (1,))
            pad_value.data = np.array([INT8_MIN], np.int8)
            builder.operators[-1].kind = "PADV2"
            builder.operators[-1].inputs.append(pad_value)
        return padded
