"""Validation of the metadata that `qat` stores in a .tflite file."""

import json

import pytest

from firmware_gen.imaging.input_spec import ResizeMode
from firmware_gen.tflite.metadata import ModelMetadata, read_metadata, write_metadata
from firmware_gen.utils.errors import InputError
from tests.support.small_models import build_small_graph


# `known_output` is the index of the output that holds the out-of-distribution score. It cannot be 0, because output 0
# holds the logits.
@pytest.mark.parametrize(
    ("key", "value"), [("labels", ["red"]), ("temperature", 0), ("known_output", 0), ("bit_depth", 3)]
)
def test_error_names_the_key_of_an_invalid_value(key, value):
    graph, valid_fields = build_small_graph(class_count=2), {"labels": ["red", "green"]}
    write_metadata(graph, ModelMetadata(**valid_fields))
    assert read_metadata(graph) == ModelMetadata(**valid_fields)
    write_metadata(graph, ModelMetadata(**valid_fields | {key: value}))
    with pytest.raises(InputError, match=f"its metadata is not valid for this model: {key} is "):
        read_metadata(graph)


@pytest.mark.parametrize("resize_mode", ResizeMode)
@pytest.mark.parametrize(("channel_count", "expected_color"), [(3, "rgb"), (1, "gray")])
def test_preprocessing_is_stored(resize_mode, channel_count, expected_color):
    graph = build_small_graph(shape=(1, 4, 6, channel_count), class_count=2)
    write_metadata(graph, ModelMetadata(["red", "green"], resize_mode=resize_mode))
    assert read_metadata(graph).resize_mode == resize_mode
    record = json.loads(graph.metadata["qat"])
    assert record["preparation"] == {"color": expected_color, "resize": f"{resize_mode}-window-mean", "subtract": 128}
    # Earlier releases read formats up to 2.
    assert record["format"] > 2
    record["preparation"]["resize"] = "fisheye-window-mean"
    graph.metadata["qat"] = json.dumps(record).encode()
    with pytest.raises(InputError, match="preparation is "):
        read_metadata(graph)
