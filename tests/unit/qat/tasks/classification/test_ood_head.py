"""Tests the out-of-distribution head's choice of layers, and its export."""

import numpy as np
import pytest
import torch
from torch import nn

from firmware_gen.deployment import IntegerModelRunner
from firmware_gen.imaging.input_spec import InputSpec
from qat.data.batches import normalize_pixels
from qat.export.tflite import export_tflite_model
from qat.layers import to_channels_first
from qat.quantization.calibration import calibrate_network
from qat.quantization.network import QuantizedNetwork
from qat.tasks.classification.ood_features import extract_features, find_early_nodes
from qat.tasks.classification.ood_head import Confidence, LinearScore, OodHead
from tests.support.oracle import run_tflm_reference
from tests.support.training import CPU_CONTEXT

INPUT_SPEC = InputSpec(32, 64, 1)


class ConvNetwork(nn.Module):
    """A convolution and a ReLU for each (output channels, stride, dilation) in `layers`, and a 1x1 classifier."""

    def __init__(self, layers):
        super().__init__()
        self.body, input_channels = nn.Sequential(), INPUT_SPEC.channels
        for channels, stride, dilation in layers:
            self.body.extend([nn.Conv2d(input_channels, channels, 3, stride, dilation, dilation), nn.ReLU()])
            input_channels = channels
        self.classifier = nn.Conv2d(input_channels, 3, 1)

    def forward(self, images):
        return self.classifier(self.body(to_channels_first(images)).mean((2, 3), keepdim=True)).flatten(1)


@pytest.mark.parametrize(
    ("layers", "expected_shapes"),
    [
        pytest.param([(4, 2, 1)] * 5, [(8, 16, 4), (4, 8, 4), (2, 4, 4)], id="strides 4 to 16"),
        pytest.param([(4, 2, 1), (4, 2, 1), (4, 2, 2)], [(4, 8, 4)], id="a consumer skips pixels"),
        pytest.param([(4, 2, 1), (300, 2, 1), (4, 1, 1), (300, 2, 1)], [(8, 16, 4), (4, 8, 300)], id="wide layers"),
    ],
)
def test_early_nodes_are_cheap_to_average(layers, expected_shapes):
    network = QuantizedNetwork(ConvNetwork(layers), INPUT_SPEC, 8)
    assert [node.shape[1:] for node in find_early_nodes(network)] == expected_shapes


@pytest.mark.parametrize(
    ("depth", "is_blank_early"),
    [
        pytest.param(1, False, id="no early layer"),
        pytest.param(2, False, id="one early layer"),
        pytest.param(4, False, id="three early layers"),
        pytest.param(4, True, id="blank score on the early features"),
    ],
)
def test_exported_output_is_the_minimum_of_the_scores_and_is_bit_exact(depth, is_blank_early):
    torch.manual_seed(0)
    images = (torch.rand(12, *INPUT_SPEC.shape) * torch.linspace(20, 255, 12).view(-1, 1, 1, 1)).byte()
    network = QuantizedNetwork(ConvNetwork([(8, 2, 1)] * depth), INPUT_SPEC, 8).eval()
    calibrate_network(network, lambda: [normalize_pixels(images)], CPU_CONTEXT)
    with torch.no_grad():
        early, final, _ = extract_features(network, images)

    def make_score(features, slope, bias):
        """Return a score with mean `bias` and standard deviation `abs(slope)`, along the brightness axis."""
        axis = features[-1] - features[0]
        weight = slope * axis / (features @ axis).std()
        return LinearScore(weight, bias - float(features.mean(0) @ weight), features.mean(0))

    # The scores are lowest for dark, bright and medium images, respectively.
    score_inputs = early, final, early if is_blank_early else final
    scores = list(map(make_score, score_inputs, (6, -6, 0.5), (2, 2, -2), strict=True))
    head = OodHead(network, (0, float(early.max())), *scores, is_blank_early)
    model = export_tflite_model(network, list("abc"), Confidence(1.0, head.output))
    inputs = [model.encode_pixels(pixels) for pixels in images.numpy()]
    outputs = run_tflm_reference(model, inputs)
    assert list(map(IntegerModelRunner(model, len(inputs)).run, inputs)) == outputs
    tensor = model.graph.outputs[1]
    actual = np.array([(np.frombuffer(output, np.int8)[-1].item() - tensor.zero_point) for output in outputs])
    score_values = [features @ score.weight + score.bias for features, score in zip(score_inputs, scores, strict=True)]
    expected, lowest_score_indices = torch.stack(score_values).min(0)
    assert set(lowest_score_indices.tolist()) == {0, 1, 2}
    np.testing.assert_allclose(actual * tensor.scale, expected, atol=1)
