"""The built-in architectures: UtVAA and CvT."""

import pytest
import torch

from firmware_gen.utils.errors import InputError
from qat.models import build_network, validate_recipe
from qat.models.cvt import TransformerLayer
from qat.preflight.exportable import require_export_matches_network
from qat.runs.recipe import Recipe


@pytest.mark.parametrize(
    ("model_name", "without", "class_count", "parameter_count"),
    [
        ("utvaa-tiny", None, 10, 178_663),
        ("utvaa-tiny", None, 100, 204_673),
        ("utvaa-medium", None, 10, 577_591),
        ("utvaa-medium", None, 100, 609_361),
        ("utvaa-large", None, 10, 820_599),
        ("utvaa-large", None, 100, 858_129),
        ("utvaa-large", "coordinate-attention", 100, 809_545),
        # `without` names a component that an ablation removes. For this ablation the paper reports 263,570
        # parameters, but a network that follows the paper's description has the count below.
        ("utvaa-large", "affix", 100, 210_076),
        ("swift-lite-cvt", None, 13, 1_433_485),
        ("cvt", None, 13, 19_626_189),
    ],
)
def test_parameter_count_matches_paper(model_name, without, class_count, parameter_count):
    network = build_network(Recipe(model=model_name, without=without), class_count)
    assert sum(parameter.numel() for parameter in network.parameters()) == parameter_count


@pytest.mark.parametrize("model_name", ["utvaa-tiny", "swift-lite-cvt"])
def test_every_export_stage_matches_float_network(model_name):
    require_export_matches_network(Recipe(model=model_name, size=64), 5)


def test_cvt_class_token_only_layer_equals_full_layer_on_class_token():
    layer = TransformerLayer(head_count=2, has_class_token=True, class_token_only=True).eval()
    tokens = torch.randn(2, 7, 128)
    class_token = layer(tokens, height=2, width=3)
    layer.attention.class_token_only = False
    assert torch.allclose(class_token, layer(tokens, height=2, width=3)[:, :1], atol=1e-5)


def test_utvaa_unfolds_each_patch_position_into_separate_sequence():
    block, transformer_inputs = build_network(Recipe(), 10).affix6.eval(), []
    block.transformer.register_forward_pre_hook(lambda _module, inputs: transformer_inputs.append(inputs[0]))
    # With the local branch zeroed, the first 32 channels of the tokens are the block's input.
    block.local.register_forward_hook(lambda _module, _inputs, output: 0 * output)
    x = torch.randn(1, 4, 6, 32)
    block(x)
    for sequence_index, (row, column) in enumerate([(0, 0), (0, 1), (1, 0), (1, 1)]):
        assert torch.equal(transformer_inputs[0][0, sequence_index, :, :32], x[0, row::2, column::2].flatten(0, 1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 100}, "nearest to 100 is 96"),
        ({"size": 5000}, "nearest to 5000 is 1024"),
        ({"model": "swift-lite-cvt", "size": 256}, "nearest to 256 is 252"),
        ({"model": "cvt", "size": 224, "without": "affix"}, "does not support the setting 'without'"),
    ],
)
def test_unsupported_setting_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        validate_recipe(Recipe(**settings))
