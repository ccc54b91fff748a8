"""Reduces a network's default input size to the size of the images. Enlarging them costs time and adds no detail."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.imaging.image_files import read_image_size
from firmware_gen.imaging.input_spec import InputSpec, ResizeMode
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status
from qat.models import ARCHITECTURES, build_network, find_architecture
from qat.pipeline.request import TrainingRequest
from qat.runs.directory import BackboneDirectory, RunSettings
from qat.runs.init_checkpoint import find_init_checkpoint
from qat.training.loaded_weights import LoadedWeights

# The number of image files whose headers are read.
MAX_SAMPLE_COUNT = 512
# A reduced size is a multiple of SIZE_MULTIPLE. Most networks have a total stride of up to MIN_SIZE.
MIN_SIZE, SIZE_MULTIPLE = 32, 8


def limit_default_size(
    request: TrainingRequest, settings: RunSettings, images: Sequence[ImageRecord], loaded_weights: LoadedWeights
) -> RunSettings:
    """Return `settings` with the largest input size that does not enlarge the median image.

    The size does not change if it is explicit or inherited, or if an imported network or its classifier depends on it.
    """
    recipe = settings.recipe
    if "size" in request.explicit_settings or loaded_weights.has_classifier or _inherits_size(settings):
        return settings
    architecture, max_size = find_architecture(recipe.model), _compute_max_size(images, recipe.input_spec)
    if max_size is None or max_size >= recipe.input_spec.longer_side or architecture.has_fixed_size():
        return settings
    sizes = [size for size in architecture.sizes if size >= MIN_SIZE and size % SIZE_MULTIPLE == 0]
    size = max((size for size in sizes if size <= max_size), default=MIN_SIZE)
    if size >= recipe.input_spec.longer_side:
        return settings
    reduced_recipe = recipe.scale_input(size, sizes)
    if recipe.model not in ARCHITECTURES:
        try:
            build_network(reduced_recipe, len({image.label for image in images}))
        except InputError:
            # The network runs only at its own size.
            return settings
    print_status(
        f"Input size: {reduced_recipe.input_spec}, because the default of {recipe.input_spec} would enlarge the "
        "images. --size overrides it."
    )
    return replace(settings, recipe=reduced_recipe)


def _inherits_size(settings: RunSettings) -> bool:
    if not settings.init:
        return False
    is_backbone = isinstance(find_init_checkpoint(settings.init), BackboneDirectory)
    return not (is_backbone and settings.recipe.model in ARCHITECTURES)


def _compute_max_size(images: Sequence[ImageRecord], input_spec: InputSpec) -> int | None:
    """Return the longer side of the largest input that does not enlarge the median image. None if none is readable."""
    paths = [image.path for image in images if image.split != "test"]
    sample_paths = paths[:: len(paths) // MAX_SAMPLE_COUNT + 1]
    # Letterboxing scales both axes by the smaller of their two factors. The other modes apply the larger to some axis.
    select_limit = max if input_spec.resize_mode == ResizeMode.LETTERBOX else min
    longer_side = input_spec.longer_side
    limits = [
        select_limit(width * longer_side // input_spec.width, height * longer_side // input_spec.height)
        for width, height in filter(None, map(read_image_size, sample_paths))
    ]
    return median_low(limits) if limits else None
