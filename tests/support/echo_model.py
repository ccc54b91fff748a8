"""A model that outputs its quantized input, so that a test can observe the input preprocessing."""

import numpy as np

from firmware_gen.tflite.graph import Graph, Operator, Tensor, make_activation, make_int32_constant
from firmware_gen.tflite.writer import write_tflite

TEST_PIXELS = np.random.default_rng(0).integers(0, 256, (9, 13, 3), np.uint8)
IMAGENET_NORMALIZED_PIXELS = (TEST_PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]


def build_echo_tflite(min_value, max_value, shape=(1, 9, 13, 3), dtype=np.int8, metadata=None):
    """Return a .tflite that quantizes its input to the range [min_value, max_value], and outputs it flattened."""
    scale = (max_value - min_value) / 255
    quantized = make_activation("quantized", shape, scale, round(-128 - min_value / scale))
    output = quantized.derive_activation("echo", (1, quantized.size))
    operators = [Operator("RESHAPE", [quantized, make_int32_constant("shape", output.shape)], [output])]
    source = quantized
    if dtype == np.float32:
        source = Tensor("input", shape, np.dtype(dtype))
        operators.insert(0, Operator("QUANTIZE", [source], [quantized]))
    return write_tflite(Graph(source, [output], operators, metadata or {}))
