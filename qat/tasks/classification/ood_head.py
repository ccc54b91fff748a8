"""The out-of-distribution (OOD) head: the minimum of several linear scores, exported as the model's second output.

    early feature maps -> MEAN -> CONCATENATION -> similarity score -+
    final features ------------------------------> outlier score ----+-> MINIMUM -> "known"
    final features ------------------------------> blank score ------+

An image is in distribution if every score is at least 0.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qat.quantization.convolution import ConvParams
from qat.quantization.network import QuantizedNetwork
from qat.quantization.nodes import Node, OperatorNode, Reshape, make_reduction
from qat.quantization.quantized_convolution import QuantConvNode
from qat.quantization.quantizers import ActivationQuantizer
from qat.tasks.classification.ood_features import count_positions, find_early_nodes, find_final_node

# The scores are quantized to the range from -MAX_SCORE to MAX_SCORE. Saturation preserves the sign.
MAX_SCORE = 16
WEIGHT_BITS = 8
# The name of the exported output tensor, which means "in-distribution".
OUTPUT_NAME = "known"


@dataclass(frozen=True)
class Confidence:
    """A model's probability calibration and OOD detector."""

    # The logits are divided by this before the softmax.
    temperature: float
    # The OOD head's output node, whose value is at least 0 for an in-distribution image.
    head: Node


class LinearScore(NamedTuple):
    """The function `features @ weight + bias`."""

    weight: Tensor
    bias: float
    # The mean features of the training images. The quantized layer's score is exact at this point.
    center: Tensor


class ScoreLayer(QuantConvNode):
    """A `LinearScore` with int8 weights, which reads the [1, channels] output of `source`."""

    def __init__(self, name: str, source: Node, score: LinearScore, output_quantizer: ActivationQuantizer) -> None:
        params = ConvParams(score.weight.view(1, -1, 1, 1), torch.tensor([score.bias]))
        super().__init__(f"{OUTPUT_NAME}/{name}", (1, 1), source, params, WEIGHT_BITS)
        self.score, self.quantizer = score, output_quantizer
        self.to(source.output_quantizer.scale.device)
        self.calibrate_weights()
        output_quantizer.clamp_min_scale(self.compute_min_scale())

    @torch.no_grad()
    def compute_scores(self, features: Tensor) -> Tensor:
        """Return the score of each row of `features` on the CPU, with quantized inputs and weights."""
        return self.compute(self.inputs[0].output_quantizer(features.to(self.layer.bias.device)))[:, 0].cpu()

    @torch.no_grad()
    def subtract_offset(self, offset: float) -> None:
        self.layer.bias.sub_(offset)

    @torch.no_grad()
    def correct_bias(self) -> None:
        """Cancel the mean error of the quantized weights. It is large if the features have a large mean."""
        weight_error = self.quantize_weights().value.flatten().cpu() - self.score.weight
        self.subtract_offset(float(weight_error @ self.score.center))


class OodHead:
    """The head's nodes. `early_range` is the (minimum, maximum) for the quantization of the early features.

    If `is_blank_early` is set, the score `blank` reads the early features instead of the final ones.
    """

    def __init__(
        self,
        network: QuantizedNetwork,
        early_range: tuple[float, float],
        similarity: LinearScore,
        outlier: LinearScore,
        blank: LinearScore,
        is_blank_early: bool = False,
    ) -> None:
        final_features = _flatten_vector(find_final_node(network))
        early_nodes = find_early_nodes(network)
        has_early_layers = count_positions(early_nodes[0]) > 1
        early_features = _concatenate_means(early_nodes, early_range) if has_early_layers else final_features
        # MINIMUM needs one scale and zero point for its inputs and its output.
        quantizer = ActivationQuantizer()
        quantizer.set_range(-MAX_SCORE, MAX_SCORE)
        self.similarity = ScoreLayer("similarity", early_features, similarity, quantizer)
        self.outlier = ScoreLayer("outlier", final_features, outlier, quantizer)
        self.blank = ScoreLayer("blank", early_features if is_blank_early else final_features, blank, quantizer)
        # The weight scales depend on the shared output scale, which is final only now.
        for layer in (self.similarity, self.outlier, self.blank):
            layer.correct_bias()
        final_minimum = _make_minimum(f"{OUTPUT_NAME}/minimum", self.outlier, self.blank)
        self.output = _make_minimum(OUTPUT_NAME, self.similarity, final_minimum)


def build_placeholder_confidence(network: QuantizedNetwork) -> Confidence:
    """Return a placeholder with the same size as a fitted `Confidence`, for estimates before training."""

    def make_score(nodes: list[Node], max_weight: float) -> LinearScore:
        channel_count = sum(node.shape[-1] for node in nodes)
        return LinearScore(torch.linspace(-1, max_weight, channel_count), 0.0, torch.zeros(channel_count))

    early_nodes, final_nodes = find_early_nodes(network), [find_final_node(network)]
    # The weights differ, because identical constants would be stored only once.
    scores = make_score(early_nodes, 1), make_score(final_nodes, 2), make_score(final_nodes, 3)
    return Confidence(1.0, OodHead(network, (-1, 1), *scores).output)


def _flatten_vector(node: Node) -> Node:
    return node if len(node.shape) == 2 else Reshape(f"{OUTPUT_NAME}/final", (1, node.shape[-1]), [node], None)


def _concatenate_means(nodes: list[Node], value_range: tuple[float, float]) -> Node:
    """Return a node with the channel means of all `nodes`. CONCATENATION needs one scale and zero point for them."""
    quantizer = ActivationQuantizer().to(nodes[0].output_quantizer.scale.device)
    quantizer.set_range(*value_range)
    means = []
    for index, node in enumerate(nodes):
        position_axes = list(range(1, len(node.shape) - 1))
        mean = make_reduction(f"{OUTPUT_NAME}/mean{index}", node, "mean", position_axes, keepdim=False)
        mean.quantizer = quantizer
        quantizer.clamp_min_scale(mean.compute_min_scale())
        means.append(mean)
    if len(means) == 1:
        return means[0]
    shape = 1, sum(node.shape[-1] for node in nodes)
    return OperatorNode(
        f"{OUTPUT_NAME}/early", shape, means, None, "CONCATENATION", lambda *inputs: torch.cat(inputs, 1), axis=1
    )


def _make_minimum(name: str, first: Node, second: Node) -> Node:
    return OperatorNode(name, first.shape, [first, second], None, "MINIMUM", torch.minimum)
