"""Collects the TFLite operators that the nodes of a quantized network emit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from firmware_gen.tflite.graph import Operator, Shape, Tensor, make_int32_constant


class TfliteBuilder:
    """Each method appends the operators that it needs to `operators`, and returns the output tensor."""

    def __init__(self) -> None:
        self.operators: list[Operator] = []

    def add_operator(self, kind: str, inputs: list[Tensor], output: Tensor, **options: Any) -> Tensor:
        self.operators.append(Operator(kind, inputs, [output], options))
        return output

    def add_data_movement(self, kind: str, source: Tensor, name: str, shape: Shape, **arguments: object) -> Tensor:
        """Add an operator whose output has the scale and zero point of `source`.

        Each of `arguments` becomes an int32 constant input, named `<name>/<keyword>`.
        """
        constants = [make_int32_constant(f"{name}/{keyword}", values) for keyword, values in arguments.items()]
        return self.add_operator(kind, [source, *constants], source.derive_activation(name, shape))

    def add_spatial_padding(self, source: Tensor, name: str, padding: Sequence[Shape]) -> Tensor:
        """Zero-pad the NHWC tensor `source` by `padding`, which is ((top, bottom), (left, right))."""
        pad_widths = [(0, 0), *padding, (0, 0)]
        shape = compute_padded_shape(source.shape, pad_widths)
        return self.add_data_movement("PAD", source, name, shape, widths=pad_widths)

    def add_reshape(self, source: Tensor, name: str, shape: Shape) -> Tensor:
        """Reshape `source`. No operator is added if it is a constant or already has `shape`."""
        if source.shape == shape:
            return source
        if source.data is not None:
            return replace(source, name=name, shape=shape, data=source.data.reshape(shape))
        # Merge two consecutive reshapes. Dead-operator elimination removes the first if it has no other consumer.
        if self.operators and self.operators[-1].kind == "RESHAPE" and self.operators[-1].output is source:
            return self.add_reshape(self.operators[-1].inputs[0], name, shape)
        return self.add_data_movement("RESHAPE", source, name, shape, to=shape)


def compute_padded_shape(shape: Shape, pad_widths: Sequence[Shape]) -> Shape:
    """Return `shape` after padding. `pad_widths` has a (before, after) pair for each axis."""
    return tuple(size + sum(widths) for size, widths in zip(shape, pad_widths, strict=True))
