"""`Model`: a validated .tflite model with its image preprocessing, its labels and its output postprocessing."""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from firmware_gen.datasets.image_record import ImageRecord
from firmware_gen.imaging.bit_depth import FULL_BIT_DEPTH, detect_bit_depth, find_max_sample
from firmware_gen.imaging.image_cache import ImageCache
from firmware_gen.imaging.preprocessing import Pixels, convert_channels, find_content_rectangle, preprocess_image
from firmware_gen.model.constant_folding import fold_constants
from firmware_gen.model.labels import read_embedded_labels
from firmware_gen.model.pixel_input import PixelInput, UnknownNormalizationError, find_pixel_input
from firmware_gen.reference.interpreter import require_runnable
from firmware_gen.tasks.classification.postprocessing import ClassPrediction, Postprocessor
from firmware_gen.tasks.classification.task import ClassificationTask
from firmware_gen.tasks.classification.thresholds import ClassThresholds, read_thresholds, write_thresholds
from firmware_gen.tflite.graph import Tensor, split_tensor_bytes
from firmware_gen.tflite.metadata import read_metadata, write_metadata
from firmware_gen.tflite.reader import read_tflite
from firmware_gen.tflite.supported_operators import require_supported
from firmware_gen.tflite.writer import write_tflite
from firmware_gen.utils.arrays import Array
from firmware_gen.utils.errors import InputError
from firmware_gen.utils.terminal import print_status

MAX_FILE_BYTES = 2**28
# Pixel values above the model's bit depth are clipped to white. If more than this fraction of an image is clipped,
# the image is assumed to have a higher bit depth.
MAX_SATURATED_FRACTION = 0.5
# 12-bit data that is mistaken for 16-bit data is at most this value after scaling to 8 bits, so it looks black.
MAX_BLACK_LEVEL = 15


class Model:
    def __init__(
        self,
        content: bytes,
        name: str = "The model",
        normalize: str | None = None,
        labels: list[str] | None = None,
        resize: str | None = None,
    ) -> None:
        """Parse and validate `content`, the bytes of a .tflite file. `name` identifies it in error messages.

        `normalize`, `labels` and `resize` are the values of those options, which override the file's metadata.
        """
        self.content = content
        self.digest = hashlib.sha256(content).digest()
        # None if the model cannot be given images.
        self.pixel_input: PixelInput | None = None
        self.normalization_error: UnknownNormalizationError | None = None
        try:
            stored_graph = read_tflite(content)
            self.graph = fold_constants(stored_graph)
            # Whether constant folding changed the graph.
            self.is_folded = self.graph is not stored_graph
            require_supported(self.graph)
            require_runnable(self.graph)
            metadata = read_metadata(self.graph)
            self.postprocessor = Postprocessor(self.graph, metadata)
            self.thresholds = read_thresholds(self.graph, self.postprocessor.probability_count)
            self.pixel_input = find_pixel_input(self.graph, normalize, resize)
        except UnknownNormalizationError as error:
            # The model can still run on raw input tensors, so the error is deferred until an image is passed.
            self.normalization_error = error
        except InputError as error:
            raise type(error)(f"{name} cannot be used: {str(error).rstrip('.')}.") from error
        self.input = self.graph.input
        self.postprocessor.thresholds = self.thresholds.thresholds if self.thresholds else None
        self._stored_bit_depth = self._bit_depth = metadata.bit_depth if metadata else None
        self._has_reported_black_image = False
        self._image_cache: ImageCache | None = None
        class_count = self.postprocessor.class_count
        if labels is not None:
            self.postprocessor.require_classifier("--labels")
            if len(labels) != class_count:
                raise InputError(f"--labels has {len(labels):,} names, but {name} has {class_count:,} classes.")
        labels = labels or (metadata.labels if metadata else read_embedded_labels(self.graph, content, class_count))
        self.task = ClassificationTask(labels, self.postprocessor)

    @classmethod
    def load(
        cls, path: Path, normalize: str | None = None, labels: list[str] | None = None, resize: str | None = None
    ) -> Model:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a model.")
        return cls(path.read_bytes(), str(path), normalize, labels, resize)

    @property
    def labels(self) -> list[str] | None:
        return self.task.labels

    @property
    def takes_pixels(self) -> bool:
        return self.pixel_input is not None

    @cached_property
    def tflm_content(self) -> bytes:
        """The .tflite bytes for TFLite Micro. Constants are folded, because TFLite Micro does not infer shapes."""
        return write_tflite(self.graph) if self.is_folded else self.content

    @property
    def input_row_sizes(self) -> dict[Tensor, int]:
        """How many elements of each input the firmware consumes at a time: one row of a 4-D input, or else all."""
        return {
            tensor: math.prod(tensor.shape[2:]) if len(tensor.shape) == 4 else tensor.size
            for tensor in self.graph.inputs
        }

    @property
    def input_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.graph.inputs)

    @property
    def output_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.graph.outputs)

    def replace_thresholds(self, thresholds: ClassThresholds | None) -> Model:
        """Return the model that `qat` exported with other per-class thresholds, or without any."""
        graph = read_tflite(self.content)
        if metadata := read_metadata(graph):
            # The current format version makes a release that would ignore the thresholds reject the file.
            write_metadata(graph, metadata)
        write_thresholds(graph, thresholds)
        return Model(write_tflite(graph))

    def require_pixel_input(self) -> PixelInput:
        """Return `pixel_input`, or raise an `InputError` that explains why the model cannot be given images."""
        if self.pixel_input is not None:
            return self.pixel_input
        if self.normalization_error:
            raise InputError(str(self.normalization_error))
        if self.graph.other_inputs:
            raise InputError("The model has several inputs, so it takes no images. Pass each tensor as a .bin file.")
        raise InputError(f"The model's input, {self.input}, is not an image. Pass the raw tensor as a .bin file.")

    def select_bit_depth(self, records: Sequence[ImageRecord]) -> None:
        """Set the number of significant bits in 16-bit image files: the model's stored value, or that of `records`."""
        self._bit_depth = self._stored_bit_depth or detect_bit_depth([record.path for record in records])

    def create_image_cache(self) -> ImageCache:
        """Give `load_image` an empty cache, and return it. Call this for each evaluation, because files can change."""
        self._image_cache = ImageCache(self.require_pixel_input().spec)
        return self._image_cache

    def load_image(self, path: Path, use_cache: bool = False) -> Pixels:
        """Return the image at `path` as uint8 pixels with the input's (height, width, channels)."""
        input_spec = self.require_pixel_input().spec
        if use_cache and self._image_cache:
            pixels = self._image_cache.load(path, self._bit_depth)
        else:
            pixels = preprocess_image(path, input_spec, self._bit_depth)
        self._check_sample_range(path, pixels[find_content_rectangle(pixels, input_spec).slices])
        return convert_channels(pixels, input_spec)

    def encode_pixels(self, pixels: Pixels) -> Array:
        """Return the input tensor for `pixels`, a result of `load_image`."""
        return self.require_pixel_input().encode(pixels)

    def encode_targets(self, records: Sequence[ImageRecord]) -> Array:
        return self.task.encode_targets(records)

    def split_outputs(self, output_content: bytes) -> list[Array]:
        """Return the flattened output tensors, given their concatenated bytes."""
        return split_tensor_bytes(output_content, self.graph.outputs)

    def postprocess(self, output_content: bytes) -> ClassPrediction:
        """Return the prediction of one inference, given the concatenated bytes of its output tensors."""
        return self.task.postprocess(self.split_outputs(output_content))

    def _check_sample_range(self, path: Path, pixels: Pixels) -> None:
        """Detect a 16-bit file that became black or white because its data has another bit depth."""
        if self._bit_depth is None or self._bit_depth == FULL_BIT_DEPTH:
            if pixels.max() <= MAX_BLACK_LEVEL and find_max_sample(path) and not self._has_reported_black_image:
                self._has_reported_black_image = True
                print_status(
                    f"Warning: {path} is almost black as 16-bit data, which is how this model scales such files. "
                    "If the files hold 10- or 12-bit data, convert them to 8 bits, or retrain with them."
                )
        elif (pixels == 255).mean() > MAX_SATURATED_FRACTION:
            max_sample = find_max_sample(path) or 0
            if max_sample >> self._bit_depth:
                raise InputError(
                    f"{path} has samples up to {max_sample:,}, but the model takes {self._bit_depth}-bit data "
                    f"(0 to {2**self._bit_depth - 1:,}). Scale the image to that range, or retrain with such images."
                )
