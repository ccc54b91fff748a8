"""Estimates the RAM, flash and latency of the camera front end, which converts and resizes each frame for the model.

A microcontroller's firmware never calls the front end, so its linker discards that code. The front end is therefore
linked into a separate program, the probe, which is measured and traced like the engine.
"""

import math
import random
from pathlib import Path
from typing import TypedDict

from firmware_gen.backends.base import add_api_headers, add_camera_front_end
from firmware_gen.estimation.cycles.cost_model import CostModel
from firmware_gen.estimation.cycles.emulator import INPUT_BUFFER_ADDRESS, EmulationError, Emulator
from firmware_gen.estimation.cycles.engine_profile import MIN_SEGMENT_COUNT
from firmware_gen.estimation.cycles.large_caches import MAX_SMALL_CACHE_BYTES
from firmware_gen.estimation.latency import ESTIMATE_ERRORS, explain_missing_estimate, format_milliseconds
from firmware_gen.imaging.camera_frames import FrameLayout
from firmware_gen.imaging.frame_spec import FrameSpec
from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.imaging.preprocessing import compute_resize_geometry
from firmware_gen.model.model import Model
from firmware_gen.targets.board import Board
from firmware_gen.targets.footprint import measure_section_sizes
from firmware_gen.targets.source_tree import SourceTree
from firmware_gen.targets.toolchain import Toolchain
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.external_tools import run_tool
from firmware_gen.utils.temporary_directories import create_temporary_directory
from firmware_gen.utils.terminal import print_status

PROBE_ENTRY_POINT = "convert_frame"
# Only the clamping of YUV depends on the pixel values, so the rest of a larger frame stays zero.
MAX_RANDOM_FRAME_BYTES = 2**22
# Of a larger source rectangle, only the first rows are emulated, and their cycles are extrapolated.
MAX_EMULATED_PIXELS = 2**19


class FrontEndEstimate(TypedDict):
    """The front end's part of a build's totals. This is `front_end` in report.json."""

    frame_width: int
    frame_height: int
    frame_format: str
    # The resizing workspace, and a buffer for one row of the frame.
    ram_bytes: int
    # 0 if the firmware contains the front end even without a frame size.
    flash_bytes: int
    # None if the board has no latency estimate.
    estimated_cycles: int | None
    estimated_ms: float | None
    # The size of a whole frame. No total includes it, because a driver that delivers rows does not need it.
    frame_buffer_bytes: int


def estimate_front_end(model: Model, frame: FrameSpec, toolchain: Toolchain) -> FrontEndEstimate:
    """Return what it costs on the board of `toolchain` to convert one `frame` to the input of `model`."""
    if not model.pixel_input:
        raise InputError(
            f"--frame-size needs a model that takes images. {model.normalization_error or 'This model does not.'}"
        )
    board, input_spec, layout = toolchain.board, model.pixel_input.spec, FrameLayout.from_spec(frame)
    flash_bytes, cycles = 0, None
    if toolchain.architecture.uses_linker_script:
        with create_temporary_directory() as build_directory:
            probe = build_probe(model, layout, toolchain, build_directory)
            flash_bytes = measure_section_sizes(probe, stack_bytes=0).flash_bytes
            try:
                cycles = None if explain_missing_estimate(board) else estimate_cycles(probe, layout, input_spec, board)
            except (EmulationError, *ESTIMATE_ERRORS) as error:
                print_status(f"The camera front end's latency was not estimated: {error!r}.")
    return FrontEndEstimate(
        frame_width=frame.width,
        frame_height=frame.height,
        frame_format=frame.format,
        ram_bytes=compute_workspace_bytes(frame.width, input_spec.width) + layout.stride,
        flash_bytes=flash_bytes,
        estimated_cycles=cycles,
        estimated_ms=cycles / (board.timing.mhz * 1000) if cycles and board.timing else None,
        frame_buffer_bytes=layout.byte_count,
    )


def describe_front_end(front_end: FrontEndEstimate | None) -> str:
    """Return the sentences that say what the preceding totals include of the camera front end."""
    if not front_end:
        return "The camera front end is not included. To include it, pass --frame-size, such as 320x240."
    costs = [f"{front_end['ram_bytes']:,} bytes of RAM"]
    if front_end["flash_bytes"]:
        costs.append(f"{front_end['flash_bytes']:,} bytes of flash")
    if front_end["estimated_ms"]:
        costs.append(f"an estimated {format_milliseconds(front_end['estimated_ms'])} ms")
    return (
        f"This includes the camera front end for {front_end['frame_width']}x{front_end['frame_height']} "
        f"{front_end['frame_format']} frames: {', '.join(costs)}. The frame buffer is not counted: "
        f"add {front_end['frame_buffer_bytes']:,} bytes of RAM if your driver stores a whole frame."
    )


def compute_workspace_bytes(frame_width: int, model_width: int) -> int:
    """Return the size of the C array of MODEL_CAMERA_WORKSPACE_WORDS(frame_width, model_width) words."""
    return 4 * (3 * frame_width + (6 * frame_width + 3 * model_width + 3) // 4)


def build_probe(model: Model, layout: FrameLayout, toolchain: Toolchain, directory: Path) -> Path:
    """Link the front end for `model` in `directory`, with an entry point that converts one frame of `layout`."""
    tree, probe = SourceTree(directory), directory / "probe.elf"
    add_api_headers(tree, model, "model", arena_bytes=0)
    add_camera_front_end(tree, model, "model")
    tree.sources.append(tree.write_template("probe.c", "camera_probe.c", layout=layout, entry_point=PROBE_ENTRY_POINT))
    objects = tree.compile_sources(tree.sources, toolchain, directory)
    flags = *toolchain.get_link_flags(), f"-Wl,-e,{PROBE_ENTRY_POINT}"
    run_tool([*toolchain.get_compiler_command(), *flags, *objects, "-o", probe])
    return probe


def estimate_cycles(probe: Path, layout: FrameLayout, input_spec: InputSpec, board: Board) -> int:
    """Return the cycles that `probe` takes on `board` for one frame."""
    assert board.timing
    emulator, timing = Emulator(probe, board.cpu, input_buffer_bytes=layout.byte_count), board.timing
    pixel_bytes = random.Random(0).randbytes(min(layout.byte_count, MAX_RANDOM_FRAME_BYTES))
    emulator.write_memory(INPUT_BUFFER_ADDRESS, pixel_bytes)
    source, destination = compute_resize_geometry(layout.height, layout.width, input_spec)
    source_pixels = source.height * source.width
    emulated_rows = math.ceil(destination.height * min(1, MAX_EMULATED_PIXELS / source_pixels))
    row_limit = destination.top + emulated_rows if emulated_rows < destination.height else input_spec.height
    call = emulator.symbols[PROBE_ENTRY_POINT].address, INPUT_BUFFER_ADDRESS, row_limit
    segments = emulator.trace_call(*call, sample_interval=emulator.count_instructions(*call) // MIN_SEGMENT_COUNT)
    if timing.effective_code_cache_bytes > MAX_SMALL_CACHE_BYTES:
        # The code stays in a large cache, but a trace segment is too short to show that.
        timing = timing.model_copy(update={"code_in_ram": True})
    emulated_cycles = CostModel(emulator, board.cpu).estimate_cost(segments, timing).cycles
    # The camera writes the frame to RAM, so each cache line of the source rectangle misses once.
    source_bytes = layout.byte_count * source_pixels / (layout.height * layout.width)
    stall_cycles = source_bytes / timing.line_bytes * timing.ram_wait_states
    return round(emulated_cycles * destination.height / emulated_rows + stall_cycles)
