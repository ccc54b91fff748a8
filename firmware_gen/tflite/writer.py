"""Serializes a `Graph` as a .tflite flatbuffer."""

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from firmware_gen.tflite.graph import Graph, Operator, Tensor
from firmware_gen.tflite.schema import FILE_IDENTIFIER, SCHEMA_VERSION, get_options_table_name

BUFFER_ALIGNMENT = 16
# By convention, buffer 0 is empty, and every tensor without constant data refers to it.
EMPTY_BUFFER_INDEX = 0


class _AlignedBuffer(schema.BufferT):  # type: ignore[misc]
    """A buffer that aligns its data as the schema requires. The generated `BufferT` ignores that alignment."""

    def __init__(self, content: bytes = b"") -> None:
        super().__init__()
        self.data = np.frombuffer(content, np.uint8) if content else None

    def Pack(self, builder: Any) -> Any:
        if self.data is not None:
            builder.Prep(BUFFER_ALIGNMENT, len(self.data))
        return super().Pack(builder)


def write_tflite(graph: Graph) -> bytes:
    """Return the content of a .tflite file whose only subgraph is `graph`."""
    buffers = [_AlignedBuffer()]

    def add_buffer(content: bytes) -> int:
        buffers.append(_AlignedBuffer(content))
        return len(buffers) - 1

    tensor_indices = {tensor: index for index, tensor in enumerate(graph.list_tensors())}
    kinds = sorted({operator.kind for operator in graph.operators})
    subgraph = schema.SubGraphT(
        tensors=[
            _build_tensor(tensor, EMPTY_BUFFER_INDEX if tensor.data is None else add_buffer(_encode_values(tensor)))
            for tensor in tensor_indices
        ],
        inputs=[tensor_indices[tensor] for tensor in graph.inputs],
        outputs=[tensor_indices[tensor] for tensor in graph.outputs],
        operators=[
            _build_operator(operator, kinds.index(operator.kind), tensor_indices) for operator in graph.operators
        ],
        name="main",
    )
    metadata = [schema.MetadataT(name, add_buffer(content)) for name, content in graph.metadata.items()]
    operator_codes = list(map(_build_operator_code, kinds))
    model = schema.ModelT(SCHEMA_VERSION, operator_codes, [subgraph], buffers=buffers, metadata=metadata)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), FILE_IDENTIFIER)
    return bytes(builder.Output())


def _encode_values(tensor: Tensor) -> bytes:
    if not tensor.is_int4:
        return tensor.values.tobytes()
    nibbles = np.pad(tensor.values.ravel().astype(np.uint8) & 15, (0, tensor.size % 2))
    return bytes((nibbles[0::2] | nibbles[1::2] << 4).tobytes())


def _build_tensor(tensor: Tensor, buffer_index: int) -> Any:
    tensor_type = getattr(schema.TensorType, "INT4" if tensor.is_int4 else tensor.dtype.name.upper())
    entry = schema.TensorT(list(tensor.shape), tensor_type, buffer_index, tensor.name)
    if len(tensor.scales):
        entry.quantization = schema.QuantizationParametersT(
            scale=tensor.scales, zeroPoint=tensor.zero_points, quantizedDimension=tensor.channel_axis
        )
    return entry


def _build_operator_code(kind: str) -> Any:
    builtin_code = getattr(schema.BuiltinOperator, kind)
    # Older readers use the deprecated field, which has only 8 bits.
    deprecated_code = min(builtin_code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return schema.OperatorCodeT(deprecatedBuiltinCode=deprecated_code, builtinCode=builtin_code)


def _build_operator(operator: Operator, opcode_index: int, tensor_indices: dict[Tensor, int]) -> Any:
    input_indices = [tensor_indices[tensor] for tensor in operator.inputs]
    output_indices = [tensor_indices[tensor] for tensor in operator.outputs]
    entry = schema.OperatorT(opcode_index, input_indices, output_indices)
    if table_name := get_options_table_name(operator.kind):
        entry.builtinOptionsType = getattr(schema.BuiltinOptions, table_name)
        entry.builtinOptions = getattr(schema, table_name + "T")(**operator.options)
    return entry
