import torch
from torch import nn

from qat.layers import Conv
from tests.support.export_checks import quantize_and_calibrate


def test_lookup_table_matches_direct_evaluation_in_values_and_gradients():
    torch.manual_seed(0)
    silu = quantize_and_calibrate(nn.Sequential(Conv(3, 4), nn.SiLU()), torch.randn(2, 8, 8, 3)).nodes[-1]
    x = (torch.randn(2000) * 2).requires_grad_()
    actual, expected = silu(x), silu.forward_without_lut(x)
    assert torch.equal(actual, expected)
    assert torch.allclose(*(torch.autograd.grad(output.sum(), x)[0] for output in (actual, expected)))


def test_lookup_table_is_recomputed_after_a_quantizer_changes():
    torch.manual_seed(0)
    silu = quantize_and_calibrate(nn.Sequential(Conv(3, 4), nn.SiLU()), torch.randn(2, 8, 8, 3)).nodes[-1]
    x = torch.randn(2000) * 2
    for quantizer in (silu.inputs[0].output_quantizer, silu.output_quantizer):
        previous_output = silu(x)
        quantizer.set_range(-1, 3)
        assert not torch.equal(silu(x), previous_output)
        assert torch.equal(silu(x), silu.forward_without_lut(x))
