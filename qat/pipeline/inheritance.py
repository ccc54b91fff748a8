"""Selects the checkpoint that initializes a run, and the settings that the run inherits from it.

The checkpoint is either an earlier run of `qat train` or a backbone, which is the output of `qat pretrain`.
"""

from typing import Any

from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status
from qat.models import ARCHITECTURES
from qat.models.catalog import is_custom_network
from qat.pipeline.request import TrainingRequest
from qat.runs.directory import BackboneDirectory, RunDirectory
from qat.runs.init_checkpoint import DEFAULT_BACKBONE, find_init_checkpoint
from qat.runs.recipe import BUDGET_SETTINGS, NONE, Recipe, make_recipe, read_settings

# A checkpoint's weights depend on these settings, so a run with `--init` cannot change them.
# `activation` may differ from a backbone's, because training from a backbone is long enough to adapt the weights.
# `without` names the network component that an ablation removes.
BACKBONE_FIXED_SETTINGS = ("model", "without", "normalize", "input_layout")
RUN_FIXED_SETTINGS = (*BACKBONE_FIXED_SETTINGS, "activation")


def find_requested_checkpoint(request: TrainingRequest, run: RunDirectory) -> RunDirectory | None:
    """Return the checkpoint that `--init` names for `run`, or None if the option is unset or "none"."""
    name = request.explicit_init
    if name is None or name == NONE:
        return None
    checkpoint = find_init_checkpoint(name)
    if checkpoint.directory.resolve() == run.directory.resolve():
        raise InputError(f"--out and --init are the same run, {run.directory}. Use a different --out.")
    require_explicit_custom_model(request, checkpoint)
    return checkpoint


def find_default_backbone(explicit_settings: dict[str, Any]) -> RunDirectory | None:
    """Return the shipped backbone if it matches the requested network."""
    backbone, recipe = BackboneDirectory(DEFAULT_BACKBONE), make_recipe(explicit_settings)
    if all(getattr(recipe, name) == getattr(backbone.settings.recipe, name) for name in BACKBONE_FIXED_SETTINGS):
        return backbone
    if not is_custom_network(recipe.model):
        print_status("No shipped backbone matches this network, so it trains from scratch. `qat pretrain` creates one.")
    return None


def get_stored_path(checkpoint: RunDirectory | None) -> str | None:
    """Return the value of `RunSettings.init` for `checkpoint`."""
    return str(checkpoint.directory.resolve()) if checkpoint else None


def require_explicit_custom_model(request: TrainingRequest, run: RunDirectory) -> None:
    """Reject a run of a custom module unless the user passes `--model`. An untrusted run must not trigger an import."""
    model = run.settings.recipe.model
    if is_custom_network(model) and "model" not in request.explicit_settings:
        raise InputError(f"{run.directory} uses the custom module {model}. To import that code, name it with --model.")


def inherit_network_settings(checkpoint: RunDirectory, explicit_settings: dict[str, Any]) -> dict[str, Any]:
    """Return the network and augmentation settings of `checkpoint`, and reject changes to those that are fixed."""
    is_backbone, recipe = isinstance(checkpoint, BackboneDirectory), checkpoint.settings.recipe
    if is_custom_network(recipe.model):
        from qat.models.stored_runs import load_recipe  # Imports PyTorch.

        recipe = load_recipe(checkpoint)
    for name in BACKBONE_FIXED_SETTINGS if is_backbone else RUN_FIXED_SETTINGS:
        if explicit_settings.get(name, value := getattr(recipe, name)) != value:
            raise InputError(f"{checkpoint.display_name} was trained with {name} {value}, which --init cannot change.")
    inherited_names = {*RUN_FIXED_SETTINGS, "grayscale", "resize"}
    if not is_backbone:
        inherited_names |= {"size", "augmentation", "keep_channels"}
    if recipe.model not in ARCHITECTURES:
        # An imported network may accept only one input size.
        inherited_names.add("size")
    # `augmentation.camera`, the probability of camera corruptions, is not inherited. The new model will run on camera
    # images, even if the checkpoint was trained without corruptions.
    return recipe.model_dump(include=inherited_names, exclude={"augmentation": {"camera"}})


def inherit_optimizer_settings(checkpoint: RunDirectory) -> dict[str, Any]:
    """Return the optimizer settings of `checkpoint` if it fine-tuned a third-party pretrained network, or else {}."""
    recipe = checkpoint.settings.recipe
    # Such a run uses the `pretrained` preset, which enables both of the settings below. `hardening` injects
    # quantization noise in float training.
    if not (recipe.hardening or recipe.scale_learning_rate):
        return {}
    # These two values are read from the preset, because runs from earlier releases did not store them.
    scaling = {name: read_settings("pretrained")[name] for name in ("scale_learning_rate", "full_rate_steps")}
    return recipe.model_dump(include={"optimizer", "learning_rate", "hardening"}) | scaling


def inherit_deployment_target(
    checkpoint: RunDirectory, explicit_settings: dict[str, Any], requested_board: str | None
) -> tuple[dict[str, Any], str | None]:
    """Return the inherited bit width, precision, budget and camera, and the board. Requested values take precedence."""
    recipe, names = checkpoint.settings.recipe, ["bits", "min_precision"]
    # The budget (the latency, flash and RAM limits) applies to a board, so `--board none` removes the budget too.
    if requested_board != NONE:
        names += BUDGET_SETTINGS
    if explicit_settings.get("frame_size", recipe.frame_size) not in (NONE, None):
        names += ["frame_size", "frame_format"]
    inherited_settings = {
        name: value
        for name in names
        if name not in explicit_settings and (value := getattr(recipe, name)) != Recipe.model_fields[name].default
    }
    inherited_board = None if requested_board else checkpoint.settings.board
    if options := inherited_settings | ({"board": inherited_board} if inherited_board else {}):
        option_list = " ".join(_format_option(name, value) for name, value in options.items())
        hint = f", or pass '{NONE}' to remove a board or a limit" if options.keys() - {"bits"} else ""
        print_status(f"Inherited from {checkpoint.display_name}: {option_list}. Pass a value to override one{hint}.")
    return inherited_settings, requested_board or inherited_board


def _format_option(name: str, value: Any) -> str:
    if name in ("max_flash", "max_ram") and value % 1024 == 0:
        value = f"{value // 1024}K"
    elif name == "frame_size":
        value = "x".join(map(str, value))
    elif isinstance(value, float):
        value = f"{value:g}"
    return f"--{name.replace('_', '-')} {value}"
