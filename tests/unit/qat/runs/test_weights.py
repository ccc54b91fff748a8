"""Tests the loading of weights files."""

import pickle

import pytest

from firmware_gen.utils.errors import InputError
from qat.runs.weights import load_tensors


def test_pickle_file_is_rejected_without_being_executed(tmp_path):
    marker_path = tmp_path / "executed"

    class CreatesMarkerFile:
        def __reduce__(self):
            return open, (str(marker_path), "w")

    (tmp_path / "float.safetensors").write_bytes(pickle.dumps(CreatesMarkerFile()))
    with pytest.raises(InputError, match="damaged"):
        load_tensors(tmp_path / "float.safetensors")
    assert not marker_path.exists()
