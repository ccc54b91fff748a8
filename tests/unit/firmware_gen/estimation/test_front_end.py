"""With a frame size, a build's totals and limits include the camera front end."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from firmware_gen import api
from firmware_gen.estimation import front_end
from firmware_gen.estimation.cycles.emulator import Emulator
from firmware_gen.estimation.front_end import build_probe, compute_workspace_bytes, estimate_front_end
from firmware_gen.harness.checks import _check_latency
from firmware_gen.imaging.camera_frames import FrameFormat, FrameLayout
from firmware_gen.imaging.frame_spec import FRAME_FORMAT_NAMES, FrameSpec, resolve_frame_spec
from firmware_gen.imaging.input_spec import ResizeMode
from firmware_gen.model.model import Model
from firmware_gen.project.dry_run import dry_run_build
from firmware_gen.storage.files import write_record
from firmware_gen.targets.catalog import load_board
from firmware_gen.targets.toolchain import Toolchain
from firmware_gen.tflite.graph import Graph, make_activation
from firmware_gen.tflite.writer import write_tflite
from firmware_gen.utils.errors import DoesNotFitError, InputError
from tests.support.commands import run_command
from tests.support.random_graphs import RandomGraphBuilder
from tests.support.small_models import build_small_model

BOARD = load_board("mps2-an386")
TOOLCHAIN = Toolchain(BOARD, "clang")
FRAME = FrameSpec(64, 48)
MODEL = build_small_model(shape=(1, 32, 32, 3))


def estimate_cycles(frame, model=MODEL):
    return estimate_front_end(model, frame, TOOLCHAIN)["estimated_cycles"]


def test_totals_are_those_of_the_engine_plus_the_front_end():
    engine, total = dry_run_build(MODEL, BOARD), dry_run_build(MODEL, BOARD, FRAME)
    assert engine.front_end is None and total.front_end["frame_buffer_bytes"] == 64 * 48 * 2
    for key in "ram_bytes", "flash_bytes", "estimated_cycles", "estimated_ms":
        assert total.front_end[key] > 0
        assert getattr(total, key) == pytest.approx(getattr(engine, key) + total.front_end[key])


def test_cycles_depend_on_the_frame_size_the_format_and_the_resize_mode():
    wide_frame = replace(FRAME, width=256)
    cycles = estimate_cycles(wide_frame)
    assert cycles > 2.5 * estimate_cycles(FRAME)
    assert cycles > 2 * estimate_cycles(replace(wide_frame, format="grey"))
    assert cycles > 2 * estimate_cycles(
        wide_frame, build_small_model(shape=(1, 32, 32, 3), resize_mode=ResizeMode.CROP)
    )


@pytest.mark.parametrize("resize_mode", ResizeMode)
def test_cycles_of_a_large_frame_are_extrapolated_from_its_first_rows(resize_mode, tmp_path, monkeypatch):
    model = build_small_model(shape=(1, 32, 32, 3), resize_mode=resize_mode)
    layout, instruction_counts = FrameLayout.from_spec(FrameSpec(240, 120)), []
    arguments = build_probe(model, layout, TOOLCHAIN, tmp_path), layout, model.pixel_input.spec, BOARD
    count_instructions = Emulator.count_instructions

    def record_instruction_count(*call):
        instruction_counts.append(count_instructions(*call))
        return instruction_counts[-1]

    monkeypatch.setattr(Emulator, "count_instructions", record_instruction_count)
    whole_frame_cycles = front_end.estimate_cycles(*arguments)
    monkeypatch.setattr(front_end, "MAX_EMULATED_PIXELS", 120 * 60)
    assert front_end.estimate_cycles(*arguments) == pytest.approx(whole_frame_cycles, rel=0.05)
    assert instruction_counts[-1] < 0.6 * instruction_counts[0]


def test_workspace_size_equals_that_of_the_c_macro(tmp_path):
    probe = build_probe(MODEL, FrameLayout.from_spec(FrameSpec(65, 3)), TOOLCHAIN, tmp_path)
    assert Emulator(probe, BOARD.cpu).symbols["workspace"].size == compute_workspace_bytes(65, 32)


def test_firmware_uses_the_frame_size_and_the_ram_limit_of_its_run(tmp_path):
    recipe = {"frame_size": [64, 48], "frame_format": "yuyv", "max_ram": 1024}
    write_record(tmp_path / "settings.json", {"recipe": recipe, "board": BOARD.name})
    (tmp_path / "model.tflite").write_bytes(MODEL.content)
    options = "--board", BOARD.name, "--model", tmp_path, "--out", (output_directory := tmp_path / "firmware")
    output = " ".join(run_command("firmware_gen", *options).split())
    assert "includes the camera front end for 64x48 yuyv frames" in output and "frame buffer is not counted" in output
    assert "over the limit of 1,024 bytes (the run's budget)" in output
    report = json.loads((output_directory / "report.json").read_text())
    assert report["front_end"]["frame_format"] == "yuyv"
    assert [check.name for check in api.verify(output_directory, limit=1).checks if check.passed is False] == ["ram"]
    json_path, html_path = tmp_path / "verify.json", tmp_path / "verify.html"
    limit_options = "--limit", 1, "--max-ram", report["ram_bytes"]
    output = run_command(
        "firmware_gen", "verify", output_directory, *limit_options, "--json", json_path, "--html", html_path
    )
    assert f"within the limit of {report['ram_bytes']:,} bytes (--max-ram)" in " ".join(output.split())
    result = json.loads(json_path.read_text())
    assert (result["ram_bytes"], result["front_end"]) == (report["ram_bytes"], report["front_end"])
    assert "includes the camera front end for 64x48 yuyv frames" in html_path.read_text()

    # The budget could not be met, so the arena is already the smallest, and only omitting the front end saves RAM.
    ram_limit = report["ram_bytes"] - 1
    with pytest.raises(DoesNotFitError, match=r"With the camera front end, it needs .*: 1 bytes short"):
        api.generate(BOARD.name, tmp_path, out=output_directory, ram=ram_limit)
    output = run_command("firmware_gen", *options, "--ram", ram_limit, "--frame-size", "none")
    assert "front end is not included" in " ".join(output.split())


@pytest.mark.parametrize("board", [BOARD, load_board("host")], ids=lambda board: board.name)
def test_engine_is_planned_to_leave_ram_for_the_front_end(board):
    builder, image = RandomGraphBuilder(4, extreme=False), make_activation("image", (1, 48, 48, 3), 1 / 128, 0)
    features = image
    for _ in range(3):
        features = builder.add_convolution(features, (3, 3))
    model = Model(write_tflite(Graph(image, [features], builder.operators)), normalize="-1:1")
    # The default plan fits this budget only without the front end, whose workspace takes about 3 KiB.
    ram_budget = dry_run_build(model, board).ram_bytes + 1536
    assert dry_run_build(model, board, FrameSpec(160, 8), ram_budget).ram_bytes <= ram_budget


def test_measured_latency_is_checked_together_with_the_front_end_estimate():
    firmware = SimpleNamespace(report=SimpleNamespace(estimated_ms=50, front_end={"estimated_ms": 26}))
    latency = SimpleNamespace(unit="microseconds", median=30_000, p95=30_000, worst=30_000)
    measurements = SimpleNamespace(results=[], float_latency_ms=None)
    limits = (api.Limits(max_latency_ms=limit_ms) for limit_ms in (55, 56))
    assert [_check_latency(latency, firmware, measurements, limit).passed for limit in limits] == [False, True]


def test_format_names_are_in_the_order_of_the_enumeration():
    names = [frame_format.name.lower().replace("_big_endian", "be") for frame_format in FrameFormat]
    assert names == list(FRAME_FORMAT_NAMES)


@pytest.mark.parametrize(
    ("size", "format_name", "expected_message"),
    [
        ("320", None, "such as 320x240"),
        ((320.5, 240), None, "such as 320x240"),
        ("0x240", None, "from 1 to 16384"),
        ("321x240", "yuyv", "even width"),
        ("320x241", "yuv420", "even height"),
        ("320x240", "jpeg", "must be one of"),
        (None, "grey", "needs a --frame-size"),
    ],
)
def test_invalid_frame_options_are_rejected(size, format_name, expected_message):
    with pytest.raises(InputError, match=expected_message):
        resolve_frame_spec(size, format_name, default=None)


def test_frame_size_is_rejected_for_a_model_without_an_image_input():
    with pytest.raises(InputError, match="needs a model that takes images"):
        estimate_cycles(FRAME, build_small_model(shape=(1, 4, 4, 2)))
