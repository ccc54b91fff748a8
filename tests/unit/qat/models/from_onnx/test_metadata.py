"""Reading the class names from an ONNX file's metadata."""

import pytest

from qat.models import from_onnx
from tests.support.onnx_models import GraphBuilder


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"names": "{0: 'red', 1: \"it's, blue\"}"}, ["red", "it's, blue"]),
        ({"id2label": '{"1": "blue", "0": "red"}'}, ["red", "blue"]),
        ({"class_to_idx": '{"blue": 1, "red": 0}'}, ["red", "blue"]),
        ({"class_indices": '{"1": 0, "0": 1}'}, ["1", "0"]),
        ({"class_to_idx": '{"1": 0, "2": 1, "0": 2}'}, ["1", "2", "0"]),
        ({"Class Names": '["red", "blue"]'}, ["red", "blue"]),
        ({"labels": "red, blue"}, ["red", "blue"]),
        ({"character": "dark, red\nblue\n"}, ["dark, red", "blue"]),
        ({"classes": "2", "labels": "red;blue"}, ["red", "blue"]),
        ({"names": "{0: 'red', 2: 'blue'}"}, None),
        ({"names": "[str(1), 'blue']"}, None),
        ({"names": "['red', 'red']"}, None),
        ({"author": "red, blue"}, None),
    ],
)
def test_labels_are_read_from_metadata(metadata, expected, tmp_path):
    path = GraphBuilder().add_stem().add_head(2).save(tmp_path, metadata=metadata)
    assert from_onnx.read_onnx_labels(path) == expected
