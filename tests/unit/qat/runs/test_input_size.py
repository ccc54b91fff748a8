"""The recipe's input size: its syntax, its storage and its scaling."""

import pytest

from firmware_gen.imaging.input_spec import InputSpec, ResizeMode
from firmware_gen.utils.errors import InputError
from qat.models import validate_recipe
from qat.runs.directory import RunDirectory, RunSettings
from qat.runs.recipe import Recipe, make_recipe
from qat.training.phases import create_float_phase, create_pretraining_phase


@pytest.mark.parametrize(
    ("size", "expected"), [(96, 96), ("96", 96), ("96x96", 96), ("160x128", (160, 128)), ([64, 96], (64, 96))]
)
def test_size_has_one_canonical_form(size, expected):
    assert make_recipe({"size": size}).size == expected


@pytest.mark.parametrize("size", ["96x", "96x64x3", "large", 9.5, [96], None], ids=str)
def test_invalid_size_is_rejected_with_examples(size):
    with pytest.raises(InputError, match="such as 160x128"):
        make_recipe({"size": size})


def test_unsupported_size_is_rejected_with_the_nearest_size():
    with pytest.raises(InputError, match="nearest to 160x120 is 160x128"):
        validate_recipe(Recipe(size="160x120"))


def test_input_survives_storage(tmp_path):
    recipe = Recipe(size="96x64", grayscale=True, resize="crop", frame_size="320x240")
    RunDirectory(tmp_path).write_settings(RunSettings(recipe, (), None, {}))
    assert RunDirectory(tmp_path).settings.recipe == recipe
    assert recipe.input_spec == InputSpec(64, 96, 1, ResizeMode.CROP)


@pytest.mark.parametrize(
    ("size", "longer_side", "expected"),
    [(256, 96, 96), ("256x128", 128, (128, 64)), ("128x160", 128, (96, 128)), ("512x32", 64, (64, 32))],
)
def test_scaled_input_has_a_supported_shorter_side(size, longer_side, expected):
    assert Recipe(size=size).scale_input(longer_side, range(32, 1025, 32)).size == expected


@pytest.mark.parametrize("create_phase", [create_float_phase, create_pretraining_phase])
def test_every_epoch_has_a_supported_size(create_phase):
    recipe = Recipe(size="320x224", grayscale=True, epochs=30)
    input_specs = create_phase(recipe, 100).input_specs
    assert len(set(input_specs)) > 2 and input_specs[-1] == recipe.input_spec
    for spec in input_specs:
        assert (spec.width % 32, spec.height % 32, spec.channels) == (0, 0, 1)
        assert abs(spec.height - spec.width * 224 / 320) <= 16
