"""The latency estimate, which samples an instruction trace, agrees with full traces and QEMU's instruction count."""

import json

import pytest

from firmware_gen import api
from firmware_gen.backends.native.backend import compile_for_board
from firmware_gen.backends.options import BuildOptions
from firmware_gen.compiler.ir.program import RoundingMode
from firmware_gen.estimation.cycles.engine_profile import EngineProfile, trace_inference
from firmware_gen.harness.samples import generate_random_input
from firmware_gen.targets.board import Timing
from firmware_gen.targets.catalog import load_board
from tests.support.convolution_graphs import ConvolutionGraphBuilder
from tests.support.firmware import build_firmware


@pytest.fixture(scope="module")
def tomato_firmware(tmp_path_factory):
    """The firmware of the shipped model `tomato`."""
    return build_firmware("tomato", "nucleo-l4r5zi", tmp_path_factory.mktemp("tomato"))


@pytest.fixture(scope="module")
def tomato_plan(tomato_firmware):
    return compile_for_board(tomato_firmware.model, tomato_firmware.board, BuildOptions())


@pytest.mark.parametrize(
    ("input_shape", "channel_counts"),
    [
        # Few instructions in total, with weights that are read once, as in MLPerf Tiny's ad01.
        pytest.param((1, 1, 1, 640), (128, 128, 128, 128, 8, 128, 128, 128, 128, 640), id="fully_connected"),
        # Weights are read again from the flash cache, with more than 1,000 instructions between the reads.
        pytest.param((1, 16, 16, 112), (64, 96, 64), id="pointwise"),
    ],
)
def test_sampled_estimate_is_within_1_percent_of_full_trace(input_shape, channel_counts, tmp_path):
    builder = ConvolutionGraphBuilder(0, input_shape)
    tensor = builder.input
    for channel_count in channel_counts:
        tensor = builder.add_convolution(tensor, channel_count, RoundingMode.ROUND_TWICE)
    firmware = build_firmware(builder.build_model(), "nucleo-l4r5zi", tmp_path)
    input_tensor = generate_random_input(firmware.model, 0).tobytes()
    traced = trace_inference(firmware.binary, firmware.board.cpu, firmware.board.timing, input_tensor)
    assert firmware.report.estimated_cycles == pytest.approx(traced.cycles, rel=0.01)


def test_reported_estimate_matches_unsampled_profile_and_qemu_instruction_count(tomato_firmware, tomato_plan):
    board = tomato_firmware.board
    profile = EngineProfile(tomato_firmware.binary, tomato_plan, board.cpu, trace_everything=True)
    unsampled = profile.estimate_latency(board.cpu, board.timing)
    with api.open_device(tomato_firmware) as device:
        qemu_instruction_count = device.run(generate_random_input(tomato_firmware.model, 0)).time
    assert unsampled.instructions == pytest.approx(qemu_instruction_count, rel=0.005)
    report = json.loads((tomato_firmware.folder / "report.json").read_text())
    assert report["estimated_cycles"] == pytest.approx(unsampled.cycles, rel=0.02)
    assert report["estimated_cycles"] == sum(layer["estimated_cycles"] for layer in report["layers"])
    # The board runs at 120 MHz.
    assert report["estimated_ms"] == report["estimated_cycles"] / 120_000


def test_estimate_decreases_as_the_cache_grows(tomato_firmware, tomato_plan):
    profile, pico_timing = EngineProfile(tomato_firmware.binary, tomato_plan, "cortex-m4"), load_board("pico").timing
    timings = [pico_timing.model_copy(update={"data_cache_bytes": size}) for size in (4096, 16384, 2**20)]
    small_cache, medium_cache, huge_cache, zero_wait_states = (
        profile.estimate_latency("cortex-m4", timing).cycles for timing in (*timings, Timing(mhz=1))
    )
    assert small_cache > medium_cache > huge_cache > zero_wait_states
    # If the cache holds the entire firmware, each 8-byte line misses once.
    expected_stall_cycles = tomato_firmware.report.flash_bytes / 8 * pico_timing.flash_wait_states
    assert huge_cache - zero_wait_states == pytest.approx(expected_stall_cycles, rel=0.25)
