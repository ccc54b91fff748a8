"""Selects the inputs for `verify`: labeled images or, if there are none, seeded random tensors."""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

from firmware_gen.datasets.evaluation_split import select_evaluation_split
from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.model.model import Model
from firmware_gen.project.firmware import Firmware
from firmware_gen.tflite.graph import Tensor, join_inputs
from firmware_gen.tflite.supported_operators import find_quantized_tensor
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.errors import InputError

DEFAULT_RANDOM_INPUT_COUNT = 16


@dataclass(frozen=True)
class SampleSelection:
    """The values of --data, --limit and --label-map."""

    data: str | Path | None = None
    limit: int | None = None
    label_map: str | Path | None = None


@dataclass(frozen=True)
class Sample:
    # An image, or the seed of a random input tensor.
    source: ImageRecord | int
    true_class: int | None = None

    @property
    def name(self) -> str:
        return str(self.source.path) if isinstance(self.source, ImageRecord) else f"seeded input {self.source}"

    @property
    def cache_key(self) -> tuple[object, ...]:
        """A value that changes when the image file or its class changes."""
        file_status = self.source.path.stat() if isinstance(self.source, ImageRecord) else None
        return self.name, self.true_class, file_status and (file_status.st_size, file_status.st_mtime_ns)

    def load(self, model: Model) -> tuple[Array, bytes | None]:
        """Return the input tensor for `model`, and the pixel bytes if this sample is an image."""
        if not isinstance(self.source, ImageRecord):
            return generate_random_input(model, self.source), None
        pixels = model.load_image(self.source.path, use_cache=True)
        return model.encode_pixels(pixels), pixels.tobytes()


@dataclass(frozen=True)
class SampleSet:
    device_samples: list[Sample]
    # The labeled images beyond --limit. The host classifies them instead of the device, so that the accuracy check
    # still covers all images.
    host_samples: list[Sample] = field(default_factory=list)
    # The number of images that were excluded because the model was trained on them.
    leaked_image_count: int = 0


def select_samples(firmware: Firmware, selection: SampleSelection) -> SampleSet:
    """Return samples from the first available source: `selection.data`, the model's test split, or random inputs."""
    limit, model = selection.limit, firmware.model
    if limit is not None and limit < 1:
        raise InputError(f"limit must be at least 1, not {limit}.")
    if selection.data is None and not firmware.manifest.exists():
        return SampleSet([Sample(seed) for seed in range(limit or DEFAULT_RANDOM_INPUT_COUNT)])
    sources = [] if selection.data is None else [selection.data]
    split = select_evaluation_split(firmware, sources, selection.label_map, model.create_image_cache())
    model.select_bit_depth(split.images)
    records = interleave_classes(split.images)
    if not model.labels:
        # Without class names, accuracy cannot be measured, so the images are used only to check bit-exactness.
        return SampleSet([Sample(record) for record in records[:limit]])
    samples = list(map(Sample, records, model.task.encode_targets(records).tolist(), strict=True))
    return SampleSet(samples[:limit], samples[limit:] if limit else [], split.excluded_count)


def interleave_classes(records: list[ImageRecord]) -> list[ImageRecord]:
    """Return `records` in a deterministic round-robin order over the classes, so that any prefix is balanced."""
    records_by_label = defaultdict(list)
    # Adjacent files often show the same subject, so they are shuffled.
    for record in random.Random(0).sample(records, len(records)):
        records_by_label[record.label].append(record)
    interleaved = chain.from_iterable(zip_longest(*(records_by_label[label] for label in sorted(records_by_label))))
    return [record for record in interleaved if record]


def generate_random_input(model: Model, seed: int) -> Array:
    """Return a random input tensor. For a model with several inputs, return the concatenated bytes of all of them."""
    rng = np.random.default_rng(seed)
    return join_inputs(
        [_generate_noise(tensor, find_quantized_tensor(model.graph, tensor), rng) for tensor in model.graph.inputs]
    )


def _generate_noise(tensor: Tensor, quantized_tensor: Tensor, rng: np.random.Generator) -> Array:
    """Return Gaussian noise for `tensor`. A float input takes its range from `quantized_tensor`.

    The per-channel mean and the standard deviation are random too, because uniform noise drives most models to the
    same saturated output.
    """
    levels = rng.uniform(-64, 64, tensor.shape[-1:]) + rng.normal(0, rng.uniform(4, 96), tensor.shape)
    if tensor.dtype == np.float32:
        return ((levels - quantized_tensor.zero_point) * quantized_tensor.scale).astype(np.float32)
    limits = np.iinfo(tensor.dtype)
    values = np.asarray((levels + 128) * 2 ** (limits.bits - 8) + limits.min)
    return values.clip(limits.min, limits.max).astype(tensor.dtype)
