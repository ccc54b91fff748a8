"""The float ONNX export rewrites `squeeze` as a reshape. test_rules.py checks the export of all other operators."""

import pytest
import torch
from torch.nn import functional

from tests.support.export_checks import assert_float_onnx_matches
from tests.support.operator_networks import SIZE, build_operator_network

SQUEEZE_CALLS = {
    "tuple": lambda x: x.squeeze((2, 3)),
    "variadic negative axes": lambda x: x.squeeze(-1, -2),
    "axis longer than 1": lambda x: torch.squeeze(x, dim=(1, 2, 3)),
    "axis keyword": lambda x: x.squeeze(axis=3).squeeze(2),
}


@pytest.mark.parametrize("case", SQUEEZE_CALLS)
def test_squeeze_is_exported_for_any_axes(case):
    network = build_operator_network(lambda _, x: SQUEEZE_CALLS[case](functional.adaptive_avg_pool2d(x, 1)))
    assert_float_onnx_matches(network, SIZE)
