"""The in-memory form of a quantized TFLite graph. Operator kinds and options have the names of TFLite's schema."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from firmware_gen.utils.arrays import Array

Shape = tuple[int, ...]

# The schema's enums Padding, MirrorPadMode and ActivationFunctionType.
SAME, VALID = 0, 1
REFLECT, SYMMETRIC = 0, 1
NO_ACTIVATION, RELU, RELU_N1_TO_1, RELU6 = range(4)


@dataclass(eq=False, repr=False)
class Tensor:
    """An activation or a constant. Tensors are compared and hashed by identity."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    # Empty if the tensor is not quantized. Otherwise one element, or one per index of `channel_axis`.
    scales: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))
    zero_points: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    channel_axis: int = 0
    # The values of a constant, or None for an activation.
    data: Array | None = None
    # Whether the file stores two 4-bit values per byte. `data` always has one int8 element per value.
    is_int4: bool = False

    def __repr__(self) -> str:
        return f"{self.name} ({self.dtype}{list(self.shape)})"

    @property
    def is_quantized(self) -> bool:
        """Whether the dtype is int8, uint8 or int16, as opposed to float32 or an integer type for indices."""
        return self.dtype in (np.int8, np.uint8, np.int16)

    @property
    def scale(self) -> np.float32:
        scale: np.float32 = np.float32(self.scales[0])
        return scale

    @property
    def zero_point(self) -> int:
        return int(self.zero_points[0])

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def values(self) -> Array:
        """`data`, for a tensor that is known to be a constant."""
        assert self.data is not None, f"{self} is not a constant"
        return self.data

    def derive_activation(self, name: str, shape: Shape) -> Tensor:
        """Return a new activation with this tensor's dtype, scales and zero points."""
        return Tensor(name, shape, self.dtype, self.scales, self.zero_points)


def make_activation(name: str, shape: Shape, scale: float, zero_point: int, dtype: type = np.int8) -> Tensor:
    return Tensor(name, shape, np.dtype(dtype), np.array([scale], np.float32), np.array([zero_point], np.int64))


def make_constant(name: str, values: Array, scales: Array | None = None, channel_axis: int = 0) -> Tensor:
    """Return a constant that holds `values`. With `scales`, it is quantized symmetrically (zero point 0)."""
    scales = np.asarray([] if scales is None else scales, np.float32).ravel()
    return Tensor(name, values.shape, values.dtype, scales, np.zeros(len(scales), np.int64), channel_axis, values)


def make_int32_constant(name: str, values: object) -> Tensor:
    """Return an unquantized constant, such as an operator's axes or shape, from anything that `np.array` accepts."""
    return make_constant(name, np.array(values, np.int32))


def join_inputs(arrays: list[Array]) -> Array:
    """Return a model's inputs as one array: a single input unchanged, or several as their concatenated bytes."""
    return arrays[0] if len(arrays) == 1 else np.frombuffer(b"".join(array.tobytes() for array in arrays), np.uint8)


def split_tensor_bytes(content: bytes, tensors: list[Tensor]) -> list[Array]:
    """Return one 1-D array per tensor from `content`, which is the concatenation of the bytes of `tensors`."""
    offsets = accumulate((tensor.nbytes for tensor in tensors), initial=0)
    return [
        np.frombuffer(content, tensor.dtype, tensor.size, offset)
        for tensor, offset in zip(tensors, offsets, strict=False)
    ]


@dataclass(eq=False)
class Operator:
    # A name from the schema's BuiltinOperator enum, such as "CONV_2D".
    kind: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"{self.kind} {self.output.name!r}" if self.outputs else self.kind

    @property
    def output(self) -> Tensor:
        """The first output."""
        return self.outputs[0]


@dataclass
class Graph[OperatorT: Operator = Operator]:
    """A model's graph, with `operators` in execution order. The compiler's IR uses subclasses of `Operator`."""

    input: Tensor
    outputs: list[Tensor]
    operators: list[OperatorT]
    metadata: dict[str, bytes] = field(default_factory=dict)
    # The inputs after the first.
    other_inputs: list[Tensor] = field(default_factory=list)

    @property
    def inputs(self) -> list[Tensor]:
        return [self.input, *self.other_inputs]

    def list_tensors(self) -> list[Tensor]:
        """Return every activation and constant once, in order of first use."""
        operands = (tensor for operator in self.operators for tensor in (*operator.inputs, *operator.outputs))
        return list(dict.fromkeys([*self.inputs, *operands, *self.outputs]))

    def find_producers(self) -> dict[Tensor, OperatorT]:
        """Return the operator that writes each computed tensor."""
        return {tensor: operator for operator in self.operators for tensor in operator.outputs}

    def count_consumers(self) -> dict[Tensor, int]:
        """Return the number of operators that read each tensor, plus one if the tensor is a graph output."""
        counts: dict[Tensor, int] = defaultdict(int)
        for tensors in (self.outputs, *(operator.inputs for operator in self.operators)):
            for tensor in set(tensors):
                counts[tensor] += 1
        return counts

    def prune_dead_operators(self) -> Graph[OperatorT]:
        """Return a new graph without the operators that no output depends on."""
        live_tensors, live_operators = set(self.outputs), []
        for operator in reversed(self.operators):
            if live_tensors.intersection(operator.outputs):
                live_tensors.update(operator.inputs)
                live_operators.append(operator)
        return replace(self, operators=live_operators[::-1])
