"""Converts a `Plan` (a model's scheduled kernel calls and memory layout) to the values that the C templates print.

The generated C code interprets a table of 16-bit or 32-bit integers, called program words. In that table, a kernel
call is a layer index followed by the call's arguments, and an argument is either an integer or a buffer offset.
Offsets below `Plan.arena_bytes` address the arena, and larger ones address the constant pool in flash.
"""

import re
from dataclasses import dataclass
from itertools import batched

import numpy as np

from firmware_gen.compiler.codegen.c_syntax import format_c_number, make_c_identifier
from firmware_gen.compiler.ir.program import (
    Buffer,
    FeatureFlag,
    KernelCall,
    KernelSpecialization,
    LoweredOp,
    Region,
    Struct,
)
from firmware_gen.compiler.ir.tiling import round_up
from firmware_gen.compiler.isa import OVERREAD_BYTES
from firmware_gen.compiler.planning.output_traces import OutputTrace
from firmware_gen.compiler.planning.plan import Plan
from firmware_gen.utils.arrays import Array

# 0xFFFF is reserved for NULL_OFFSET, the C constant that means "no buffer".
MAX_16_BIT_WORD = 2**16 - 2
MACRO_ARGUMENTS_PER_LINE = 5


@dataclass
class EmittedLayer:
    layer: LoweredOp
    # The name of the layer's parameter struct. The same name in upper case is the enum constant for the layer's index.
    symbol: str
    # The C function that executes the layer's calls. Empty for the input layer.
    function_name: str
    # The constant arrays that no earlier layer has defined, by C name.
    arrays: dict[str, Array]
    # The C type and the initializer of the parameter struct. Both are empty if the layer has no parameters.
    struct_name: str
    initializer: str
    argument_word_count: int
    # Tells the generated code how many output bytes each call of the layer writes.
    trace: OutputTrace


@dataclass
class EmittedCall:
    layer: EmittedLayer
    # The program words of each argument, by name. None is printed as NULL_OFFSET.
    arguments: dict[str, list[int | None]]
    # For each argument word, the size in bytes of the arena region that the word addresses, or 0 if there is none.
    extents: list[int]


class Emitter:
    """Assigns C names to the layers and arrays of `plan`, and encodes its calls as program words."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        # The constant pool: constant operands other than weights.
        self.constants = bytearray()
        self._constant_offsets: dict[Buffer, int] = {}
        self._array_names: dict[tuple[str, bytes], str] = {}
        # The C function name of each specialization, which is a kernel that a macro defines for one layer's constants.
        self.specializations: dict[KernelSpecialization, str] = {}
        self._emitted_layers = {layer: self._emit_layer(layer, index) for index, layer in enumerate(plan.layers)}
        self.layers = list(self._emitted_layers.values())
        self.calls = list(map(self._emit_call, plan.calls))
        self.outputs = [self._encode_word(region) for region in plan.outputs]
        self.headers = sorted({layer.header for layer in plan.layers[1:]})
        # The field names of each call struct. The generated C asserts that the C structs have this field order.
        self.call_structs = {
            _get_c_type_name(calls[0].arguments): list(calls[0].arguments._asdict())
            for calls in plan.calls_by_layer.values()
        }
        self.feature_flags = {
            flag.name: any(flag in layer.feature_flags for layer in plan.layers) for flag in FeatureFlag
        }
        all_words = (word or 0 for call in self.calls for words in call.arguments.values() for word in words)
        max_word = max(plan.arena_bytes + len(self.constants), len(self.layers), *all_words)
        self.word_bytes = 2 if max_word <= MAX_16_BIT_WORD else 4

    @property
    def flash_bytes(self) -> int:
        """The size of the weights, the constant pool and the program table. Code is not included."""
        array_bytes = sum(array.nbytes for layer in self.layers for array in layer.arrays.values())
        word_count = sum(1 + len(call.extents) for call in self.calls)
        return array_bytes + len(self.constants) + self.word_bytes * word_count

    @property
    def specialization_definitions(self) -> list[str]:
        """The macro invocations that define the specialized kernels."""
        return [_format_macro_call(specialization, symbol) for specialization, symbol in self.specializations.items()]

    def _emit_layer(self, layer: LoweredOp, index: int) -> EmittedLayer:
        symbol = f"layer{index}_{make_c_identifier(layer.name)}"
        arrays: dict[str, Array] = {}
        struct_name, initializer = "", ""
        if layer.parameters:
            struct_name = _get_c_type_name(layer.parameters)
            initializer = self._format_initializer(layer.parameters, symbol, arrays)
        function_name = (
            self._register_specialization(layer.specialization) if layer.specialization else layer.function_name
        )
        word_count = len(self.plan.calls_by_layer[layer][0].argument_values)
        trace = self.plan.traces[layer]
        return EmittedLayer(layer, symbol, function_name, arrays, struct_name, initializer, word_count, trace)

    def _emit_call(self, call: KernelCall) -> EmittedCall:
        arguments = {
            name: list(map(self._encode_word, value if isinstance(value, list) else [value]))
            for name, value in call.arguments._asdict().items()
        }
        extents = [
            value.size if isinstance(value, Region) and value.buffer.constant is None else 0
            for value in call.argument_values
        ]
        return EmittedCall(self._emitted_layers[call.layer], arguments, extents)

    def _encode_word(self, value: Region | int | None) -> int | None:
        """Return the offset of a region, or any other `value` unchanged. Adds new constants to the constant pool."""
        if not isinstance(value, Region):
            return value
        buffer = value.buffer
        if buffer.constant is None:
            return self.plan.memory.get_offset(value)
        if buffer not in self._constant_offsets:
            self._constant_offsets[buffer] = len(self.constants)
            padded_size = round_up(len(buffer.constant), OVERREAD_BYTES) + OVERREAD_BYTES
            self.constants += buffer.constant.ljust(padded_size, b"\0")
        return self.plan.arena_bytes + self._constant_offsets[buffer] + value.start

    def _format_initializer(self, struct: Struct, symbol: str, arrays: dict[str, Array]) -> str:
        """Return a designated initializer for the nonzero fields of `struct`, or "" if it has none.

        Arrays that are not yet defined are added to `arrays`, with `symbol` as the prefix of their names.
        """
        fields = []
        for name, value in vars(struct).items():
            if isinstance(value, Struct):
                text = self._format_initializer(value, symbol, arrays)
            elif isinstance(value, np.ndarray):
                text = self._register_array(value, f"{symbol}_{name}", arrays)
            elif isinstance(value, KernelSpecialization):
                text = self._register_specialization(value)
            else:
                text = format_c_number(value) if value else ""
            if text:
                fields.append(f".{name} = {text}")
        return "{" + ", ".join(fields) + "}" if fields else ""

    def _register_specialization(self, specialization: KernelSpecialization) -> str:
        """Return the C function name of `specialization`. The first call for a specialization assigns the name."""
        name = f"{specialization.macro.lower()}_{len(self.specializations)}"
        return self.specializations.setdefault(specialization, name)

    def _register_array(self, array: Array, name: str, arrays: dict[str, Array]) -> str:
        """Return the C name of an identical earlier array, or else add `array` to `arrays` and return `name`."""
        key = array.dtype.name, array.tobytes()
        if key not in self._array_names:
            self._array_names[key] = name
            arrays[name] = array
        return self._array_names[key]


def _format_macro_call(specialization: KernelSpecialization, symbol: str) -> str:
    arguments = [symbol, *(f"/* {name} */ {format_c_number(value)}" for name, value in specialization.constants)]
    lines = map(", ".join, batched(arguments, MACRO_ARGUMENTS_PER_LINE, strict=False))
    return specialization.macro + "(" + ",\n    ".join(lines) + ")"


def _get_c_type_name(struct: object) -> str:
    """Return the name of the C struct that corresponds to `struct`: its Python class name in snake case."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(struct).__name__).lower()
