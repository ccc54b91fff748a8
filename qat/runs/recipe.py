"""The recipe: all settings that determine how a network is trained. The presets are the TOML files in recipes/.

The field names are the keys of recipe files and of settings.json. docs/training.md describes each one.
"""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from firmware_gen.imaging.frame_spec import DEFAULT_FRAME_FORMAT, FrameFormatName, FrameSpec, parse_frame_size
from firmware_gen.imaging.input_spec import InputSpec, ResizeMode
from firmware_gen.utils.byte_size import ByteSize
from firmware_gen.utils.errors import InputError, format_validation_error

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.toml"))}

MIN_INPUT_SIZE, MAX_INPUT_SIZE = 8, 1024
BUDGET_SETTINGS = ("max_latency_ms", "max_flash", "max_ram")
# TOML has no null, so this string sets an option to None, overriding a default or an inherited value.
NONE = "none"

# One number for a square, or (width, height).
InputSize = int | tuple[int, int]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
AcceptsNone = BeforeValidator(lambda value: None if value == NONE else value)
ByteLimit = Annotated[Annotated[ByteSize, Field(gt=0)] | None, AcceptsNone]


def _parse_dimensions(value: object) -> object:
    """Return a text such as "320x240" as (width, height), and any other value unchanged."""
    return parse_frame_size(value) if isinstance(value, str) else value


def _parse_input_size(value: object) -> InputSize:
    """Return the canonical form of an input size: one integer for a square, and otherwise (width, height)."""
    is_pair = isinstance(value, list | tuple) or "x" in str(value).lower()
    try:
        width, height = TypeAdapter(tuple[int, int]).validate_python(
            _parse_dimensions(value) if is_pair else [value] * 2
        )
    except ValueError as error:
        raise ValueError(f"{value!r} is neither a size such as 96, nor a width and a height such as 160x128") from error
    return width if width == height else (width, height)


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Augmentation(_StrictModel):
    # The probability that an image skips cropping, shifting, rotation and color jitter. It applies only to images
    # that need no resizing.
    untouched: Fraction = 0.5
    # The minimum fraction of the image area that a random crop keeps.
    crop_area: Annotated[float, Field(gt=0, le=1)] = 0.7
    # The maximum translation, as a fraction of the image size.
    shift: Fraction = 0.0
    flip_horizontal: bool = True
    flip_vertical: bool = False
    # Whether to rotate by random multiples of 90 degrees.
    quarter_turns: bool = False
    # The maximum rotation, in degrees.
    rotation: Annotated[float, Field(ge=0, le=180)] = 10.0
    color_jitter: Fraction = 0.1
    # The probability of camera corruptions, such as blur, noise and JPEG compression.
    camera: Fraction = 0.5
    # The probability of background replacement, with `--backgrounds`.
    backgrounds: Fraction = 0.5
    rand_augment_operations: Annotated[int, Field(ge=0, le=8)] = 0
    rand_augment_magnitude: Fraction = 0.3
    # The probabilities of random erasing, MixUp and CutMix.
    erasing: Fraction = 0.0
    mixup: Fraction = 0.0
    cutmix: Fraction = 0.0


class Recipe(_StrictModel):
    model: str = "utvaa-tiny"
    activation: Literal["silu", "relu6", "hardswish"] = "silu"
    # The component to remove from UtVAA (a built-in vision transformer), for an ablation.
    without: Literal["coordinate-attention", "affix"] | None = None
    # The input normalization that a timm, ONNX or custom network expects, in the syntax of `--normalize`.
    normalize: str | None = None
    # The input layout of a custom module. None means NCHW, or NHWC for a module built from `qat.layers`.
    input_layout: Literal["nchw", "nhwc"] | None = None
    # The class names in the order of the model's outputs. None means alphabetical order.
    labels: tuple[str, ...] | None = None
    # The input's size in pixels: one number for a square, or (width, height). Read it through `input_spec`.
    size: Annotated[InputSize, BeforeValidator(_parse_input_size)] = 256
    # Whether the input has one channel, the luma, instead of RGB.
    grayscale: bool = False
    # How an image with another aspect ratio is fitted to the input.
    resize: ResizeMode = ResizeMode.STRETCH
    # The bit width of the weights. Activations always have 8 bits.
    bits: Annotated[int, Field(ge=2, le=8)] = 8
    # The fraction of each hidden tensor's channels that pruning keeps.
    keep_channels: Annotated[float, Field(gt=0, le=1)] = 1.0
    # The latency, flash and RAM limits on `--board`. `size`, `bits` and `keep_channels` are reduced to meet them.
    max_latency_ms: Annotated[Positive | None, AcceptsNone] = None
    max_flash: ByteLimit = None
    max_ram: ByteLimit = None
    # The camera's (width, height) and pixel format. With them, estimates and limits include the camera front end.
    frame_size: Annotated[Annotated[tuple[int, int], BeforeValidator(_parse_dimensions)] | None, AcceptsNone] = None
    frame_format: FrameFormatName | None = None
    # The precision that each class's confidence threshold must reach on the validation split.
    min_precision: Annotated[Annotated[float, Field(gt=0, le=1)] | None, AcceptsNone] = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    # None selects the number of epochs from the size of the dataset.
    epochs: Annotated[int, Field(ge=0)] | None = None
    qat_epochs: Annotated[int, Field(ge=0)] | None = None
    batch_size: Annotated[int, Field(ge=2)] = 32
    optimizer: Literal["muon", "adamw", "sgd"] = "muon"
    learning_rate: Positive = 5e-3
    # Whether float training with AdamW scales each weight tensor's learning rate by that tensor's root mean square.
    scale_learning_rate: bool = False
    # If float training has fewer optimizer steps than this, its learning rate is multiplied by
    # sqrt(steps / full_rate_steps).
    full_rate_steps: Annotated[int, Field(ge=1)] = 1
    schedule: Literal["linear", "cosine"] = "linear"
    final_learning_rate: NonNegative = 1e-5
    qat_learning_rate: Positive | None = None
    # The fraction of each training phase (such as float training or QAT) during which the learning rate rises from 0.
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.03
    weight_decay: NonNegative = 0.05
    label_smoothing: Fraction = 0.1
    # Multiplies a built-in network's published dropout rates: 0 disables dropout, and 1 uses the paper's rates.
    dropout: Fraction = 0.0
    # Training stops early after this many epochs without improvement. None disables early stopping.
    patience: Annotated[int, Field(ge=1)] | None = None
    # Whether the early epochs train on smaller images.
    progressive_sizes: bool = True
    # Whether float training fake-quantizes activations at a fixed scale. See `qat.training.fixed_scale_fake_quant`.
    coarse_activations: bool = False
    # Whether float training clamps BatchNorm weights and injects quantization noise.
    # See `qat.training.quantization_noise`.
    hardening: bool = False
    # An image is sampled in proportion to count ** -balance. count is the number of images that have the same class
    # and come from the same `--data` source.
    balance: Fraction = 0.5
    # The strength of a logit adjustment for each `--data` source's class distribution. The adjustment keeps the
    # network from using an image's source as a clue to its class.
    source_correction: Annotated[float, Field(ge=0, lt=1)] = 0.0
    # The fraction of the QAT loss that is distillation from the float model.
    qat_distillation: Fraction = 0.9
    # The pretrained model to distill from: a Hugging Face model name or a local directory.
    teacher: str | None = None
    # The teacher's input height and width, in pixels.
    teacher_size: Annotated[int, Field(ge=32, le=MAX_INPUT_SIZE)] = 224
    # The number of epochs for which the teacher is fine-tuned on the dataset.
    teacher_epochs: Annotated[int, Field(ge=0)] = 0
    teacher_learning_rate: Positive = 4e-5
    # The weight of the teacher's soft labels. The true labels have a weight of 1 minus this.
    teacher_distillation: Fraction = 0.5
    # The weight of the feature distillation loss.
    teacher_features: NonNegative = 1.0
    # The fraction of `teacher_features` that is removed linearly over float training.
    teacher_features_decay: Fraction = 0.0
    # Whether `qat pretrain` runs the teacher once per image, instead of on every augmented view.
    cache_teacher: bool = True
    # Whether to exclude training and validation images that duplicate a test image.
    drop_test_duplicates: bool = True
    augmentation: Augmentation = Augmentation()

    @property
    def input_spec(self) -> InputSpec:
        """The exported model's input. It does not depend on `normalize`, which is applied inside the network."""
        width, height = (self.size, self.size) if isinstance(self.size, int) else self.size
        return InputSpec(height, width, 1 if self.grayscale else 3, self.resize)

    @property
    def frame_spec(self) -> FrameSpec | None:
        return FrameSpec(*self.frame_size, self.frame_format or DEFAULT_FRAME_FORMAT) if self.frame_size else None

    def scale_input(self, longer_side: int, supported_sizes: Sequence[int]) -> Self:
        """Return a copy whose input has the longer side `longer_side`, and as nearly as possible the same aspect ratio.

        The shorter side is one of `supported_sizes`, unless the input is square or its size does not change.
        """
        if longer_side == self.input_spec.longer_side:
            return self
        scaled = self.input_spec.scale_to_longer_side(longer_side)
        width, height = (
            length if length == longer_side else min(supported_sizes, key=lambda size: abs(size - length))
            for length in (scaled.width, scaled.height)
        )
        return self.model_copy(update={"size": _parse_input_size((width, height))})


def read_settings(source: str) -> dict[str, Any]:
    """Return the settings of the preset or TOML file `source`, merged over those of any preset that it `extends`."""
    path = PRESETS.get(source, Path(source))
    if not path.is_file():
        raise InputError(f"The recipe {source!r} is neither a file nor a preset ({', '.join(PRESETS)}).")
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}") from error
    if (base_preset := settings.pop("extends", None)) is None:
        return settings
    if str(base_preset) not in PRESETS:
        raise InputError(f"{path} extends {base_preset!r}, which is not a preset ({', '.join(PRESETS)}).")
    return merge_settings(read_settings(base_preset), settings)


def merge_settings(defaults: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `defaults` updated with `overrides`. Tables that are in both, such as `augmentation`, are merged."""
    merged_tables = {
        key: defaults[key] | overrides[key]
        for key in defaults
        if isinstance(defaults[key], dict) and isinstance(overrides.get(key), dict)
    }
    return defaults | overrides | merged_tables


def make_recipe(settings: dict[str, Any]) -> Recipe:
    """Validate `settings` and return them as a `Recipe`. An invalid setting raises InputError."""
    try:
        return Recipe(**settings)
    except ValidationError as error:
        raise InputError(f"Invalid training setting. {format_validation_error(error)}") from error
