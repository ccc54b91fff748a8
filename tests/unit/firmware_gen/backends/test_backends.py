"""Tests the registry of backends (the inference runtimes that --engine selects), and their validation of options."""

import pytest

from firmware_gen.backends import BACKENDS, get_backend, get_backend_by_protocol_id
from firmware_gen.backends.options import BuildOptions
from firmware_gen.targets.catalog import load_board
from firmware_gen.utils.errors import InputError


def test_protocol_ids_match_released_firmware():
    assert [get_backend_by_protocol_id(protocol_id).name for protocol_id in (0, 1)] == ["native", "tflm"]
    assert len({backend.protocol_id for backend in BACKENDS.values()}) == len(BACKENDS)


def test_unknown_engine_is_rejected():
    with pytest.raises(InputError, match="native, tflm, not 'onnx'"):
        get_backend("onnx")


@pytest.mark.parametrize(
    ("board", "options", "expected_message"),
    [
        ("rpi4", BuildOptions(threads=5), "from 1 to 4 on rpi4, not 5"),
        ("rpi4", BuildOptions("tflm", threads=2), "must be 1 with --engine tflm"),
        ("rpi4", BuildOptions("tflm", compiler="clang"), "must link with GCC"),
        ("pico", BuildOptions("tflm"), "only the native engine"),
    ],
)
def test_unsupported_options_are_rejected(board, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        get_backend(options.engine).validate_options(load_board(board), options)
