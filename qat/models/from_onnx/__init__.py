"""Imports a float ONNX classifier as a PyTorch module, which can be trained and traced like any other."""

import hashlib
from dataclasses import replace
from pathlib import Path

import onnx
from torch import nn

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.storage.files import write_bytes
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status
from qat.models.adaptation import adapt_network, compute_input_scaling, require_convertible_channels
from qat.models.from_onnx.metadata import get_labels
from qat.models.from_onnx.source import ImageInput, get_image_input, load_model
from qat.models.from_onnx.verification import InputShapeError, Verification, import_network, verify_import
from qat.runs.directory import RunDirectory
from qat.runs.recipe import InputSize, Recipe

# The input size, in pixels, for a file whose height and width are dynamic.
DEFAULT_INPUT_SIZE = 224

# The results of `verify_import`, keyed by the model's SHA-256 and the input spec. They are cached because one command
# builds the network several times, from the original file and from its copy in the run directory.
_verifications: dict[tuple[bytes, InputSpec], Verification] = {}


def build_onnx_network(name: str, recipe: Recipe, class_count: int) -> nn.Module:
    """Import the ONNX file `name`, and verify the import against ONNX Runtime.

    The file's classifier layer is replaced unless that layer has `class_count` outputs.
    """
    model = load_model(name)
    image_input = get_image_input(model, name)
    channel_count = image_input.channel_count
    require_convertible_channels(name, channel_count, recipe.input_spec)
    try:
        verification = _verify_once(model, image_input, recipe.input_spec, name)
    except InputShapeError:
        # Continue, so that `adapt_network` raises InputSizeError, after which a caller can try another input size.
        verification = Verification(image_input.batch_size or 1, class_count)
    network = import_network(model, image_input, verification.export_batch_size)
    if verification.output_count not in (1, class_count):
        network.remove_class_constants(verification.output_count)
    scaling = compute_input_scaling(network, recipe, channel_count)
    return adapt_network(
        network,
        recipe.input_spec,
        scaling,
        image_input.channels_first,
        class_count,
        resize_classifier=True,
        channel_count=channel_count,
    )


def read_onnx_input(name: str) -> ImageInput:
    return get_image_input(load_model(name), name)


def read_onnx_input_size(name: str) -> InputSize:
    """Return the file's fixed (width, height) in pixels, or `DEFAULT_INPUT_SIZE` if both are dynamic."""
    return read_onnx_input(name).fixed_size or DEFAULT_INPUT_SIZE


def check_onnx_input(name: str, input_spec: InputSpec) -> None:
    """Raise InputError if the file's input cannot be changed to `input_spec`.

    Call this only for a new training run. An existing run may have trained a non-square ONNX model on square images,
    and opening that run must not fail.
    """
    model = load_model(name)
    image_input = get_image_input(model, name)
    require_convertible_channels(name, image_input.channel_count, input_spec)
    if image_input.fixed_size is None:
        return
    width, height = image_input.fixed_size
    fixed_spec, size = replace(input_spec, height=height, width=width), input_spec.size_text
    original = _verify_once(model, image_input, fixed_spec, name)
    if input_spec == fixed_spec:
        return
    conflict = f"{name} has a fixed input size of {fixed_spec}, and cannot take --size {size}. Omit --size."
    try:
        resized = _verify_once(model, image_input, input_spec, name)
    except InputError as error:
        raise InputError(f"{conflict} {error}") from error
    if resized.output_count != original.output_count:
        raise InputError(f"{conflict} It would have {resized.output_count} outputs instead of {original.output_count}.")
    for pool, shape in original.global_pool_inputs.items():
        if resized.global_pool_inputs.get(pool, shape) > shape:
            raise InputError(f"{conflict} Its {pool} has a fixed kernel, and would ignore a part of the image.")
    print_status(f"{name} was exported for {fixed_spec}. It runs at --size {size}, where its accuracy may differ.")


def read_onnx_labels(path: str | Path) -> list[str] | None:
    """Return the class names in the file's metadata, in output order, or None if it has none."""
    return get_labels(load_model(str(path)))


def copy_onnx_file(name: str, run: RunDirectory) -> None:
    """Store the model in `run` as a single file, including any weights that were in external data files."""
    run.onnx_network.parent.mkdir()
    write_bytes(run.onnx_network, load_model(name).SerializeToString())


def _verify_once(model: onnx.ModelProto, image_input: ImageInput, input_spec: InputSpec, name: str) -> Verification:
    # The file is verified with its own channel count. `InputAdapter` converts the model's input to that.
    input_spec = InputSpec(input_spec.height, input_spec.width, image_input.channel_count)
    key = hashlib.sha256(model.SerializeToString()).digest(), input_spec
    if key not in _verifications:
        _verifications[key] = verify_import(model, image_input, input_spec, name)
    return _verifications[key]
