import copy

import numpy as np
import pytest
import torch
from brevitas.core.function_wrapper import Identity
from brevitas.core.quant import IntQuant

from firmware_gen.compiler.ir.fixed_point import QuantizedMultiplier
from qat.quantization.quantizers import ActivationQuantizer, FusedWeightIntQuant, snap_to_single_rounding_scales


def test_fused_activation_quantizer_matches_brevitas_values_and_gradients():
    quantizer = ActivationQuantizer()
    reference = IntQuant(narrow_range=False, signed=True, input_view_impl=Identity())
    # This range has a scale of exactly 1/32.
    quantizer.set_range(-1, 255 / 32 - 1)
    x = (torch.randn(5000, generator=torch.Generator().manual_seed(0)) * 5).requires_grad_()
    actual = quantizer(x)
    expected = reference(quantizer.scale, torch.tensor(quantizer.zero_point), torch.tensor(8.0), x)
    assert torch.equal(actual, expected)
    assert torch.equal(*(torch.autograd.grad(output.sum(), x)[0] for output in (actual, expected)))


def test_fused_weight_quantizer_matches_brevitas_values_and_gradients():
    torch.manual_seed(0)
    weights = torch.randn(6, 40).requires_grad_()
    scale = (0.1 + torch.rand(6, 1) / 3).requires_grad_()
    output_gradient = torch.randn(6, 40)
    zero_point, bit_width = torch.tensor(0.0), torch.tensor(4.0)
    reference = IntQuant(narrow_range=True, signed=True, input_view_impl=Identity())
    actual, expected = (
        quantizer(scale, zero_point, bit_width, weights) for quantizer in (FusedWeightIntQuant(4), reference)
    )
    assert torch.equal(actual, expected)
    gradients = (torch.autograd.grad(output, [weights, scale], output_gradient) for output in (actual, expected))
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        assert torch.allclose(actual_gradient, expected_gradient, atol=1e-4)


def test_single_rounding_scales_make_tflm_requantization_equal_one_rounded_division():
    generator = np.random.default_rng(0)
    input_scale, output_scale = (float(np.float32(scale)) for scale in (0.0371, 0.0913))
    ratios = np.exp(generator.uniform(np.log(4), np.log(3000), 100))
    weight_scales = torch.from_numpy(output_scale / input_scale / ratios).float()
    for weight_scale in snap_to_single_rounding_scales(weight_scales, input_scale, output_scale):
        multiplier = input_scale * float(weight_scale) / output_scale
        divisor = round(1 / multiplier)
        assert divisor % 2 == 0
        # Test every rounding tie in the output range, and its two neighbors.
        ties = np.arange(-255, 256) * divisor + divisor // 2
        accumulators = np.concatenate([ties - 1, ties, ties + 1])
        expected = np.sign(accumulators) * ((np.abs(accumulators) + divisor // 2) // divisor)
        assert np.array_equal(QuantizedMultiplier.from_real(multiplier).requantize(accumulators), expected)


def snap_scales_with_numpy(weight_scales, input_scale, output_scale):
    """The reference implementation. Stored runs export the same model only if the results are bit-identical to it."""
    divisors = 2 * np.round(output_scale / (input_scale * weight_scales.astype(np.float64)) / 2)
    if divisors.min() < 4:
        return weight_scales
    max_scales = (1 - 2**-30) * output_scale / (input_scale * divisors.clip(max=2048))
    nearest = max_scales.astype(np.float32)
    return np.where(nearest > max_scales, np.nextafter(nearest, np.float32(0)), nearest)


@pytest.mark.parametrize("min_ratio", [0.5, 2.9, 3.1])
def test_single_rounding_scales_are_bit_identical_to_the_numpy_reference(min_ratio):
    generator = np.random.default_rng(0)
    # The odd integers are rounding ties.
    ratios = np.concatenate([np.geomspace(min_ratio, 5000, 1000), np.arange(5, 2100, 2)])
    for input_scale, output_scale in [(0.25, 0.5), *np.exp(generator.uniform(-9, 2, (50, 2))).tolist()]:
        weight_scales = (output_scale / input_scale / ratios).astype(np.float32)
        actual = snap_to_single_rounding_scales(torch.from_numpy(weight_scales), input_scale, output_scale)
        assert np.array_equal(actual, snap_scales_with_numpy(weight_scales, input_scale, output_scale))


def copy_by_state_dict(source):
    destination = ActivationQuantizer()
    destination.load_state_dict(source.state_dict())
    return destination


def copy_by_broadcast(source):
    """Overwrite the buffers in place, as a distributed broadcast does, and start an epoch."""
    destination = ActivationQuantizer()
    for destination_buffer, source_buffer in zip(destination.buffers(), source.buffers(), strict=True):
        destination_buffer.copy_(source_buffer)
    return destination.train()


@pytest.mark.parametrize("copy_quantizer", [copy.deepcopy, copy_by_state_dict, copy_by_broadcast])
def test_host_values_equal_the_buffers_of_a_copied_quantizer(copy_quantizer):
    source = ActivationQuantizer()
    source.set_range(-1, 4)
    destination = copy_quantizer(source)
    source.set_range(0, 1)
    assert (destination.host_scale, destination.zero_point) == (np.float32(5 / 255).item(), -77)
    assert destination.host_scale == destination.scale.item()
