"""Maps the enums and option tables of TFLite's flatbuffer schema to names, for the reader and the writer."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

FILE_IDENTIFIER = b"TFL3"
SCHEMA_VERSION = 3


def _get_enum_names(enum_class: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum_class).items() if not name.startswith("_")}


OPERATOR_NAMES = _get_enum_names(schema.BuiltinOperator)
TYPE_NAMES = _get_enum_names(schema.TensorType)
DTYPES = {name: np.dtype(name.lower()) for name in ("INT8", "UINT8", "INT16", "INT32", "INT64", "FLOAT32")}

_OPTIONS_TABLES_BY_LOWERCASE_NAME = {name.lower(): name for name in _get_enum_names(schema.BuiltinOptions).values()}
# Most options tables are named after their operator: CONV_2D has Conv2DOptions. These are the exceptions.
_IRREGULAR_OPTIONS_TABLES = {
    "AVERAGE_POOL_2D": "Pool2DOptions",
    "MAX_POOL_2D": "Pool2DOptions",
    "MEAN": "ReducerOptions",
    "SUM": "ReducerOptions",
    "REDUCE_MAX": "ReducerOptions",
    "REDUCE_MIN": "ReducerOptions",
    "REDUCE_PROD": "ReducerOptions",
    "L2_NORMALIZATION": "L2NormOptions",
}


def get_options_table_name(kind: str) -> str | None:
    """Return the name of the options table of the operator `kind`, or None if it has none."""
    regular_name = kind.replace("_", "").lower() + "options"
    return _IRREGULAR_OPTIONS_TABLES.get(kind) or _OPTIONS_TABLES_BY_LOWERCASE_NAME.get(regular_name)


def get_default_options(kind: str) -> dict[str, object]:
    table_name = get_options_table_name(kind)
    return dict(vars(getattr(schema, table_name + "T")())) if table_name else {}
