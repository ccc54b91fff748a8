"""The steps of `qat pretrain`: cache images and a teacher's features, then train a backbone to predict the features."""

import torch

from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status, quote_argument
from qat.data.batches import normalize_pixels
from qat.data.pixel_cache import PixelCache
from qat.data.unlabeled import cache_unlabeled_images
from qat.distributed import DistributedContext, allow_bfloat16_matmul
from qat.layers import update_bn_statistics
from qat.models import build_network, copy_network_files
from qat.models.stored_runs import load_recipe
from qat.pipeline.lifecycle import run_pipeline
from qat.pipeline.request import TrainingRequest
from qat.pipeline.settings import resolve_network_source, resolve_pretraining_settings
from qat.runs.directory import BackboneDirectory
from qat.runs.init_checkpoint import find_init_checkpoint, load_init_weights
from qat.training.distillation.pretraining import CachedFeatures, OnlineFeatures, PretrainingTrainer
from qat.training.distillation.teacher_cache import remove_teacher_features
from qat.training.phases import create_pretraining_phase
from qat.training.trainer import save_with_history

# Images are cached at this multiple of the input size, so that random crops keep their detail.
CACHED_IMAGE_SCALE = 4 / 3
MIN_IMAGE_COUNT = 16
# The number of images that initialize the BatchNorm statistics.
BATCH_NORM_IMAGE_COUNT = 64


def run_pretraining(request: TrainingRequest) -> BackboneDirectory:
    backbone = run_pipeline(
        request, BackboneDirectory, initialize=_initialize_backbone, restore=_restore_backbone, execute=_train_backbone
    )
    print_status(f"Next: qat train --init {quote_argument(backbone.directory)} --data YOUR_IMAGES")
    return backbone


def _initialize_backbone(request: TrainingRequest, backbone: BackboneDirectory) -> None:
    settings = resolve_pretraining_settings(request, backbone)
    with backbone.stage_replacement(settings) as staged_backbone:
        model = resolve_network_source(settings).model
        copy_network_files(model, staged_backbone, not request.explicit_init)
        _cache_images(staged_backbone)


def _restore_backbone(backbone: BackboneDirectory) -> None:
    if not _get_pixel_cache(backbone).path.exists():
        # The images may have changed since the teacher's features were computed.
        remove_teacher_features(backbone.teacher_cache)
        _cache_images(backbone)


def _train_backbone(backbone: BackboneDirectory, context: DistributedContext) -> None:
    recipe, pixel_cache = backbone.settings.recipe, _get_pixel_cache(backbone)
    image_count = len(pixel_cache)
    print_status(f"Pretraining into {backbone.directory}, from {image_count:,} images, on {context}.")
    source_type = CachedFeatures if recipe.cache_teacher else OnlineFeatures
    feature_source = source_type(backbone.teacher_cache, recipe, pixel_cache, context)
    torch.manual_seed(recipe.seed)
    # The network's classifier predicts the teacher's global features, so it has one output per feature channel.
    output_count = feature_source.projection.global_channel_count
    network = build_network(backbone.resolve_network_copy(load_recipe(backbone, output_count)), output_count)
    if backbone.settings.init:
        load_init_weights(find_init_checkpoint(backbone.settings.init), network, [None] * output_count)
    sample_indices = torch.linspace(0, image_count - 1, BATCH_NORM_IMAGE_COUNT).long().tolist()
    pixels = torch.from_numpy(pixel_cache.read(sample_indices, recipe.input_spec))
    update_bn_statistics(network, normalize_pixels(pixels))
    phase = create_pretraining_phase(recipe, image_count)
    trainer = PretrainingTrainer(network, phase, recipe, image_count, feature_source, context)
    with allow_bfloat16_matmul(context.device):
        history = trainer.fit(backbone.get_checkpoint_path("pretraining"))
    if context.is_main_process:
        # `photos` is the stored key of the image count.
        save_with_history(backbone.float_weights, network.state_dict(), history, photos=image_count)


def _cache_images(backbone: BackboneDirectory) -> None:
    pixel_cache = _get_pixel_cache(backbone)
    cache_unlabeled_images(backbone.settings.data, pixel_cache)
    if len(pixel_cache) < MIN_IMAGE_COUNT:
        raise InputError(f"Pretraining needs at least {MIN_IMAGE_COUNT} images, and --data has {len(pixel_cache)}.")


def _get_pixel_cache(backbone: BackboneDirectory) -> PixelCache:
    input_spec = backbone.settings.recipe.input_spec
    cached_spec = input_spec.scale_to_longer_side(round(input_spec.longer_side * CACHED_IMAGE_SCALE))
    return PixelCache(backbone.work / "pixels.bin", cached_spec)
