"""The static parameters of one ONNX node."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from firmware_gen.utils.arrays import Array


@dataclass(frozen=True)
class NodeAttributes:
    values: dict[str, Any]
    opset: int
    # The batch size that the file's constants were exported for.
    export_batch_size: int
    # The number of output values of the node.
    output_count: int

    def get(self, name: str, default: Any = None) -> Any:
        return self.values.get(name, default)

    def resolve(self, name: str, input_value: Array | None, default: Any = None) -> Any:
        """Return `input_value` if it is given, or else the attribute `name`.

        Some parameters are attributes in older opsets, and inputs in newer ones.
        """
        return self.get(name, default) if input_value is None else input_value.tolist()

    def compute_pads(self, x: Tensor, kernel_size: Sequence[int]) -> list[int]:
        """Return the padding before each spatial axis of `x`, followed by the padding after each axis."""
        mode, ones = self.get("auto_pad", "NOTSET"), [1] * len(kernel_size)
        if not mode.startswith("SAME"):
            return list(self.get("pads", [0, 0] * len(kernel_size)))
        axes = zip(
            map(int, x.shape[2:]), kernel_size, self.get("strides", ones), self.get("dilations", ones), strict=True
        )
        totals = [
            max(0, (math.ceil(size / stride) - 1) * stride + (kernel - 1) * dilation + 1 - size)
            for size, kernel, stride, dilation in axes
        ]
        smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
        return smaller + larger if mode == "SAME_UPPER" else larger + smaller
