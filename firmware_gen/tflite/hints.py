"""Suggested fixes, which are appended to the error message for an unsupported model."""

import re
from typing import Any

import numpy as np

FULL_INT8_HINT = (
    "Convert it to full int8: give the converter a representative dataset, and set its supported_ops to "
    "[TFLITE_BUILTINS_INT8]."
)
POSTPROCESSING_HINT = "Export the network without its post-processing, and decode its outputs in your own code."
DEFAULT_OPERATOR_HINT = "Replace that layer, or end the network before it and compute the rest in your own code."

# Each key is a regular expression for an operator's name. The first match is used.
OPERATOR_HINTS = {
    "ethos-u|edgetpu": "It was compiled for an accelerator: use the .tflite file that was the input to Vela or the "
    "Edge TPU compiler.",
    "LSTM|RNN|SVDF|WHILE": "Recurrent layers are not supported: unroll them, or use temporal convolutions.",
    "VAR_HANDLE|VARIABLE|CALL_ONCE|CIRCULAR_BUFFER": "Stateful layers are not supported: make the state an input and "
    "an output of the model.",
    "Signal|Audio|Mfcc|RFFT": "Audio front ends are not supported: compute the features in your own code, and export "
    "the network that follows them.",
    "PostProcess|Decoder|NON_MAX|TOPK|WHERE|FLOOR_DIV|FLOOR_MOD": POSTPROCESSING_HINT,
    "_BATCH_ND|_SPACE_ND": "SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND are supported only as a pair around one 2D "
    "convolution: convert with a fixed batch size of 1.",
    "TILE": "TILE is supported only along axes of size 1: concatenate copies of the tensor instead.",
    "GELU": "TFLite Micro has no GELU: use SiLU or hard-swish, or train with `qat train`, which exports GELU as a "
    "lookup table.",
    "^(SQUARE|SQRT|POW|EXP|LOG|NEG|SIN|COS)$": "TFLite Micro has no int8 kernel for that operator, which usually comes "
    "from layer normalization. Use batch normalization, or train with `qat train`, which exports layer normalization "
    "as integer operators.",
}


def get_operator_hint(kind: str) -> str:
    hints = (hint for pattern, hint in OPERATOR_HINTS.items() if re.search(pattern, kind))
    return next(hints, DEFAULT_OPERATOR_HINT)


def get_dtype_hint(input_dtype: np.dtype[Any], output_dtype: np.dtype[Any]) -> str:
    """Return the hint for an operator that does not support this pair of dtypes."""
    if input_dtype.kind == "f":
        return f"This is a float model, or has a float layer. {FULL_INT8_HINT} If that layer stays float, replace it."
    if input_dtype == output_dtype == np.uint8:
        return f"This is TensorFlow 1's uint8 quantization, which TFLite Micro does not support. {FULL_INT8_HINT}"
    if input_dtype == np.int16:
        return f"16-bit activations are not supported. {FULL_INT8_HINT}"
    return POSTPROCESSING_HINT
