"""Lowers NCHW PyTorch operators, and checks the resulting models and their operator counts."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from firmware_gen.compiler.isa import INSTRUCTION_SETS
from firmware_gen.compiler.planning.plan import compile_model
from firmware_gen.utils.errors import InputError
from qat.layers import Conv
from tests.support.export_checks import assert_float_onnx_matches, count_operators, export_and_verify, quantize_network
from tests.support.operator_cases import OPERATOR_CASES
from tests.support.operator_networks import SIZE, build_operator_network


@pytest.mark.parametrize("case", OPERATOR_CASES)
def test_export_matches_module_and_adds_no_layout_transpose(case):
    body, make_layers, expected_counts = OPERATOR_CASES[case]
    network = build_operator_network(body, *make_layers())
    model = export_and_verify(network, SIZE)
    assert_float_onnx_matches(network, SIZE)
    expected_counts = {"TRANSPOSE": 0} | expected_counts
    assert {kind: count_operators(model)[kind] for kind in expected_counts} == expected_counts
    compile_model(model, INSTRUCTION_SETS["portable"])


TRANSFORMS = {
    "flip and index": lambda x: x.flip(1)[:, [5, 6, 0, -1]].index_select(2, torch.tensor([0, 1, 4])),
    "movedim, mT and 1-D pool": lambda x: functional.adaptive_avg_pool1d(x.movedim(1, -1).flatten(1, 2).mT, 1),
    "threshold": lambda x: functional.threshold(x, 0.1, 0.1),
    "logarithm": lambda x: (x.sigmoid() + 0.1).log(),
}


@pytest.mark.parametrize("case", TRANSFORMS)
def test_float_and_integer_exports_match_module(case):
    network = build_operator_network(lambda _, x: TRANSFORMS[case](x))
    assert_float_onnx_matches(network, SIZE)
    compile_model(export_and_verify(network, SIZE), INSTRUCTION_SETS["portable"])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, "depends on a tensor's values"),
        (lambda _, x: x - x.mean(0), "reduces over the batch"),
        (lambda _, x: x / (1 + x.relu()), "divides by a tensor"),
        (lambda _, x: functional.pad(x, (1, 1, 1, 1), "circular"), "only padding with zeros"),
        (lambda _, x: functional.group_norm(x, 2), r"\(group_norm\) cannot be exported"),
    ],
)
def test_unsupported_operator_is_rejected_without_printing_anything(body, message, capfd):
    with pytest.raises(InputError, match=message):
        quantize_network(build_operator_network(body), SIZE)
    assert capfd.readouterr() == ("", "")


def test_error_names_unsupported_module_and_its_class():
    with pytest.raises(InputError, match=r"layer 1 \(LogSigmoid\) cannot be exported"):
        quantize_network(nn.Sequential(Conv(3, 4), nn.LogSigmoid()), size=8)
