"""A run that is trained to a budget gives a firmware within that budget, and the HTML reports show it."""

import pytest
from torch import nn

from firmware_gen import api as firmware_api
from firmware_gen.errors import InputError
from qat import api
from qat.runs.directory import RunDirectory
from qat.runs.weights import load_tensors
from tests.support.images import write_images

MAX_FLASH_BYTES = 45 * 1024


def build_small_network(class_count):
    layers = nn.Conv2d(3, 64, 3, 4), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, class_count))


@pytest.mark.usefixtures("fast_training")
def test_run_meets_its_flash_budget_and_stays_pruned(tmp_path, monkeypatch):
    # Attach the function to an importable module, so that the `model` setting can name it.
    monkeypatch.setattr(nn, "build_small_network", build_small_network, raising=False)
    data = write_images(tmp_path / "images", count=8)
    settings = {"model": "torch.nn:build_small_network", "size": 16, "bits": 8, "max_flash": "45K"}
    with pytest.raises(InputError, match=r"--max-flash.* --board"):
        api.train(data, out=tmp_path / "run", **settings)
    run = api.train(data, board="nucleo-f446re", epochs=12, out=tmp_path / "run", **settings)
    keep_fraction = RunDirectory(run.folder).settings.recipe.keep_channels
    assert run.problems == [] and keep_fraction < 1
    weight = load_tensors(run.folder / "float.safetensors")[0]["network.2.weight"]
    # The pruned input channels of the second convolution are still all zero after training.
    assert weight.any((0, 2, 3)).sum() == 64 * keep_fraction

    report = firmware_api.generate(run.board, run.folder, out=tmp_path / "firmware").report
    assert run.metrics["budget"]["flash_bytes"] == report.flash_bytes <= MAX_FLASH_BYTES

    api.evaluate(run.folder, html=tmp_path / "evaluation.html")
    for page_path in (run.folder / "report.html", tmp_path / "evaluation.html"):
        budget_section = page_path.read_text().partition("<h2>Budget")[2].partition("<h2>")[0]
        assert f"{report.flash_bytes:,}<td>{MAX_FLASH_BYTES:,}" in budget_section and ">met" in budget_section
        assert f"arena is {report.arena_bytes:,} bytes" in budget_section


@pytest.mark.usefixtures("fast_training")
def test_ram_limit_and_frame_size_carry_over_to_the_firmware(tmp_path, monkeypatch):
    monkeypatch.setattr(nn, "build_small_network", build_small_network, raising=False)
    settings = {"model": "torch.nn:build_small_network", "size": "48x32", "resize": "letterbox", "epochs": 0}
    limits = {"board": "nucleo-f446re", "max_ram": "24K", "frame_size": "320x240", "frame_format": "grey"}
    run = api.train(write_images(tmp_path / "images", count=8), out=tmp_path / "run", **settings, **limits)
    budget, report = (
        run.metrics["budget"],
        firmware_api.generate(run.board, run.folder, out=tmp_path / "firmware").report,
    )
    assert budget["ram_bytes"] == report.ram_bytes <= budget["max_ram_bytes"] == 24 * 1024
    assert budget["estimated_ms"] == report.estimated_ms > report.front_end["estimated_ms"] > 0
    budget_section = (run.folder / "report.html").read_text().partition("<h2>Budget")[2].partition("<h2>")[0]
    assert f"{report.ram_bytes:,}<td>{24 * 1024:,}" in budget_section and "320x240 grey frames" in budget_section
