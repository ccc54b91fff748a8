"""Brevitas quantizers for TFLite's int8 scheme. Fused autograd functions replace Brevitas's slower arithmetic."""

from typing import Any, Self

import torch
from brevitas import nn as qnn
from brevitas.core.function_wrapper import Identity
from brevitas.core.quant import IntQuant
from brevitas.quant import Int8ActPerTensorFloat, Int8WeightPerChannelFloat
from torch import Tensor, nn

from firmware_gen.utils.arrays import Array

# (scale, zero point)
type QParams = tuple[float, int]

INT8_MIN, INT8_MAX = -128, 127
# The lower bound on `maximum - minimum`, which keeps the scale of an all-zero tensor positive.
MIN_RANGE_WIDTH = 1e-4
# The bounds on `output scale / accumulator scale` in `snap_to_single_rounding_scales`.
MIN_REQUANTIZATION_DIVISOR, MAX_REQUANTIZATION_DIVISOR = 4, 2048
# That function makes the ratio slightly larger than an even integer, by at least this relative margin.
SCALE_EPSILON = 2**-30
# Clears the 29 low mantissa bits of a float64, which a float32 does not have.
FLOAT32_PRECISION_MASK = -(1 << 29)
BIAS_BITS = 32


def compute_qparams(minimum: float, maximum: float) -> QParams:
    """Return the int8 scale and zero point for [minimum, maximum], extended to include 0 for zero padding."""
    minimum, maximum = min(minimum, 0.0), max(maximum, 0.0)
    scale = max(maximum - minimum, MIN_RANGE_WIDTH) / (INT8_MAX - INT8_MIN)
    return scale, round(-minimum / scale) + INT8_MIN


def snap_to_single_rounding_scales(weight_scales: Tensor, input_scale: float, output_scale: float) -> Tensor:
    """Return, for each channel, the nearest float32 weight scale that allows single-rounding requantization.

    TFLM requantizes an accumulator with a multiplication and a shift, and rounds after each. If the output scale is
    slightly more than an even multiple of the accumulator's scale, one rounded multiplication gives the same result,
    and the generated C code uses that single instruction. Every channel of the layer must meet that condition.
    If a channel's multiple would be below MIN_REQUANTIZATION_DIVISOR, `weight_scales` is returned unchanged.
    """
    # MPS has no float64.
    scales = (weight_scales.cpu() if weight_scales.is_mps else weight_scales).double()
    # `number / tensor` multiplies by a reciprocal, and so rounds twice. `torch.div` rounds once.
    half_divisors = torch.div(output_scale / 2, input_scale * scales).round_()
    can_snap = half_divisors.min() >= MIN_REQUANTIZATION_DIVISOR / 2
    half_divisors.clamp_(max=MAX_REQUANTIZATION_DIVISOR / 2)
    max_scales = torch.div((1 - SCALE_EPSILON) * output_scale / 2, input_scale * half_divisors)
    # Round toward zero in the conversion to float32.
    max_scales.view(torch.int64).bitwise_and_(FLOAT32_PRECISION_MASK)
    return torch.where(can_snap, max_scales, scales).float().to(weight_scales.device)


class _FakeQuantize(torch.autograd.Function):
    """Fake quantization with a straight-through gradient. It allocates one tensor, where `IntQuant` allocates eight."""

    @staticmethod
    def forward(context: Any, x: Tensor, scale: float, min_level: float, max_level: float) -> Tensor:
        context.save_for_backward(x)
        context.bounds = (min_level - 0.5) * scale, (max_level + 0.5) * scale
        return x.mul(1 / scale).round_().clamp_(min_level, max_level).mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return torch.ops.aten.hardtanh_backward(gradient, *context.saved_tensors, *context.bounds), None, None, None


class _FakeQuantizeLearnedScale(torch.autograd.Function):
    """Symmetric fake quantization with a gradient for the per-channel `scale`, as in LSQ (Esser et al., 2020)."""

    @staticmethod
    def forward(context: Any, x: Tensor, scale: Tensor, max_level: float) -> Tensor:
        scaled = x / scale
        levels = scaled.round().clamp_(-max_level, max_level)
        context.save_for_backward(scaled, levels)
        context.bound = max_level + 0.5
        return levels * scale

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        scaled, levels = context.saved_tensors
        input_gradient = torch.ops.aten.hardtanh_backward(gradient, scaled, -context.bound, context.bound)
        scale_gradient = (gradient * levels).addcmul_(input_gradient, scaled, value=-1)
        return input_gradient, scale_gradient.sum(tuple(range(1, scaled.ndim)), keepdim=True), None


class FusedWeightIntQuant(IntQuant):  # type: ignore[misc]
    """`IntQuant` for symmetric weights with a learned scale for each output channel."""

    def __init__(self, bit_width: int) -> None:
        super().__init__(narrow_range=True, signed=True, input_view_impl=Identity())
        # `forward` receives the bit width as a tensor, and reading that would synchronize with the GPU.
        self.max_level = 2 ** (bit_width - 1) - 1

    def forward(self, scale: Tensor, zero_point: Tensor, bit_width: Tensor, x: Tensor) -> Tensor:
        output: Tensor = _FakeQuantizeLearnedScale.apply(x, scale, self.max_level)
        return output


class LearnedScale(nn.Module):
    """Per-channel weight scales. `value` holds their base-2 logarithms, so one learning rate suits any magnitude."""

    def __init__(self, scaling_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.value = nn.Parameter(torch.zeros(scaling_shape))
        # The layer's (input scale, output scale). Once they are set, `forward` returns single-rounding scales.
        self.activation_scales: tuple[float, float] | None = None

    def forward(self, *_unused: Tensor) -> Tensor:
        scales = self.value.exp2()
        if self.activation_scales is None:
            return scales
        snapped = snap_to_single_rounding_scales(scales.detach(), *self.activation_scales)
        # The second term is zero, and passes the gradient straight through to `scales`.
        return snapped + (scales - scales.detach())


class CalibratedValue(nn.Module):
    """A scale or zero point that calibration sets once. It is constant in training, and equal in all processes.

    `host_value` is a copy of the buffer `value` that can be read without synchronizing with the GPU.
    """

    value: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("value", torch.ones(()))
        self.host_value = 1.0

    def forward(self, *_unused: Tensor) -> Tensor:
        return self.value

    def set_value(self, value: float) -> None:
        self.value.fill_(value)
        self._update_host_value()

    def train(self, mode: bool = True) -> Self:
        # A distributed broadcast overwrites the buffer without calling any hook. Each epoch starts with `train()`.
        self._update_host_value()
        return super().train(mode)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._update_host_value()

    def _update_host_value(self) -> None:
        self.host_value = float(self.value)


class Int8Activation(Int8ActPerTensorFloat):  # type: ignore[misc]
    """The Brevitas configuration for activations."""

    scaling_impl = CalibratedValue
    zero_point_impl = CalibratedValue
    # `scaling_impl` returns the scale itself. By default, Brevitas would divide it by the integer range.
    int_scaling_impl = Identity


class LearnedScaleWeights(Int8WeightPerChannelFloat):  # type: ignore[misc]
    """The Brevitas configuration for weights."""

    int_quant = FusedWeightIntQuant
    scaling_impl = LearnedScale
    int_scaling_impl = Identity


class ActivationQuantizer(qnn.QuantIdentity):  # type: ignore[misc]
    """Fake-quantizes an activation tensor with one scale and zero point.

    `fixed_qparams` are values that TFLM imposes on an operator's output. Calibration does not change them.
    """

    def __init__(self, fixed_qparams: QParams | None = None, bits: int = 8) -> None:
        super().__init__(act_quant=Int8Activation, bit_width=bits)
        self.is_fixed, self.bits = fixed_qparams is not None, bits
        # The consumer saturates outside [range_min, range_max], so calibration ignores values beyond these bounds.
        self.range_min, self.range_max = -float("inf"), float("inf")
        if fixed_qparams:
            self._set_qparams(*fixed_qparams)

    @property
    def tensor_quant(self) -> Any:
        """The Brevitas module that holds the quantization parameters."""
        return self.act_quant.fused_activation_quant_proxy.tensor_quant

    @property
    def fake_quant_enabled(self) -> bool:
        return not self.tensor_quant.observer_only

    @property
    def scale(self) -> Tensor:
        scale: Tensor = self.tensor_quant.scaling_impl()
        return scale

    @property
    def host_scale(self) -> float:
        """The value of `scale`. Unlike `float(scale)`, this does not synchronize with the GPU."""
        scale: float = self.tensor_quant.scaling_impl.host_value
        return scale

    @property
    def zero_point(self) -> int:
        return int(self.tensor_quant.zero_point_impl.host_value)

    def forward(self, x: Tensor) -> Tensor:
        # Bypass Brevitas's proxy: for a small tensor, building a QuantTensor takes longer than the quantization.
        if not self.fake_quant_enabled:
            return x
        min_level = -(2 ** (self.bits - 1)) - self.zero_point
        output: Tensor = _FakeQuantize.apply(x, self.host_scale, min_level, min_level + 2**self.bits - 1)
        return output

    def quantize_to_int8(self, x: Tensor) -> Array:
        levels: Tensor = (self(x) / self.scale).round() + self.zero_point
        return levels.to(torch.int8).cpu().numpy()

    def set_range(self, minimum: float, maximum: float) -> None:
        """Set the scale and zero point so that they represent [minimum, maximum]."""
        self._set_qparams(*compute_qparams(minimum, maximum))

    def clamp_min_scale(self, min_scale: float) -> None:
        """Raise the scale to at least `min_scale`, and keep the zero point."""
        self._set_qparams(max(min_scale, self.host_scale), self.zero_point)

    def _set_qparams(self, scale: float, zero_point: int) -> None:
        self.tensor_quant.scaling_impl.set_value(scale)
        self.tensor_quant.zero_point_impl.set_value(zero_point)


class BiasIntQuant(IntQuant):  # type: ignore[misc]
    """`IntQuant` for int32 biases. It does not clamp, because biases stay far below the int32 limits."""

    def __init__(self) -> None:
        super().__init__(narrow_range=True, signed=True, input_view_impl=Identity())

    def forward(self, scale: Tensor, x: Tensor) -> Tensor:
        value = x.detach()
        return x + (value / scale).round_().mul_(scale).sub_(value)

    def quantize_to_int32(self, scale: Tensor, x: Tensor) -> Array:
        levels: Tensor = self.to_int(scale, scale.new_zeros(()), scale.new_tensor(BIAS_BITS), x)
        return levels.cpu().numpy().astype("int32")
