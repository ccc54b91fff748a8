"""Resolves a `TrainingRequest` into the `RunSettings` of a new run.

A recipe is a set of training settings. Its values come from these sources, in increasing order of precedence:

1. The defaults of `Recipe`.
2. The `--init` checkpoint.
3. A built-in preset. It depends on where the initial weights come from: a backbone (the output of `qat pretrain`), an
   earlier run or a third-party pretrained network.
4. The user's recipe file.
5. The command-line options.

PyTorch is imported only by the functions that need it, so that an invalid option is rejected quickly.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from firmware_gen.datasets.sources import load_label_map
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status
from qat.models import find_architecture, validate_recipe
from qat.models.catalog import is_custom_network, is_onnx_network
from qat.pipeline.inheritance import (
    find_default_backbone,
    find_requested_checkpoint,
    get_stored_path,
    inherit_deployment_target,
    inherit_network_settings,
    inherit_optimizer_settings,
)
from qat.pipeline.normalization import resolve_normalization
from qat.pipeline.request import TrainingRequest
from qat.runs.directory import BackboneDirectory, RunDirectory, RunSettings
from qat.runs.init_checkpoint import find_init_checkpoint
from qat.runs.recipe import BUDGET_SETTINGS, NONE, Recipe, make_recipe, merge_settings, read_settings

if TYPE_CHECKING:
    from qat.training.loaded_weights import LoadedWeights


def resolve_training_settings(request: TrainingRequest, run: RunDirectory) -> RunSettings:
    explicit_settings, board = request.explicit_settings, request.resolved_board
    is_pretrained = (
        not request.explicit_init and find_architecture(make_recipe(explicit_settings).model).is_pretrained()
    )
    if request.explicit_init or is_pretrained:
        checkpoint = find_requested_checkpoint(request, run)
    else:
        checkpoint = find_default_backbone(explicit_settings)
    if isinstance(checkpoint, BackboneDirectory):
        defaults = inherit_network_settings(checkpoint, explicit_settings) | read_settings("from-backbone")
    elif checkpoint:
        defaults = merge_settings(inherit_network_settings(checkpoint, explicit_settings), read_settings("fine-tune"))
        target_settings, board = inherit_deployment_target(checkpoint, explicit_settings, board)
        defaults |= inherit_optimizer_settings(checkpoint) | target_settings
    else:
        defaults = read_settings("pretrained") if is_pretrained else {}
    if not request.data:
        print_status("No --data: training on the built-in dataset, scikit-learn's 1,797 handwritten digits.")
    recipe = _build_training_recipe(request, defaults)
    if is_onnx_network(recipe.model) and not checkpoint:
        _validate_onnx_request(request, recipe)
    settings = RunSettings(
        recipe,
        request.resolved_data,
        get_stored_path(checkpoint),
        load_label_map(request.label_map),
        board=None if board == NONE else board,
        **request.resolved_unlabeled_sources,
    )
    if recipe.teacher_epochs and not recipe.teacher:
        raise InputError("--teacher-epochs needs a --teacher.")
    if settings.unlabelled and not recipe.teacher_epochs:
        raise InputError("--unlabelled needs a teacher that is fine-tuned on the classes: set --teacher-epochs.")
    if not settings.board and any(getattr(recipe, name) for name in BUDGET_SETTINGS):
        raise InputError("--max-latency-ms, --max-flash and --max-ram need a --board.")
    # Reading `frame_spec` validates the frame size.
    if not recipe.frame_spec and recipe.frame_format:
        raise InputError("--frame-format needs a --frame-size.")
    return settings


def adopt_module_channels(request: TrainingRequest, settings: RunSettings, class_count: int) -> RunSettings:
    """Return `settings` with `grayscale` set if it has its default value and a custom module takes only one channel."""
    recipe = settings.recipe
    if settings.init or "grayscale" in request.explicit_settings or not is_custom_network(recipe.model):
        return settings
    from qat.models.custom import is_grayscale_module

    return replace(settings, recipe=recipe.model_copy(update={"grayscale": is_grayscale_module(recipe, class_count)}))


def adjust_for_loaded_weights(
    request: TrainingRequest, settings: RunSettings, class_count: int
) -> tuple[RunSettings, LoadedWeights]:
    """Detect the pretrained weights that `--model` loads, and return them with the settings that suit them.

    This is a separate step because a custom module must be built first, and building it needs `class_count`.
    """
    from qat.training.loaded_weights import LoadedWeights, detect_loaded_weights

    recipe = settings.recipe
    if settings.init or (request.explicit_init and not is_custom_network(recipe.model)):
        return settings, LoadedWeights(is_pretrained=False, has_classifier=False)
    loaded_weights = detect_loaded_weights(recipe, class_count)
    if loaded_weights.is_pretrained:
        if not request.explicit_init:
            recipe = _build_training_recipe(request, read_settings("pretrained") | {"grayscale": recipe.grayscale})
        recipe = resolve_normalization(recipe, class_count)
    return replace(settings, recipe=recipe), loaded_weights


def resolve_pretraining_settings(request: TrainingRequest, backbone: BackboneDirectory) -> RunSettings:
    if not request.data:
        raise InputError("Pretraining needs --data: a directory of images. Labels are not required.")
    explicit_settings, checkpoint = request.explicit_settings, find_requested_checkpoint(request, backbone)
    inherited_settings = inherit_network_settings(checkpoint, explicit_settings) if checkpoint else {}
    recipe = _build_recipe(merge_settings(inherited_settings | read_settings("pretrain"), explicit_settings))
    if not recipe.teacher:
        raise InputError("Pretraining needs a --teacher.")
    if is_onnx_network(recipe.model) and not checkpoint:
        _validate_onnx_request(request, recipe)
    from qat.training.loaded_weights import detect_loaded_weights

    # During pretraining the network outputs features, not classes, so `class_count` is arbitrary.
    settings = RunSettings(recipe, request.resolved_data, get_stored_path(checkpoint), {})
    settings = adopt_module_channels(request, settings, class_count=2)
    if not checkpoint and detect_loaded_weights(settings.recipe, class_count=2).is_pretrained:
        return replace(settings, recipe=resolve_normalization(settings.recipe, class_count=2))
    return settings


def resolve_network_source(settings: RunSettings) -> Recipe:
    """Return the recipe, with `model` pointing to the timm or ONNX files in the `--init` checkpoint if there are any.

    A checkpoint stores a copy of those files, because the originals may have been deleted since it was trained.
    """
    if not settings.init:
        return settings.recipe
    return find_init_checkpoint(settings.init).resolve_network_copy(settings.recipe)


def _build_training_recipe(request: TrainingRequest, defaults: dict[str, Any]) -> Recipe:
    if not request.data:
        defaults = merge_settings(defaults, read_settings("digits"))
    return _build_recipe(merge_settings(defaults, request.explicit_settings))


def _build_recipe(settings: dict[str, Any]) -> Recipe:
    """Return a validated recipe, whose `size` and `grayscale` default to those of the network's own input."""
    architecture = find_architecture(make_recipe(settings).model)
    for name, get_default in (("size", architecture.get_default_size), ("grayscale", architecture.is_grayscale)):
        if name not in settings:
            settings = settings | {name: get_default()}
    recipe = make_recipe(settings)
    validate_recipe(recipe)
    return recipe


def _validate_onnx_request(request: TrainingRequest, recipe: Recipe) -> None:
    if request.explicit_init:
        raise InputError("An ONNX file includes its weights, so it cannot be trained from scratch. Omit --init none.")
    from qat.models.from_onnx import check_onnx_input

    check_onnx_input(recipe.model, recipe.input_spec)
