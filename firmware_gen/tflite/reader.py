"""Parses a .tflite flatbuffer into a `Graph`."""

import math
import struct
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from firmware_gen.tflite.graph import Graph, Operator, Tensor
from firmware_gen.tflite.hints import FULL_INT8_HINT
from firmware_gen.tflite.schema import DTYPES, FILE_IDENTIFIER, OPERATOR_NAMES, TYPE_NAMES, get_default_options
from firmware_gen.tflite.supported_operators import FOLDED_KINDS, require_known_operators
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.errors import InputError, UnsupportedModelError


def read_tflite(content: bytes) -> Graph:
    """Return the first subgraph of the .tflite file whose bytes are `content`.

    Error messages are lowercase clauses, because the caller prefixes them with the file's name.
    """
    if content[4:8] != FILE_IDENTIFIER:
        raise InputError("it is not a TFLite file")
    try:
        return _read_graph(schema.ModelT.InitFromPackedBuf(content, 0))
    except (struct.error, IndexError, KeyError, ValueError, TypeError, AttributeError, OverflowError) as error:
        raise InputError("it is a TFLite file that is truncated or corrupt") from error


def _read_graph(model: Any) -> Graph:
    subgraph = model.subgraphs[0]
    operator_entries = subgraph.operators or []
    kinds = [_get_operator_kind(model.operatorCodes[entry.opcodeIndex]) for entry in operator_entries]
    require_known_operators(kinds, extra_kinds=FOLDED_KINDS)
    tensors = [_read_tensor(entry, index, model.buffers) for index, entry in enumerate(subgraph.tensors)]
    operators = [
        Operator(
            kind,
            # Index -1 marks an absent optional input, such as a bias.
            [tensors[index] for index in entry.inputs if index >= 0],
            [tensors[index] for index in entry.outputs],
            get_default_options(kind) | (vars(entry.builtinOptions) if entry.builtinOptions else {}),
        )
        for kind, entry in zip(kinds, operator_entries, strict=True)
    ]
    metadata = {_decode_text(entry.name): _read_buffer(model.buffers[entry.buffer]) for entry in model.metadata or []}
    first_input, *other_inputs = (tensors[index] for index in subgraph.inputs)
    return Graph(first_input, [tensors[index] for index in subgraph.outputs], operators, metadata, other_inputs)


def _get_operator_kind(operator_code: Any) -> str:
    if operator_code.customCode:
        return f"CUSTOM {_decode_text(operator_code.customCode)!r}"
    builtin_code = max(operator_code.builtinCode, operator_code.deprecatedBuiltinCode)
    return OPERATOR_NAMES.get(builtin_code, f"builtin operator {builtin_code}")


def _decode_text(encoded: bytes | None) -> str:
    return (encoded or b"").decode(errors="replace")


def _read_buffer(buffer: Any) -> bytes:
    return b"" if buffer.data is None else bytes(buffer.data)


def _read_tensor(entry: Any, index: int, buffers: list[Any]) -> Tensor:
    name, type_name = _decode_text(entry.name) or f"tensor{index}", TYPE_NAMES[entry.type]
    is_int4 = type_name == "INT4"
    if entry.sparsity or not (is_int4 or type_name in DTYPES):
        storage_type = "sparse" if entry.sparsity else type_name.lower()
        raise UnsupportedModelError(f"its tensor {name!r} is {storage_type}. {FULL_INT8_HINT}")
    shape = () if entry.shape is None else tuple(map(int, entry.shape))
    tensor = Tensor(name, shape, DTYPES["INT8" if is_int4 else type_name], is_int4=is_int4)
    if entry.quantization and entry.quantization.scale is not None:
        tensor.scales = np.array(entry.quantization.scale, np.float32)
        tensor.zero_points = np.array(entry.quantization.zeroPoint, np.int64)
        tensor.channel_axis = entry.quantization.quantizedDimension
    if content := _read_buffer(buffers[entry.buffer]):
        values = _unpack_int4(content)[: math.prod(shape)] if is_int4 else np.frombuffer(content, tensor.dtype)
        tensor.data = values.reshape(shape)
    return tensor


def _unpack_int4(content: bytes) -> Array:
    """Return two sign-extended int8 values per byte of `content`, the low nibble first."""
    packed = np.frombuffer(content, np.int8)
    return np.stack([packed << 4 >> 4, packed >> 4], axis=1).ravel()
