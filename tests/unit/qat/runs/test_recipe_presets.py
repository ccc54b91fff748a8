import pytest

from firmware_gen.utils.errors import InputError
from qat.pipeline.request import TrainingRequest
from qat.runs.recipe import PRESETS, make_recipe


def load_recipe(name_or_path):
    return make_recipe(TrainingRequest(recipe=name_or_path).explicit_settings)


def test_presets_are_valid():
    assert {load_recipe(name).model for name in PRESETS} == {"utvaa-tiny", "swift-lite-cvt"}


def test_recipe_file_extends_preset(tmp_path):
    (tmp_path / "custom.toml").write_text('\ufeffextends = "paper-cifar100"\r\n[augmentation]\r\nmixup = 0\r\n')
    recipe = load_recipe(tmp_path / "custom.toml")
    assert (recipe.final_learning_rate, recipe.epochs) == (1e-5, 1000)
    assert (recipe.augmentation.mixup, recipe.augmentation.cutmix) == (0, 0.25)


def test_unknown_key_is_rejected():
    with pytest.raises(InputError, match="epoch: Extra inputs"):
        make_recipe({"epoch": 3})
