"""Tests which checkpoint initializes a run, and the run's inherited bit width, board and limits."""

import pytest

from qat import api
from qat.pipeline import train as train_pipeline
from qat.pipeline.request import TrainingRequest
from qat.pipeline.settings import resolve_training_settings
from qat.runs.directory import RunDirectory, RunSettings
from qat.runs.init_checkpoint import DEFAULT_BACKBONE
from qat.runs.recipe import Recipe

BOARD, MAX_FLASH = "nucleo-f446re", 160 * 1024


@pytest.fixture
def init_run(tmp_path):
    run = RunDirectory(tmp_path / "init")
    recipe = Recipe(size=64, bits=4, max_flash="160K", max_latency_ms=60)
    run.write_settings(RunSettings(recipe, ("images",), None, {}, board=BOARD))
    run.float_weights.touch()
    run.tflite.touch()
    return run


@pytest.mark.parametrize(
    ("request_fields", "uses_default_backbone"),
    [
        ({}, True),
        ({"settings": {"size": 512, "activation": "relu6"}}, True),
        ({"init": "general", "recipe": "paper-tomato"}, True),
        ({"init": "none"}, False),
        ({"settings": {"model": "swift-lite-cvt"}}, False),
        # `without` removes a type of block, so the architecture no longer matches the default backbone.
        ({"settings": {"without": "affix"}}, False),
        *(({"recipe": f"paper-{name}"}, False) for name in ("tomato", "cifar10", "cifar100", "cvt")),
    ],
)
def test_default_backbone_is_used_if_it_matches_and_is_not_disabled(request_fields, uses_default_backbone, tmp_path):
    settings = resolve_training_settings(TrainingRequest(**request_fields), RunDirectory(tmp_path / "run"))
    assert settings.init == (str(DEFAULT_BACKBONE.resolve()) if uses_default_backbone else None)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (4, BOARD, MAX_FLASH, 60)),
        ({"max_flash": None, "board": None}, (4, BOARD, MAX_FLASH, 60)),
        ({"bits": 8, "max_flash": "200K"}, (8, BOARD, 200 * 1024, 60)),
        ({"board": "pico2", "max_latency_ms": "25"}, (4, "pico2", MAX_FLASH, 25)),
        ({"max_flash": "none"}, (4, BOARD, None, 60)),
        ({"max_latency_ms": "none"}, (4, BOARD, MAX_FLASH, None)),
        ({"board": "none"}, (4, None, None, None)),
    ],
)
def test_deployment_target_is_inherited_unless_overridden(options, expected, init_run, tmp_path, monkeypatch):
    def raise_resolved_settings(request):
        raise StopIteration(resolve_training_settings(request, RunDirectory(tmp_path / "run")))

    monkeypatch.setattr(train_pipeline, "run_training", raise_resolved_settings)
    with pytest.raises(StopIteration) as exception_info:
        api.train(tmp_path, init=init_run.directory, **options)
    settings = exception_info.value.value
    assert (settings.recipe.bits, settings.board, settings.recipe.max_flash, settings.recipe.max_latency_ms) == expected


def test_inherited_values_are_printed(init_run, tmp_path, capsys):
    resolve_training_settings(TrainingRequest((tmp_path,), init=init_run.directory), RunDirectory(tmp_path / "run"))
    output = " ".join(capsys.readouterr().out.split())
    assert f"--bits 4 --max-latency-ms 60 --max-flash 160K --board {BOARD}." in output


@pytest.mark.parametrize(
    ("overrides", "expected_changes"),
    [
        ({}, {}),
        ({"size": 32, "grayscale": False, "resize": "crop"}, {"size": 32, "grayscale": False, "resize": "crop"}),
        ({"frame_size": "none"}, {"frame_size": None, "frame_format": None}),
        ({"max_ram": "none", "min_precision": "none"}, {"max_ram": None, "min_precision": None}),
    ],
)
def test_input_camera_and_precision_are_inherited_unless_overridden(overrides, expected_changes, init_run, tmp_path):
    stored = {"size": (96, 64), "grayscale": True, "resize": "letterbox", "min_precision": 0.9, "max_ram": 65536}
    stored |= {"frame_size": (320, 240), "frame_format": "grey"}
    init_run.write_settings(RunSettings(Recipe(**stored), ("images",), None, {}, board=BOARD))
    request = TrainingRequest((tmp_path,), settings=overrides, init=init_run.directory)
    recipe = resolve_training_settings(request, RunDirectory(tmp_path / "run")).recipe
    assert recipe.model_dump(include=set(stored)) == stored | expected_changes
