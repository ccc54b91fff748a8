"""The registry of lowering functions, and the state that they share.

A position is one pixel or token of a tensor, with all its channels. A tile is a range of consecutive positions.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from firmware_gen.compiler.ir.nodes import Node
from firmware_gen.compiler.ir.program import Buffer, CallGenerator, LoweredOp, Operand, Region
from firmware_gen.compiler.ir.tiling import get_positions_per_row, round_up, split_into_tiles
from firmware_gen.compiler.isa import OVERREAD_BYTES, InstructionSet
from firmware_gen.compiler.lowering.cost_model import FlashConfig
from firmware_gen.tflite.graph import Tensor


class TileCall(NamedTuple):
    """The arguments of a kernel that maps one contiguous input tile to one output tile."""

    output: Region
    input: Region
    # The size of the tile. Each kernel's C header states whether the unit is positions or elements.
    length: int


class ScratchAllocator:
    """A bump allocator for one operator's scratch buffer. Scratch is temporary memory for a single kernel call."""

    def __init__(self) -> None:
        self.size_bytes = 0

    def allocate(self, size_bytes: int) -> int:
        """Reserve `size_bytes`, and return their offset from the start of scratch."""
        offset = self.size_bytes
        self.size_bytes += round_up(size_bytes, OVERREAD_BYTES)
        return offset


@dataclass
class LoweringContext:
    """The target, the memory budgets, and the buffers of the tensors that have been lowered so far."""

    isa: InstructionSet
    # The flash budget. Some kernel variants trade flash for speed, and None disallows those variants.
    flash: FlashConfig | None
    # A soft limit on each separate use of scratch, such as the im2col buffer or the packed input.
    scratch_budget_bytes: int
    buffers: dict[Tensor, Buffer] = field(default_factory=dict)

    def get_operand(self, tensor: Tensor) -> Operand:
        """Return `tensor` with its buffer, which is created on first use."""
        if tensor not in self.buffers:
            self.buffers[tensor] = Buffer(tensor.name, None if tensor.data is None else tensor.data.tobytes())
        return Operand(tensor, self.buffers[tensor])

    def create_tile_call_generator(
        self, node: Node, input_channels: int, output_channels: int, length_per_position: int = 1
    ) -> CallGenerator:
        """Return a generator of `TileCall`s for a `node` that computes each position independently.

        A position has `input_channels` input elements and `output_channels` output elements. A call's `length` is its
        position count times `length_per_position`.
        """
        source, target = self.get_operand(node.inputs[0]), self.get_operand(node.output)
        position_bytes = max(
            input_channels * source.tensor.dtype.itemsize, output_channels * target.tensor.dtype.itemsize
        )
        position_count, row_length = target.tensor.size // output_channels, get_positions_per_row(source.tensor.shape)

        def generate_calls(tile_bytes: int) -> Iterator[TileCall]:
            for start, count in split_into_tiles(position_count, row_length, position_bytes, tile_bytes):
                yield TileCall(
                    output=target.get_region(start * output_channels, count * output_channels),
                    input=source.get_region(start * input_channels, count * input_channels),
                    length=count * length_per_position,
                )

        return generate_calls


# The first argument is the node, whose class depends on the operator kind. The result is None for a node that needs no
# code, such as a reshape.
type LoweringFunction = Callable[[Any, LoweringContext], LoweredOp | None]

LOWERINGS: dict[str, LoweringFunction] = {}


def register_lowering[Function: LoweringFunction](*kinds: str) -> Callable[[Function], Function]:
    """Return a decorator that registers a lowering function for the operator `kinds`."""

    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(kinds, function))
        return function

    return register
