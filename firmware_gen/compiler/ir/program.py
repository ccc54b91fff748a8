"""The compiler's low-level IR: lowered operators, and the kernel calls that execute them.

A `LoweredOp` is a C kernel with its constant parameters. It is executed as a sequence of `KernelCall`s. Each call
computes one row or tile of the output. The arena is the one RAM buffer that holds all activations.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np

from firmware_gen.tflite.graph import Tensor

# Struct fields that kernels use only in arithmetic, never in a branch. Their values can differ between layers that are
# otherwise identical, without changing which instructions run.
ARITHMETIC_ONLY_FIELDS = frozenset({"zero_point", "input_zero_point", "output_zero_point", "padding_value"})


@dataclass(eq=False)
class Buffer:
    """The storage of a tensor, as flat bytes. Tensors that are reshapes of each other share a buffer."""

    name: str
    # The contents of a buffer in flash, or None for a buffer in the arena.
    constant: bytes | None = None


class Region(NamedTuple):
    """The byte range [start, end) of a buffer. The memory planner later assigns its offset in the arena."""

    buffer: Buffer
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class Operand(NamedTuple):
    tensor: Tensor
    buffer: Buffer

    def get_region(self, start: int, count: int) -> Region:
        """Return the region of `count` elements from the flat element index `start`."""
        element_bytes = self.tensor.dtype.itemsize
        return Region(self.buffer, start * element_bytes, (start + count) * element_bytes)


@dataclass(frozen=True, kw_only=True)
class Struct:
    """The base of dataclasses that are emitted as C structs: `BinaryParams` becomes `binary_params`.

    Field names must equal those in C. A field that is 0 or None is omitted from the C initializer.
    """


def count_array_bytes(value: object) -> int:
    """Return the total size of the NumPy arrays in `value`, including those of nested structs."""
    if isinstance(value, Struct):
        return sum(map(count_array_bytes, vars(value).values()))
    return value.nbytes if isinstance(value, np.ndarray) else 0


class CallArguments(Protocol):
    """The arguments of one kernel call: a NamedTuple that mirrors a C struct (`BinaryCall` mirrors `binary_call`).

    The first field is `output`, the region that the call writes. Each other field is a region that it reads, a list of
    such regions, or an integer. None is an absent region, such as an input row that lies in the padding.
    """

    @property
    def output(self) -> Region: ...

    def _asdict(self) -> dict[str, Any]: ...


class InputCall(NamedTuple):
    """A call that suspends inference until the application has written one input row to `output`."""

    output: Region


class FeatureFlag(Enum):
    """A C macro that enables a slower code path of the runtime. It is set only if some operator needs that path."""

    # A channel's scale needs `RoundingMode.ROUND_ANY_SCALE`, as any scale of 0.5 or more does.
    HAS_UNRESTRICTED_SCALE = auto()
    # A weight is -128, so the sum of two int8 products can overflow int16.
    HAS_FULL_RANGE_WEIGHTS = auto()
    HAS_INT4_WEIGHTS = auto()
    HAS_INT16_SOFTMAX = auto()


class RoundingMode(IntEnum):
    """How accumulators are requantized. runtime/native/fixed_point.h defines and describes the same values."""

    ROUND_TWICE = 0
    ROUND_ANY_SCALE = 1
    ROUND_POSITIVE = 2
    ROUND_ONCE = 3
    ROUND_BY_MULTIPLY = 4


class KernelSpecialization(NamedTuple):
    """A C function that is defined by expanding `macro` with `constants`. Equal specializations are emitted once."""

    macro: str
    constants: tuple[tuple[str, int], ...]

    @classmethod
    def from_constants(cls, macro: str, **constants: int) -> KernelSpecialization:
        """Return the specialization of `macro`. `constants` must be in the order of the macro's parameters."""
        return cls(macro, tuple(constants.items()))


# Takes a tile size in bytes, and returns the arguments of each call. One call processes about that many bytes.
CallGenerator = Callable[[int], Iterable[CallArguments]]


@dataclass(eq=False, kw_only=True)
class LoweredOp:
    """An operator bound to a C kernel. Reports and the generated C call it a layer."""

    # The kernel's public name, which is stored in report.json.
    kernel: str
    # The stem of the file in runtime/native/kernels that defines the kernel.
    header: str
    # The C function that runs the calls is `specialization` if that is set, and otherwise `function_name`.
    function_name: str = ""
    specialization: KernelSpecialization | None = None
    parameters: Struct | None
    generate_calls: CallGenerator
    scratch_bytes: int = 0
    # Whether a call may overwrite an input of the same size as its output.
    in_place: bool = False
    # Whether each call depends on the previous one, so that one thread must run them all.
    is_sequential: bool = False
    feature_flags: set[FeatureFlag] = field(default_factory=set)
    fast_variant: KernelVariant | None = None
    name: str = ""
    description: str = ""
    # The output tensor's index in the .tflite file, or None if a compiler pass created that tensor.
    tensor_index: int | None = None
    # The operator's index in topological order.
    graph_index: int = -1


class KernelVariant(NamedTuple):
    """An alternative lowering of an operator, which is faster but needs more flash."""

    layer: LoweredOp
    saved_cycles: float


class KernelCall:
    """One invocation of a lowered operator's kernel."""

    def __init__(self, layer: LoweredOp, arguments: CallArguments) -> None:
        self.layer, self.arguments, self.output_region = layer, arguments, arguments.output
        # One value for each word of the C struct, so lists are flattened. The first is the output.
        self.argument_values: list[Region | int | None] = []
        for value in arguments._asdict().values():
            self.argument_values += value if isinstance(value, list) else [value]
        # The regions that the call reads. Constants are excluded: they create no dependency and need no arena space.
        self.input_regions = [
            value for value in self.argument_values[1:] if isinstance(value, Region) and value.buffer.constant is None
        ]
