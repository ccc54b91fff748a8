"""Reads and writes the metadata entry that `qat train` stores in a .tflite file.

The entry is a JSON object with the class labels, the image preprocessing and the confidence calibration.
"""

import math
from dataclasses import dataclass

from firmware_gen.imaging.bit_depth import BIT_DEPTHS
from firmware_gen.imaging.input_spec import ResizeMode
from firmware_gen.storage.formats import decode_record, encode_record, migrate_model_metadata
from firmware_gen.tflite.graph import Graph
from firmware_gen.utils.errors import InputError

METADATA_KEY = "qat"
# The suffix of a stored resize mode. It names the resampling, which is a box filter.
RESAMPLING_SUFFIX = "-window-mean"


@dataclass(frozen=True)
class ModelMetadata:
    """The metadata of one model. The field names, except for `resize_mode`, are the keys of the stored JSON object."""

    labels: list[str]
    # The logits are divided by this value before the softmax.
    temperature: float = 1.0
    # The index of the model output that holds the out-of-distribution (OOD) score, or None if there is none. A score
    # at or above that output's zero point means that the image is in-distribution ("known").
    known_output: int | None = None
    # The number of significant bits in the training data's 16-bit image files, or None if there were no such files.
    bit_depth: int | None = None
    # Stored under the key "preparation", with the rest of the image preprocessing.
    resize_mode: ResizeMode = ResizeMode.STRETCH


def write_metadata(graph: Graph, metadata: ModelMetadata) -> None:
    fields = dict(vars(metadata))
    preprocessing = _describe_preprocessing(graph, fields.pop("resize_mode"))
    graph.metadata[METADATA_KEY] = encode_record({"preparation": preprocessing, **fields}).encode()


def read_metadata(graph: Graph) -> ModelMetadata | None:
    """Return the metadata of `graph`, or None if it has none. Raises `InputError` if a stored value is invalid."""
    if METADATA_KEY not in graph.metadata:
        return None
    record = migrate_model_metadata(decode_record(graph.metadata[METADATA_KEY], "its metadata"))
    labels, temperature = record.get("labels"), record["temperature"]
    ood_output_index, bit_depth = record["known_output"], record["bit_depth"]
    single_byte_outputs = [index for index, output in enumerate(graph.outputs) if output.nbytes == 1]
    resize_modes = [mode for mode in ResizeMode if record.get("preparation") == _describe_preprocessing(graph, mode)]
    is_valid_by_key = {
        "preparation": bool(resize_modes),
        "labels": isinstance(labels, list) and bool(graph.outputs) and len(labels) == graph.outputs[0].size,
        "temperature": isinstance(temperature, int | float) and 0 < temperature < math.inf,
        "known_output": isinstance(ood_output_index, int | None) and ood_output_index in (None, *single_byte_outputs),
        "bit_depth": isinstance(bit_depth, int | None) and bit_depth in (None, *BIT_DEPTHS),
    }
    for key, is_valid in is_valid_by_key.items():
        if not is_valid:
            raise InputError(f"its metadata is not valid for this model: {key} is {record.get(key)!r:.80}")
    return ModelMetadata(list(map(str, record["labels"])), temperature, ood_output_index, bit_depth, resize_modes[0])


def _describe_preprocessing(graph: Graph, resize_mode: ResizeMode) -> dict[str, object]:
    color = "gray" if len(graph.input.shape) == 4 and graph.input.shape[3] == 1 else "rgb"
    return {"color": color, "resize": resize_mode + RESAMPLING_SUFFIX, "subtract": 128}
