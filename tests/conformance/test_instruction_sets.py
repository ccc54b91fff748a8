"""The native engine (a model's generated C code) is bit-exact with TFLM on every Arm instruction set, under QEMU.

The tests use clang and GCC. A tile is the part of a layer's output that one kernel call computes. The option `tiles`
lists the allowed tile sizes in bytes, and `fuse` interleaves the tiles of different layers.
"""

import pytest

from tests.support.conformance import assert_firmware_matches_tflm, needs_cross_gcc
from tests.support.firmware import build_firmware
from tests.support.random_graphs import (
    build_deep_model,
    build_long_attention_model,
    build_random_model,
    generate_test_inputs,
)

# One board for each of the instruction sets portable, dsp, helium, neon, neon_dot and neon32.
BOARDS = ["qemu-m0", "mps2-an386", "mps3-an547", "rpi4", "rpi5", "rpi-armv7"]


@pytest.mark.usefixtures("disabled_latency_estimate")
@pytest.mark.parametrize("board", BOARDS)
@pytest.mark.parametrize(
    ("seed", "options"),
    [
        pytest.param(0, {"tiles": (256,)}, id="small_tiles"),
        pytest.param(1, {}, id="default_tiles"),
        pytest.param(2, {"fuse": False}, id="unfused"),
        pytest.param(3, {"compiler": "gcc", "tiles": (64,)}, marks=needs_cross_gcc, id="gcc_minimal_tiles"),
        pytest.param(4, {"compiler": "gcc"}, marks=needs_cross_gcc, id="gcc_default_tiles"),
    ],
)
def test_random_graph_matches_tflm(board, seed, options, tmp_path):
    model = build_random_model(seed + 10 * BOARDS.index(board))
    assert_firmware_matches_tflm(build_firmware(model, board, tmp_path, **options), generate_test_inputs(model))


@pytest.mark.parametrize("board", BOARDS)
def test_deep_residual_graph_matches_tflm(board, tmp_path):
    model = build_deep_model(310 + BOARDS.index(board))
    assert_firmware_matches_tflm(build_firmware(model, board, tmp_path, tiles=(512,)), generate_test_inputs(model, 2))


@pytest.mark.usefixtures("disabled_latency_estimate")
@pytest.mark.parametrize("board", ["host", *BOARDS])
def test_long_attention_matches_tflm_without_storing_the_score_matrix(board, tmp_path):
    model = build_long_attention_model(seed=len(board))
    firmware = build_firmware(model, board, tmp_path)
    token_count = model.input.shape[2]
    # These are the dot-product matmul kernels with int8 and int16 output.
    assert {"dots", "wide_dots"} <= {layer["kernel"] for layer in firmware.report.layers}
    assert firmware.report.arena_bytes < token_count**2 / 2
    assert_firmware_matches_tflm(firmware, generate_test_inputs(model, 1))


def test_multithreaded_raspberry_pi_firmware_matches_tflm(trained_run, tmp_path):
    firmware = build_firmware(trained_run, "rpi4", tmp_path, threads=4)
    assert_firmware_matches_tflm(firmware, generate_test_inputs(firmware.model, 1))
