"""The kinds of network that `--model` can name, and their input sizes. This module does not import PyTorch."""

from pathlib import Path

HUB_PREFIX = "timm/"
UTVAA_INPUT_SIZES = range(32, 1025, 32)
# With a larger input, the first stage has so many tokens that the sum in TFLM's softmax overflows.
CVT_INPUT_SIZES = range(32, 253, 4)
DEFAULT_CUSTOM_INPUT_SIZE = 96


def is_onnx_network(name: str) -> bool:
    return name.lower().endswith(".onnx")


def is_timm_network(name: str) -> bool:
    """Return whether `name` is a Hub name or a directory. A directory must be given as an absolute path."""
    return name.startswith(HUB_PREFIX) or Path(name).is_absolute()


def is_custom_network(name: str) -> bool:
    """Return whether `name` is `module:function`. A path may contain a colon too, so paths must be absolute."""
    return ":" in name and not Path(name).is_absolute()
