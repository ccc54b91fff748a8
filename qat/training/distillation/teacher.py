"""Loads a distillation teacher: a pretrained image model from the Hugging Face hub or from a local directory."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from firmware_gen.utils.errors import InputError, MissingToolError
from firmware_gen.utils.install_hints import format_pip_command
from qat.distributed import has_bfloat16_cpu, has_bfloat16_gpu
from qat.layers import to_channels_first, to_channels_last
from qat.training.feature_maps import ImageFeatures

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MAX_FEATURE_MAP_SIZE = 8
BATCH_SIZE_BY_DEVICE = {"cpu": 32, "mps": 32, "cuda": 256}


class Teacher(nn.Module):
    # The per-channel mean and standard deviation of the input normalization, for pixels from 0 to 255.
    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, input_size: int) -> None:
        """Load the model `name`. Images are resized to `input_size` pixels, unless the model has a fixed size."""
        super().__init__()
        try:
            import transformers
        except ImportError as error:
            install_command = format_pip_command("transformers")
            raise MissingToolError(f"A teacher needs the transformers package: {install_command}") from error
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        try:
            # These options prevent remote code and pickle files from being executed.
            model = transformers.AutoModel.from_pretrained(name, trust_remote_code=False, use_safetensors=True)
            processor_config, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
        except (OSError, ValueError) as error:
            raise InputError(f"The teacher {name!r} cannot be loaded: {error}") from error
        if model.main_input_name != "pixel_values":
            raise InputError(f"The teacher {name!r} is not an image model.")
        self.model = model.float()
        self.register_buffer("mean", 255 * torch.tensor(processor_config.get("image_mean", IMAGENET_MEAN)))
        self.register_buffer("deviation", 255 * torch.tensor(processor_config.get("image_std", IMAGENET_STD)))
        self.input_size = model.config.image_size if model.config.model_type == "vit" else input_size

    def freeze(self, device: torch.device) -> Self:
        """Prepare the model for inference on `device`, in bfloat16 if the device supports it natively."""
        has_bfloat16 = has_bfloat16_cpu() if device.type == "cpu" else has_bfloat16_gpu(device)
        self.model.to(torch.bfloat16 if has_bfloat16 else torch.float32)
        return self.eval().requires_grad_(False).to(device)

    def extract_features(self, pixels: Tensor) -> ImageFeatures:
        """Run `forward` on any number of images, in batches that fit the device."""
        batches = torch.split(pixels, BATCH_SIZE_BY_DEVICE[self.mean.device.type])
        return ImageFeatures(*map(torch.cat, zip(*map(self, batches), strict=True)))

    def forward(self, pixels: Tensor) -> ImageFeatures:
        """Return the features of the NHWC RGB or grayscale `pixels`, whose values are from 0 to 255.

        The images are stretched to a square, so the feature maps are square and cover the whole image.
        """
        # One channel is broadcast to three.
        images = to_channels_first((pixels.to(self.mean.device) - self.mean) / self.deviation)
        # Antialiasing is slow, and matters only when downscaling would skip pixels.
        needs_antialiasing = max(images.shape[2:]) > 1.5 * self.input_size
        images = functional.interpolate(images, self.input_size, mode="bilinear", antialias=needs_antialiasing)
        hidden_state = self.model(images.to(self.model.dtype)).last_hidden_state.float()
        if hidden_state.ndim == 4:
            return ImageFeatures(hidden_state.mean((2, 3)), downsample_feature_maps(to_channels_last(hidden_state)))
        # In a transformer, the patch tokens follow the class token and any register tokens.
        map_size = int(hidden_state.shape[1] ** 0.5)
        patch_tokens = hidden_state[:, -map_size * map_size :]
        has_class_token = hidden_state.shape[1] > map_size * map_size
        global_features = hidden_state[:, 0] if has_class_token else patch_tokens.mean(1)
        return ImageFeatures(global_features, downsample_feature_maps(patch_tokens.unflatten(1, (map_size, map_size))))


def downsample_feature_maps(
    feature_maps: Tensor, max_height: int = MAX_FEATURE_MAP_SIZE, max_width: int = MAX_FEATURE_MAP_SIZE
) -> Tensor:
    """Average-pool the NHWC `feature_maps` along each axis that is longer than its maximum."""
    size = min(feature_maps.shape[1], max_height), min(feature_maps.shape[2], max_width)
    if size == feature_maps.shape[1:3]:
        return feature_maps
    return to_channels_last(functional.adaptive_avg_pool2d(to_channels_first(feature_maps), size))
