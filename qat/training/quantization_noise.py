"""Makes a pretrained network robust to int8 during float fine-tuning: the recipe setting `hardening`.

In a network such as MobileNetV3, one channel's range can be a thousand times smaller than another's, and the next
depthwise layer compensates for the difference. Per-tensor quantization rounds the small channel to zero. Cross-layer
equalization fixes this across a ReLU, but not across hard-swish or SiLU, which are not scale-equivariant. This module
instead clamps the BatchNorm weights and injects quantization noise, so that the network learns not to depend on
channels with a small range.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from firmware_gen.imaging.input_spec import InputSpec
from qat.quantization.tracing import Call, trace_network

# Activations of the form x * gate(x).
SELF_GATED_ACTIVATIONS = ("hardswish", "silu", "gelu", "mish")
# A BatchNorm's weight (gamma) is the standard deviation of its output channel.
MIN_NORM_WEIGHT, MAX_NORM_WEIGHT = 0.3, 2.0
# An activation function's input and output are both quantized. The noise is injected only once, so it uses half of
# int8's 256 levels to account for both errors.
LEVEL_COUNT = 128


@torch.no_grad()
def clamp_batch_norm_weights(network: nn.Module, input_spec: InputSpec) -> None:
    """Clamp the weight magnitudes of each BatchNorm that precedes a self-gated activation and then a depthwise conv.

    This changes the network's function slightly. The BatchNorm after the depthwise convolution compensates for most
    of the change, and training compensates for the rest.
    """
    for module_path in _find_norms_before_depthwise(trace_network(network, input_spec)):
        norm = network.get_submodule(module_path)
        if isinstance(norm, nn.BatchNorm2d) and norm.affine:
            # For large inputs these activations are close to ReLU, which is scale-equivariant. Reducing the bias by
            # the same factor as the weight therefore only rescales the channel.
            norm.bias.mul_((MAX_NORM_WEIGHT / norm.weight.abs()).clamp(max=1))
            norm.weight.copy_(norm.weight.abs().clamp(MIN_NORM_WEIGHT, MAX_NORM_WEIGHT).copysign(norm.weight))


def _find_norms_before_depthwise(calls: list[Call]) -> Iterator[str]:
    """Yield the first BatchNorm's path in each chain of BatchNorm, self-gated activation, depthwise conv, BatchNorm."""
    for call in calls:
        if call.op_name == "batch_norm" and (convolution := call.source).op_name == "conv2d":
            producer = convolution.source.source if convolution.source.op_name == "pad" else convolution.source
            if convolution.arguments["groups"] == call.shape[1] and (norm := _find_gated_norm(producer)):
                yield norm.module_path


def _find_gated_norm(call: Call) -> Call | None:
    """If `call` is a self-gated activation of a BatchNorm's output, return the BatchNorm's call."""
    operands = [argument for argument in call.arguments.values() if isinstance(argument, Call)]
    # ONNX files decompose these activations into x * gate(x).
    is_decomposed = (
        call.op_name == "mul" and len(operands) == 2 and any(_consumes_any(operand, operands) for operand in operands)
    )
    norms = [operand for operand in operands if operand.op_name == "batch_norm"]
    return norms[0] if norms and (is_decomposed or call.op_name in SELF_GATED_ACTIVATIONS) else None


def _consumes_any(call: Call, producers: list[Call]) -> bool:
    return any(argument is producer for argument in call.arguments.values() for producer in producers)


@contextmanager
def inject_quantization_noise(network: nn.Module) -> Iterator[None]:
    """In training mode, add rounding error to each BatchNorm2d output, as if it had LEVEL_COUNT quantization levels."""
    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_hook(_add_rounding_error))
        yield


def _add_rounding_error(layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    if not layer.training or output.ndim != 4:
        return output
    values = output.detach()
    min_value, max_value = values.aminmax()
    scale = (max_value - min_value) / LEVEL_COUNT + torch.finfo(values.dtype).tiny
    # Random dither for each image and channel keeps the network from adapting to particular levels. Zero stays exact.
    levels = values / scale + torch.rand_like(values[:, :, :1, :1])
    return torch.addcmul(output, levels.round().sub_(levels).mul_(values != 0), scale)
