"""Tests the estimate of a model's memory use, and the table that lists its memory use and latency on each board."""

import pytest

from firmware_gen.estimation import board_fit, board_latency
from firmware_gen.estimation.board_fit import compare_boards, estimate_min_memory
from firmware_gen.model.model import Model
from firmware_gen.project import generate
from firmware_gen.project.dry_run import dry_run_build
from firmware_gen.targets.catalog import load_board
from firmware_gen.tflite.graph import Graph, make_activation
from firmware_gen.tflite.writer import write_tflite
from tests.support.random_graphs import RandomGraphBuilder
from tests.support.small_models import build_small_model

BOARD = "mps2-an386"


@pytest.fixture(autouse=True)
def single_board(monkeypatch):
    monkeypatch.setattr(board_fit, "list_board_names", lambda: [BOARD])


def compute_board_row(model):
    (row,) = compare_boards(model, estimate_min_memory(model))
    return row


def raise_memory_error(*_arguments):
    raise MemoryError


def test_flash_estimate_is_within_5_percent_of_a_real_build(trained_run, monkeypatch):
    monkeypatch.setattr(generate, "estimate_latency", lambda *_arguments: None)
    model = Model.load(trained_run / "model.tflite")
    report = dry_run_build(model, load_board("nucleo-f446re"))
    assert estimate_min_memory(model).flash_bytes == pytest.approx(report.flash_bytes, rel=0.05)


def test_listed_latency_and_arena_size_match_a_real_build():
    builder, image = RandomGraphBuilder(4, extreme=False), make_activation("image", (1, 48, 48, 3), 1 / 128, 0)
    features = image
    for _ in range(3):
        features = builder.add_convolution(features, (3, 3))
    model = Model(write_tflite(Graph(image, [features], builder.operators)))
    row, report = compute_board_row(model), dry_run_build(model, load_board(BOARD))
    assert row["arena_bytes"] == report.arena_bytes > estimate_min_memory(model).arena_bytes
    assert row["estimated_ms"] == pytest.approx(report.estimated_ms, rel=0.02)


@pytest.mark.parametrize("failing_profiler", [lambda *_arguments: None, raise_memory_error])
def test_failed_latency_estimate_is_neither_fatal_nor_cached(failing_profiler, monkeypatch, tmp_path):
    monkeypatch.setenv("QAT_CACHE", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(board_latency, "profile_engine", failing_profiler)
        assert compute_board_row(build_small_model())["estimated_ms"] is None
    assert compute_board_row(build_small_model())["estimated_ms"] > 0
