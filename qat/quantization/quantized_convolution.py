"""The quantized graph's node for convolutions and linear layers. Brevitas quantizes its weights."""

import math

import numpy as np
import torch
from brevitas import nn as qnn
from brevitas.quant_tensor import QuantTensor

from firmware_gen.tflite import graph
from firmware_gen.tflite.graph import Shape
from qat.quantization.convolution import ConvParams
from qat.quantization.nodes import MIN_OUTPUT_TO_ACCUMULATOR_RATIO, Node
from qat.quantization.quantizers import INT8_MAX, ActivationQuantizer, BiasIntQuant, LearnedScale, LearnedScaleWeights
from qat.quantization.tflite_builder import TfliteBuilder

# Weights with at most this many bits are stored as packed int4.
PACKED_WEIGHT_BITS = 4
# A channel whose weights are nearly zero gets a larger scale, so that its integer bias stays within this limit.
MAX_INITIAL_BIAS = 2**22
# The candidate clipping thresholds, as fractions of a channel's largest weight magnitude.
WEIGHT_CLIP_RATIOS = torch.linspace(0.2, 1, 33)


class QuantConvNode(Node):
    """A convolution with `bits`-bit symmetric weights and a learned scale for each output channel.

    Linear layers are exported as 1x1 convolutions, because TFLM's FULLY_CONNECTED has no per-channel int4 weights.
    `params` supplies the geometry and the initial values. The trainable weight and bias are in `layer`.
    """

    def __init__(self, name: str, shape: Shape, source: Node, params: ConvParams, bits: int) -> None:
        super().__init__(name, shape, [source], ActivationQuantizer())
        output_channels, channels_per_group, *kernel_size = params.weight.shape
        self.layer = qnn.QuantConv2d(
            channels_per_group * params.groups,
            output_channels,
            tuple(kernel_size),
            params.stride,
            params.padding,
            params.dilation,
            params.groups,
            weight_quant=LearnedScaleWeights,
            weight_bit_width=bits,
        )
        self.layer.load_state_dict(self.layer.state_dict() | {"weight": params.weight, "bias": params.bias})
        self.bias_quantizer = BiasIntQuant()
        self.params, self.bits = params, bits
        self.mask: torch.Tensor | None
        self.register_buffer("mask", None, persistent=False)

    @property
    def weight_scale_module(self) -> LearnedScale:
        module: LearnedScale = self.layer.weight_quant.tensor_quant.scaling_impl
        return module

    @property
    def max_weight_level(self) -> int:
        """The largest magnitude of an integer weight."""
        return (1 << (self.bits - 1)) - 1

    def freeze_zero_weights(self) -> None:
        """Mask the weights that are zero, so that they stay zero. An all-zero layer is untrained, and is not masked."""
        if (mask := self.layer.weight != 0).any() and not mask.all():
            self.mask = mask

    def compute(self, *inputs: torch.Tensor) -> torch.Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        weight = weight if self.mask is None else weight * self.mask
        if self.output_quantizer.fake_quant_enabled:
            self._update_activation_scales()
            weight, weight_scale, _, _ = self.layer.weight_quant.tensor_quant(weight)
            bias = self.bias_quantizer(self._compute_bias_scale(weight_scale), bias)
        return self.params.apply(inputs[0], weight, bias)

    def quantize_weights(self) -> QuantTensor:
        """Return the quantized weights and their per-channel scales."""
        self._update_activation_scales()
        if self.mask is not None:
            # The Muon optimizer changes even the weights whose gradient is zero, so the mask is applied again.
            self.layer.weight.detach().mul_(self.mask)
        return self.layer.quant_weight()

    @torch.no_grad()
    def calibrate_weights(self) -> None:
        """Initialize each channel's weight scale from the clipping threshold with the least squared error."""
        weight, max_level = self.layer.weight.flatten(1), self.max_weight_level
        input_scale = self.inputs[0].output_quantizer.scale
        # The last term keeps the scale positive if a channel's weights and bias are all zero.
        min_thresholds = self.layer.bias.abs() * max_level / (input_scale * MAX_INITIAL_BIAS) + 1e-7
        # [candidates, output channels]
        thresholds = (weight.abs().amax(1) * WEIGHT_CLIP_RATIOS.to(weight.device)[:, None]).maximum(min_thresholds)
        scales = (thresholds / max_level).unsqueeze(2)
        errors = ((weight / scales).round().clamp(-max_level, max_level) * scales - weight).square().sum(2)
        best_scales = thresholds.gather(0, errors.argmin(0, keepdim=True)) / max_level
        log_scales = self.weight_scale_module.value
        log_scales.copy_(best_scales.log2().view_as(log_scales))

    def compute_min_scale(self) -> float:
        # The minimum output scale is relative to the accumulator's scale. Compute that scale as if the weights had
        # 8 bits, because weights with fewer bits would raise the minimum needlessly.
        int8_weight_scale = self.weight_scale_module.value.detach().max().exp2() * self.max_weight_level / INT8_MAX
        return MIN_OUTPUT_TO_ACCUMULATOR_RATIO * float(int8_weight_scale * self.inputs[0].output_quantizer.scale)

    def emit(self, builder: TfliteBuilder, *inputs: graph.Tensor) -> graph.Tensor:
        source, output, is_depthwise = inputs[0], self.make_output_tensor(), self.params.is_depthwise
        if len(source.shape) != 4:
            # A convolution needs NHWC tensors, so all leading axes are merged into the height.
            height = math.prod(source.shape[:-1])
            source = builder.add_reshape(source, f"{self.name}/input", (1, height, 1, source.shape[-1]))
            output.name, output.shape = f"{self.name}/map", (1, height, 1, self.shape[-1])
        source, padding_mode = self._emit_padding(builder, source)
        stride, dilation = self.params.stride, self.params.dilation
        builder.add_operator(
            "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D",
            [source, *self._make_weight_and_bias_tensors()],
            output,
            padding=padding_mode,
            strideH=stride[0],
            strideW=stride[1],
            dilationHFactor=dilation[0],
            dilationWFactor=dilation[1],
            fusedActivationFunction=self.params.activation,
            **({"depthMultiplier": self.shape[-1] // self.params.groups} if is_depthwise else {}),
        )
        return builder.add_reshape(output, self.name, self.shape)

    def _update_activation_scales(self) -> None:
        input_scale, output_scale = self.inputs[0].output_quantizer.host_scale, self.output_quantizer.host_scale
        self.weight_scale_module.activation_scales = input_scale, output_scale

    def _compute_bias_scale(self, weight_scale: torch.Tensor) -> torch.Tensor:
        return weight_scale.detach().flatten() * self.inputs[0].output_quantizer.scale

    def _emit_padding(self, builder: TfliteBuilder, source: graph.Tensor) -> tuple[graph.Tensor, int]:
        """Return the convolution's input tensor and TFLite padding mode, after adding a PAD if one is needed.

        PyTorch pads symmetrically, and TFLite's SAME is guaranteed to match that only at stride 1.
        """
        pad_height, pad_width = self.params.padding
        if not (pad_height or pad_width):
            return source, graph.VALID
        if self.params.stride == (1, 1) and source.shape[1:3] == self.shape[1:3]:
            return source, graph.SAME
        padding = [(pad_height, pad_height), (pad_width, pad_width)]
        return builder.add_spatial_padding(source, f"{self.name}/pad", padding), graph.VALID

    def _make_weight_and_bias_tensors(self) -> tuple[graph.Tensor, graph.Tensor]:
        quantized = self.quantize_weights()
        # TFLite's layouts are [1, height, width, outputs] if depthwise, and otherwise [outputs, height, width, inputs].
        permutation, channel_axis = ((1, 2, 3, 0), 3) if self.params.is_depthwise else ((0, 2, 3, 1), 0)
        values = quantized.int().permute(permutation).cpu().numpy().astype(np.int8, order="C")
        weights = graph.make_constant(f"{self.name}/weights", values, quantized.scale.cpu().numpy(), channel_axis)
        weights.is_int4 = self.bits <= PACKED_WEIGHT_BITS
        bias_scale = self._compute_bias_scale(quantized.scale)
        bias = self.bias_quantizer.quantize_to_int32(bias_scale, self.layer.bias)
        return weights, graph.make_constant(f"{self.name}/bias", bias, bias_scale.cpu().numpy())
