"""A training step of a quantized network transfers no data to or from the host, so a CUDA graph can capture it."""

import pytest
import torch
from torch import nn

from qat.layers import Conv
from qat.quantization.layer_norm import PaddedL2Normalization
from qat.quantization.nodes import Int16Attention
from tests.support.export_checks import make_random_images, quantize_and_calibrate
from tests.support.host_sync import HostSynchronizationError, forbid_host_synchronization
from tests.support.operator_cases import OPERATOR_CASES, apply_self_attention
from tests.support.operator_networks import SIZE, build_operator_network


def assert_step_does_not_synchronize(network):
    """Return the quantized `network`, after a step on the `meta` device, which exposes any constant left on the CPU."""
    images = make_random_images(SIZE)
    quantized = quantize_and_calibrate(network, images)
    # This caches the lookup tables on the CPU.
    quantized(images)
    quantized, images = quantized.to("meta"), images.to("meta")
    with forbid_host_synchronization():
        quantized(images).sum().backward()
    assert all(parameter.grad is not None for parameter in quantized.parameters())
    return quantized


@pytest.mark.parametrize("case", OPERATOR_CASES)
def test_operators_do_not_synchronize(case):
    body, make_layers, _ = OPERATOR_CASES[case]
    assert_step_does_not_synchronize(build_operator_network(body, *make_layers()))


def test_int16_attention_does_not_synchronize():
    network = build_operator_network(
        lambda network, x: apply_self_attention(network, torch.cat([x, x], 2)),
        nn.MultiheadAttention(8, 2, batch_first=True),
    )
    assert Int16Attention in map(type, assert_step_does_not_synchronize(network).nodes)


def test_layer_norms_do_not_synchronize():
    network = nn.Sequential(Conv(3, 8), nn.LayerNorm(8, eps=1e-3), nn.LayerNorm(8)).eval()
    assert PaddedL2Normalization in map(type, assert_step_does_not_synchronize(network).nodes)


SYNCHRONIZING_FUNCTIONS = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "nonzero": lambda x: x.nonzero(),
    "boolean index": lambda x: x[x > 0],
    "new_tensor": lambda x: x.new_tensor(1.0),
    "device transfer": lambda x: x.to("meta"),
}


@pytest.mark.parametrize("case", SYNCHRONIZING_FUNCTIONS)
def test_guard_detects_synchronization_in_a_backward_pass(case):
    x = torch.ones(3, requires_grad=True)
    x.register_hook(SYNCHRONIZING_FUNCTIONS[case])
    with pytest.raises(HostSynchronizationError), forbid_host_synchronization():
        x.sum().backward()
