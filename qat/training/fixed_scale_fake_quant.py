"""Fake-quantizes activations at a fixed scale during float training: the recipe setting `coarse_activations`.

In a long float run, some layers develop rare outliers hundreds of times larger than their typical activations. The
int8 range must cover the outliers, so the typical activations fall far below 1 LSB and almost all accuracy is lost.
Rounding at a fixed scale prevents this loss, at a small fraction of the cost of quantization-aware training.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qat.layers import ACTIVATIONS, BatchNorm, add_activation_penalty
from qat.models.utvaa import AffixBlock

# 256 levels at this scale cover the range from -ACTIVATION_LIMIT to ACTIVATION_LIMIT.
ACTIVATION_SCALE, ACTIVATION_LIMIT = 1 / 16, 8.0
PENALTY_WEIGHT = 20.0


@contextmanager
def apply_fixed_scale_fake_quant(network: nn.Module) -> Iterator[None]:
    """In training mode, round layer outputs to multiples of ACTIVATION_SCALE.

    This applies to each BatchNorm, each activation function, and the unnormalized layers of each Affix block. Except
    for activation functions, an output whose magnitude exceeds ACTIVATION_LIMIT is also penalized.
    """
    with ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, tuple(ACTIVATIONS.values())):
                hooks.enter_context(module.register_forward_hook(_round_output))
            elif isinstance(module, BatchNorm):
                hooks.enter_context(module.register_forward_hook(_penalize_and_round_output))
            elif isinstance(module, AffixBlock):
                for layer in module.list_unnormalized_layers():
                    hooks.enter_context(layer.register_forward_hook(_penalize_and_round_output))
        yield


class _RoundStraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, x: Tensor) -> Tensor:
        # Under `torch.compile` in PyTorch 2.11, returning the result of an in-place operator gives a zero gradient.
        return x.mul(1 / ACTIVATION_SCALE).round_() * ACTIVATION_SCALE

    @staticmethod
    def backward(_context: Any, gradient: Tensor) -> Tensor:
        return gradient


def _round_output(layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    return _RoundStraightThrough.apply(output) if layer.training else output


def _penalize_and_round_output(layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    if not layer.training:
        return output
    return _round_output(layer, _inputs, add_activation_penalty(output, ACTIVATION_LIMIT, PENALTY_WEIGHT))
