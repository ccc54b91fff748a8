"""Exports a quantized network as a full-integer .tflite model."""

from dataclasses import replace

from firmware_gen.model.model import Model
from firmware_gen.tflite.metadata import ModelMetadata, write_metadata
from firmware_gen.tflite.writer import write_tflite
from qat.quantization.network import QuantizedNetwork
from qat.tasks.classification.ood_head import Confidence

# Output 0 is the logits, and this output is the score of the out-of-distribution (OOD) head.
OOD_OUTPUT_INDEX = 1


def export_tflite_model(
    network: QuantizedNetwork, labels: list[str], confidence: Confidence | None = None, bit_depth: int | None = None
) -> Model:
    """Serialize `network`, and parse the bytes into a `Model`, so that later checks test the exported file itself.

    `confidence` adds the OOD head and the softmax temperature. `labels` and `bit_depth` are stored as metadata.
    `bit_depth` is the number of significant bits in the dataset's 16-bit image files, or None if it has none.
    """
    graph = network.to_tflite_graph([confidence.head] if confidence else [])
    metadata = ModelMetadata(labels, confidence.temperature, OOD_OUTPUT_INDEX) if confidence else ModelMetadata(labels)
    write_metadata(graph, replace(metadata, bit_depth=bit_depth, resize_mode=network.input_spec.resize_mode))
    return Model(write_tflite(graph), "The exported model")
