"""Reads the input normalization and the labels from the metadata that TFLite Support and MediaPipe write."""

import io
import struct
import zipfile

from flatbuffers import number_types
from flatbuffers.table import Table

from firmware_gen.tflite.graph import Graph
from firmware_gen.utils.archive_errors import ARCHIVE_ERRORS
from firmware_gen.utils.errors import InputError

METADATA_KEY = "TFLITE_METADATA"
# Field indices in the tables of metadata_schema.fbs. Each name is the table followed by the field.
MODEL_SUBGRAPHS = 3
SUBGRAPH_INPUTS, SUBGRAPH_OUTPUTS = 2, 3
TENSOR_PROCESS_UNITS, TENSOR_ASSOCIATED_FILES = 4, 6
PROCESS_UNIT_OPTIONS_TYPE, PROCESS_UNIT_OPTIONS = 0, 1
NORMALIZATION_MEAN, NORMALIZATION_STD = 0, 1
FILE_NAME, FILE_TYPE = 0, 2
# The value of NormalizationOptions in the union ProcessUnitOptions.
NORMALIZATION_OPTIONS_TYPE = 1
# The values of TENSOR_AXIS_LABELS and TENSOR_VALUE_LABELS in the enum AssociatedFileType.
LABEL_FILE_TYPES = (2, 3)


def read_input_normalization(graph: Graph) -> tuple[list[float], list[float]] | None:
    """Return `mean` and `std` such that the first input is `(pixel - mean) / std`, or None if they are not stored.

    Each list has one element, or one per channel.
    """
    if not (content := graph.metadata.get(METADATA_KEY)):
        return None
    try:
        for subgraph in _read_tables(_read_root_table(content), MODEL_SUBGRAPHS)[:1]:
            for tensor in _read_tables(subgraph, SUBGRAPH_INPUTS)[:1]:
                for unit in _read_tables(tensor, TENSOR_PROCESS_UNITS):
                    if _read_byte(unit, PROCESS_UNIT_OPTIONS_TYPE) == NORMALIZATION_OPTIONS_TYPE:
                        options = Table(content, unit.Indirect(_get_field_position(unit, PROCESS_UNIT_OPTIONS)))
                        return _read_floats(options, NORMALIZATION_MEAN), _read_floats(options, NORMALIZATION_STD)
    except (struct.error, TypeError, ValueError) as error:
        raise InputError("its TFLite metadata is corrupt") from error
    return None


def read_label_file(graph: Graph, file_content: bytes, max_bytes: int) -> bytes:
    """Return up to `max_bytes` of the first output's label file, from the zip archive at the end of `file_content`.

    An unreadable label file gives b"" instead of an error, because tools that rewrite a model often keep its metadata
    but drop the archive.
    """
    try:
        subgraph = _read_tables(_read_root_table(graph.metadata[METADATA_KEY]), MODEL_SUBGRAPHS)[0]
        files = _read_tables(_read_tables(subgraph, SUBGRAPH_OUTPUTS)[0], TENSOR_ASSOCIATED_FILES)
        # Any further label files are translations of the first.
        label_file, *_ = (file for file in files if _read_byte(file, FILE_TYPE) in LABEL_FILE_TYPES)
        file_name = label_file.String(_get_field_position(label_file, FILE_NAME)).decode()
        with zipfile.ZipFile(io.BytesIO(file_content)) as archive, archive.open(file_name) as stream:
            return stream.read(max_bytes)
    except (LookupError, struct.error, TypeError, ValueError, *ARCHIVE_ERRORS):
        return b""


def _read_root_table(content: bytes) -> Table:
    return Table(content, struct.unpack_from("<I", content)[0])


def _get_vtable_offset(field_index: int) -> int:
    # A vtable has a 4-byte header, followed by one 2-byte entry per field.
    return 4 + 2 * field_index


def _get_field_position(table: Table, field_index: int) -> int:
    return int(table.Pos + table.Offset(_get_vtable_offset(field_index)))


def _read_byte(table: Table, field_index: int) -> int:
    return int(table.GetSlot(_get_vtable_offset(field_index), 0, number_types.Uint8Flags))


def _read_tables(table: Table, field_index: int) -> list[Table]:
    offset = table.Offset(_get_vtable_offset(field_index))
    count = table.VectorLen(offset) if offset else 0
    return [Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * index)) for index in range(count)]


def _read_floats(table: Table, field_index: int) -> list[float]:
    offset = table.Offset(_get_vtable_offset(field_index))
    return list(table.GetVectorAsNumpy(number_types.Float32Flags, offset).tolist()) if offset else []
