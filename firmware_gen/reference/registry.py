"""The registry of reference kernels, and the zero-point and clamping helpers that they share."""

from collections.abc import Callable

import numpy as np

from firmware_gen.reference.fixed_point import round_half_away_from_zero
from firmware_gen.tflite.graph import NO_ACTIVATION, RELU, RELU6, RELU_N1_TO_1, Operator, Tensor
from firmware_gen.utils.arrays import Array

# A kernel takes the operator and one array per input, and returns the output or a list of outputs.
Kernel = Callable[..., Array | list[Array]]

KERNELS: dict[str, Kernel] = {}
# The real-valued minimum and maximum of each fused activation.
ACTIVATION_BOUNDS = {RELU: (0.0, None), RELU6: (0.0, 6.0), RELU_N1_TO_1: (-1.0, 1.0)}


def register_kernel(*kinds: str) -> Callable[[Kernel], Kernel]:
    """Return a decorator that registers a function as the kernel for the operators `kinds`."""

    def decorate(function: Kernel) -> Kernel:
        KERNELS.update(dict.fromkeys(kinds, function))
        return function

    return decorate


def require_same_qparams(*tensors: Tensor) -> None:
    if len({(tensor.scale, tensor.zero_point) for tensor in tensors if tensor.is_quantized}) > 1:
        raise ValueError("TFLM requires its inputs and its output to have the same scale and zero point")


def subtract_zero_point(values: Array, tensor: Tensor) -> Array:
    """Return `values` minus the zero point of `tensor`, as int64."""
    return values.astype(np.int64) - tensor.zero_point


def clamp_output(values: Array, operator: Operator) -> Array:
    """Return `values` in the output dtype of `operator`, clamped to that dtype and to the fused activation's range."""
    output, limits = operator.output, np.iinfo(operator.output.dtype)

    def quantize(real_value: float) -> int:
        return output.zero_point + int(round_half_away_from_zero(float(np.float32(real_value) / output.scale)))

    activation = operator.options.get("fusedActivationFunction", NO_ACTIVATION)
    real_min, real_max = ACTIVATION_BOUNDS.get(activation, (None, None))
    low = limits.min if real_min is None else max(limits.min, quantize(real_min))
    high = limits.max if real_max is None else min(limits.max, quantize(real_max))
    return np.asarray(np.clip(values, low, high)).astype(output.dtype)


def offset_and_clamp(values: Array, operator: Operator) -> Array:
    """Add the output zero point of `operator` to the requantized `values`, and then apply `clamp_output`."""
    return clamp_output(values + operator.output.zero_point, operator)
