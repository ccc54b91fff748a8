"""The graph IR that the passes transform. A node is a TFLite operator with typed fields for the compiler.

A node's `options` hold only what the .tflite file states. A pass stores its results in named fields.
"""

from dataclasses import dataclass, field, replace

from firmware_gen.compiler.ir.fixed_point import QuantizedMultiplier
from firmware_gen.tflite.graph import Graph, Operator, Tensor
from firmware_gen.utils.arrays import Array


@dataclass(frozen=True)
class Epilogue:
    """The operations that a kernel applies to each accumulator before it stores the result."""

    # The operator's output before fusion. The kernel first requantizes to this tensor's scale and zero point, and
    # clamps to the range of the fused activation.
    unfused_output: Tensor
    # A fused lookup table, applied next: 256 int8 entries, for the values -128 to 127.
    lut: Array | None = None
    # A fused QUANTIZE operator, also applied to the requantized value. Only an int16 SOFTMAX has one.
    conversion: Operator | None = None


@dataclass(eq=False, repr=False)
class Node(Operator):
    """An operator in the IR, together with the operations that have been fused into it."""

    epilogue: Epilogue = field(init=False)

    def __post_init__(self) -> None:
        self.epilogue = Epilogue(self.output)

    def fuse_lut(self, lut_node: LutNode) -> None:
        """Move the consumer `lut_node` into the epilogue, and take over its output."""
        self.epilogue, self.outputs = replace(self.epilogue, lut=lut_node.entries), lut_node.outputs

    def fuse_conversion(self, conversion: Operator) -> None:
        """Move the consumer `conversion`, a QUANTIZE, into the epilogue, and take over its output."""
        self.epilogue, self.outputs = replace(self.epilogue, conversion=conversion), conversion.outputs

    def to_unfused_operator(self) -> Operator:
        """Return the operator without the lookup table or the conversion that has been fused into it."""
        return Operator(self.kind, self.inputs, [self.epilogue.unfused_output], self.options)


@dataclass(frozen=True)
class WindowDim:
    """The geometry of a sliding window along one spatial axis, in pixels."""

    kernel_size: int
    stride: int
    dilation: int
    # The leading padding. The trailing padding follows from the output size.
    padding: int

    def get_input_indices(self, output_index: int) -> range:
        """Return the input indices that the window reads for `output_index`. Those out of range are padding."""
        start = output_index * self.stride - self.padding
        return range(start, start + self.kernel_size * self.dilation, self.dilation)


@dataclass(eq=False, repr=False, kw_only=True)
class SlidingWindowNode(Node):
    """A convolution or a pooling operator."""

    y_dim: WindowDim
    x_dim: WindowDim


@dataclass(eq=False, repr=False, kw_only=True)
class ReductionNode(Node):
    """A SUM, MEAN, REDUCE_MAX, REDUCE_MIN, ARG_MAX or ARG_MIN."""

    # The reduced axes of the input, in ascending order. The pass `insert_transposes` makes them adjacent.
    axes: list[int]

    @property
    def reduced_count(self) -> int:
        """The number of input values per output value."""
        return self.inputs[0].size // self.output.size

    @property
    def output_multiplier(self) -> QuantizedMultiplier:
        """The multiplier that requantizes an accumulator to the output of a MEAN or a SUM."""
        ratio = QuantizedMultiplier.from_real(float(self.inputs[0].scale) / float(self.output.scale))
        if self.kind == "SUM":
            return ratio
        # TFLM shifts the multiplier left to preserve its precision, and then divides it by the count.
        shift = min(self.reduced_count.bit_length() - 1, 31 + ratio.exponent)
        return QuantizedMultiplier(ratio.multiplier * 2**shift // self.reduced_count, ratio.exponent - shift)


@dataclass(frozen=True)
class Int16Conversion:
    """An int8-to-int16 QUANTIZE whose output, `tensor`, is exactly `scale_factor * (input - zero_point)`."""

    tensor: Tensor
    scale_factor: int


@dataclass(eq=False, repr=False, kw_only=True)
class MatmulNode(Node):
    """A BATCH_MATMUL."""

    # Set if the .tflite file converts an int8 right-hand side to int16, and the kernel reads the int8 tensor instead.
    rhs_conversion: Int16Conversion | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class LutNode(Node):
    """A lookup table that replaces a chain of elementwise operators on one 8-bit tensor. Its kind is "TABLE"."""

    # The outputs for the input bytes -128 to 127.
    entries: Array


@dataclass(eq=False, repr=False, kw_only=True)
class GatherNode(Node):
    """An index map that replaces a chain of data-movement operators. Its kind is "MOVE"."""

    # For each output element, its index in the concatenation of the flattened inputs. None is the identity map.
    source_indices: Array | None


NodeGraph = Graph[Node]
