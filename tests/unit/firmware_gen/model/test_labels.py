"""Class names from a label file and from TFLite metadata."""

import io
import json
import zipfile

import flatbuffers
import pytest

from firmware_gen.model.labels import read_labels
from firmware_gen.model.model import Model
from firmware_gen.utils.errors import InputError
from tests.support.color_classifier import COLOR_LABELS, build_color_tflite

# Values of AssociatedFileType in the TFLite metadata schema.
DESCRIPTIONS, TENSOR_AXIS_LABELS = 1, 2


def build_tflite_with_label_file(text, file_type=TENSOR_AXIS_LABELS):
    """Return a .tflite whose metadata refers to a file with `text`. The file is in an appended ZIP archive."""
    builder = flatbuffers.Builder()
    child_offset = builder.CreateString("names.txt")
    # Build the tables from the innermost: AssociatedFile, TensorMetadata, SubGraphMetadata and ModelMetadata. `slot` is
    # the index of the field that refers to the table's child.
    for slot in (0, 6, 3, 3):
        if slot:
            builder.StartVector(4, 1, 4)
            builder.PrependUOffsetTRelative(child_offset)
            child_offset = builder.EndVector()
        builder.StartObject(8)
        builder.PrependUOffsetTRelativeSlot(slot, child_offset, 0)
        builder.PrependInt8Slot(2, 0 if slot else file_type, 0)
        child_offset = builder.EndObject()
    builder.Finish(child_offset, b"M001")
    buffer = io.BytesIO(build_color_tflite({"TFLITE_METADATA": bytes(builder.Output())}))
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.writestr("names.txt", text)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        b"red\ngreen\nblue",
        b"\xef\xbb\xbfred \r\ngreen\r\nblue\r\n\r\n",
        "red\r\ngreen\r\nblue\r\n".encode("utf-16"),
        b"0 red\n1 green\n2 blue\n",
        b"2: blue\n0: red\n1: green\n",
        json.dumps(COLOR_LABELS, indent=1).encode(),
        b'{"1": "green", "0": "red", "2": "blue"}',
        b'{"blue": 2, "green": 1, "red": 0}',
    ],
)
def test_common_label_file_formats_are_parsed(content, tmp_path):
    (tmp_path / "labels").write_bytes(content)
    assert read_labels(tmp_path / "labels") == COLOR_LABELS


@pytest.mark.parametrize("names", [["10 euros", "20 euros"], ["0", "1"], ["[none]", "a, b"]])
def test_names_that_resemble_indices_or_json_are_kept_verbatim(names, tmp_path):
    (tmp_path / "labels").write_text("\n".join(names))
    assert read_labels(tmp_path / "labels") == names


@pytest.mark.parametrize(
    ("content", "message"), [(b"caf\xe9", "not UTF-8"), (b'{"a": 1}', "its JSON"), (b'["a', "cannot be read")]
)
def test_invalid_label_file_is_rejected(content, message, tmp_path):
    (tmp_path / "labels").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path / "labels")


def test_labels_argument_overrides_the_metadata():
    content = build_tflite_with_label_file("red\ngreen\nblue\n")
    assert Model(content).labels == COLOR_LABELS
    assert Model(content, labels=["a", "b", "c"]).labels == ["a", "b", "c"]
    with pytest.raises(InputError, match=r"2 names.*3 classes"):
        Model(content, labels=["a", "b"])


def test_unusable_embedded_label_file_is_ignored():
    valid_content = build_tflite_with_label_file("red\ngreen\nblue\n")
    without_archive = valid_content[: valid_content.index(b"PK\x03\x04")]
    wrong_count = build_tflite_with_label_file("one\ntwo")
    wrong_file_type = build_tflite_with_label_file("a\nb\nc", DESCRIPTIONS)
    for content in (wrong_count, wrong_file_type, without_archive):
        assert Model(content).labels is None
