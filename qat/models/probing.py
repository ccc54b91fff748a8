"""Runs a user-supplied network on synthetic (probe) images, without changing the network's state."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import qat
from firmware_gen.imaging.input_spec import InputSpec
from qat.layers import to_channels_first, to_channels_last

# `describe_exception` skips the stack frames in these directories.
LIBRARY_DIRECTORIES = (Path(torch.__file__).parent, Path(qat.__file__).parent)
# The `log_severity_level` at which ONNX Runtime prints only fatal errors.
FATAL_LOG_LEVEL = 4
# In training mode, the output of these layers depends on the rest of the batch or on the random state.
STOCHASTIC_LAYERS = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


def make_probe_images(image_count: int, input_spec: InputSpec) -> Tensor:
    """Return fixed NHWC images in [-1, 1].

    Each image is noise added to a different smooth pattern, so that the images still differ after global pooling.
    """
    generator = torch.Generator().manual_seed(0)
    corners = torch.rand(image_count, input_spec.channels, 2, 2, generator=generator)
    pattern = functional.interpolate(corners, input_spec.shape[:2], mode="bilinear")
    noise = to_channels_first(torch.rand(image_count, *input_spec.shape, generator=generator))
    return to_channels_last(pattern + noise - 1).contiguous()


@contextmanager
def probe_mode(network: nn.Module, training: bool = False) -> Iterator[None]:
    """Put `network` in training or evaluation mode, with autograd disabled, for the duration of the block.

    BatchNorm and Dropout stay in evaluation mode, so that the outputs of the two modes are comparable. The modes, the
    buffers and the random state are restored on exit.
    """
    modes = {module: module.training for module in network.modules()}
    buffers = {buffer: buffer.clone() for buffer in network.buffers() if not nn.parameter.is_lazy(buffer)}
    try:
        with torch.random.fork_rng([]), torch.no_grad():
            network.train(training)
            for module in modes:
                module.training &= not isinstance(module, STOCHASTIC_LAYERS)
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for buffer, value in buffers.items():
            if buffer.shape == value.shape:
                buffer.detach().copy_(value)


@contextmanager
def enable_parameter_gradients(network: nn.Module) -> Iterator[dict[str, nn.Parameter]]:
    """Enable autograd for every floating-point parameter, including frozen ones, and yield them by name."""
    parameters = {name: parameter for name, parameter in network.named_parameters() if parameter.is_floating_point()}
    frozen = [parameter.requires_grad_() for parameter in parameters.values() if not parameter.requires_grad]
    try:
        with torch.enable_grad():
            yield parameters
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def run_onnx_model(content: bytes, image: Tensor) -> list[Tensor]:
    """Return the outputs for one image of the serialized ONNX model `content`, whose input is named "image"."""
    import onnxruntime  # Slow to import.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, FATAL_LOG_LEVEL
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return [torch.tensor(output) for output in session.run(None, {"image": image.numpy()})]


def compute_relative_error(expected: Tensor, actual: Tensor, min_rms: float = 1e-30) -> float:
    """Return `rms(expected - actual) / max(rms(expected), min_rms)`, or infinity if the shapes differ."""
    if expected.shape != actual.shape:
        return torch.inf
    expected, actual = expected.detach().double(), actual.detach().double()
    # Equal infinities, such as those in an attention mask, count as zero error.
    is_equal = (expected == actual) | (expected.isnan() & actual.isnan())
    error = (expected - actual).masked_fill(is_equal, 0).square().mean().sqrt()
    magnitude = expected.nan_to_num(0, 0, 0).square().mean().sqrt().clamp(min=min_rms)
    return float((error / magnitude).nan_to_num(torch.inf))


def describe_exception(error: BaseException) -> str:
    """Return the exception's type and first line, with the innermost source line outside PyTorch and qat."""
    message = str(error).strip().partition("\n")[0].rstrip(".")
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.line and not any(Path(frame.filename).is_relative_to(path) for path in LIBRARY_DIRECTORIES)
    ]
    location = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno}: `{frames[-1].line}`)" if frames else ""
    return f"{type(error).__name__}: {message}{location}"
