"""Stores a teacher's PCA-projected features on disk, so that the teacher runs only once per training image."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from firmware_gen.storage.files import open_atomic
from firmware_gen.utils.terminal import print_status, track_progress
from qat.distributed import DistributedContext
from qat.runs.directory import PROJECTION_FILE_NAME, TEACHER_SHARD_PATTERN
from qat.runs.recipe import Recipe
from qat.training.distillation.pca import PcaProjection
from qat.training.distillation.teacher import Teacher
from qat.training.feature_maps import ImageFeatures

IMAGES_PER_SHARD = 1024
MAX_PCA_IMAGE_COUNT = 2048

# Returns the uint8 images with the given sample indices.
ReadPixels = Callable[[Tensor], Tensor]


def load_or_fit_projection(
    directory: Path, teacher: Teacher, read_pixels: ReadPixels, image_count: int, context: DistributedContext
) -> PcaProjection:
    """Return the PCA projection in `directory`. Fit it once per run, because the student's weights depend on it."""
    path = directory / PROJECTION_FILE_NAME

    def fit_if_missing() -> None:
        if not path.exists():
            sample_indices = torch.linspace(0, image_count - 1, min(image_count, MAX_PCA_IMAGE_COUNT)).long()
            PcaProjection.fit(teacher.extract_features(read_pixels(sample_indices))).save(path)

    context.run_on_main_process(fit_if_missing)
    return PcaProjection.load(path, context.device)


def remove_teacher_features(directory: Path) -> None:
    """Delete the cached features in `directory`. Keep the PCA projection: the student's weights depend on it."""
    for shard_path in directory.glob(TEACHER_SHARD_PATTERN):
        shard_path.unlink()


class TeacherFeatureCache:
    """Shard files with one float16 row per image: its global features, followed by its flattened feature map."""

    def __init__(
        self, directory: Path, recipe: Recipe, read_pixels: ReadPixels, image_count: int, context: DistributedContext
    ) -> None:
        """Open the cache in `directory`. Missing shards are computed by `recipe.teacher`, split among the processes."""
        self.directory = directory
        shard_starts = range(0, image_count, IMAGES_PER_SHARD)
        missing_starts = context.run_on_main_process(
            lambda: [start for start in shard_starts if not self._get_shard_path(start).exists()]
        )
        if missing_starts:
            missing_count = min(image_count, len(missing_starts) * IMAGES_PER_SHARD)
            print_status(f"Running the teacher {recipe.teacher} on {missing_count:,} images.")
            teacher = Teacher(str(recipe.teacher), recipe.teacher_size).freeze(context.device)
            projection = load_or_fit_projection(directory, teacher, read_pixels, image_count, context)
            for start in track_progress(missing_starts[context.rank :: context.world_size], "Running the teacher"):
                pixels = read_pixels(torch.arange(start, min(image_count, start + IMAGES_PER_SHARD)))
                self._write_shard(start, projection.project_features(teacher.extract_features(pixels)))
            context.wait_for_all_processes()
        self.projection = PcaProjection.load(directory / PROJECTION_FILE_NAME, torch.device("cpu"))

    def read_features(self, sample_indices: Tensor) -> ImageFeatures:
        """Return the cached features of the images with `sample_indices`, in float16."""
        global_channel_count, map_size = self.projection.global_channel_count, len(self.projection.map_mean)
        row_length = global_channel_count + map_size**2 * self.projection.map_channel_count
        rows = np.empty((len(sample_indices), row_length), np.float16)
        for row, sample_index in zip(rows, sample_indices.tolist(), strict=True):
            row_index = sample_index % IMAGES_PER_SHARD
            shard_path = self._get_shard_path(sample_index - row_index)
            row[:] = np.fromfile(shard_path, row.dtype, row_length, offset=row_index * row.nbytes)
        global_features, flat_maps = torch.from_numpy(rows).tensor_split([global_channel_count], 1)
        feature_maps = flat_maps.contiguous().view(len(rows), map_size, map_size, -1)
        return ImageFeatures(global_features.contiguous(), feature_maps)

    def _write_shard(self, start: int, features: ImageFeatures) -> None:
        rows = torch.cat([features.global_features, features.feature_maps.flatten(1)], 1)
        with open_atomic(self._get_shard_path(start)) as file:
            file.write(rows.half().cpu().numpy().data)

    def _get_shard_path(self, start: int) -> Path:
        """Return the path of the shard whose first sample index is `start`."""
        return self.directory / f"{start:09}.bin"
