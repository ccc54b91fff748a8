"""UtVAA: inverted bottlenecks, and Affix blocks that combine separable self-attention with coordinate attention.

The network is from the paper "UtVAA: Ultra-tiny Vision Transformer with Affix Attention for Mobile Image
Classification". The blocks are numbered as in the paper. Feature maps are NHWC.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qat.layers import ActivationPenalty, BatchNorm, Conv, pad_channels

TRANSFORMER_DROPOUT = 0.25
HEAD_DROPOUT = 0.3


@dataclass(frozen=True)
class UtVAAConfig:
    stage_channels: tuple[int, int, int, int]
    head_channels: int
    # The token dimension in each of the two Affix blocks.
    transformer_dims: tuple[int, int]


TINY = UtVAAConfig(stage_channels=(8, 16, 32, 48), head_channels=288, transformer_dims=(48, 64))
MEDIUM = UtVAAConfig(stage_channels=(8, 32, 64, 96), head_channels=352, transformer_dims=(96, 112))
LARGE = UtVAAConfig(stage_channels=(8, 32, 72, 128), head_channels=416, transformer_dims=(112, 132))


def add_norm_and_activation(layer: nn.Module, channels: int, activation: type[nn.Module]) -> nn.Sequential:
    """Return `layer`, which has `channels` outputs, followed by a BatchNorm and `activation`."""
    return nn.Sequential(layer, BatchNorm(channels), activation())


class Bottleneck(nn.Module):
    """The inverted residual block of MobileNetV2 (Sandler et al., 2018), with an expansion ratio of 2."""

    def __init__(
        self, input_channels: int, output_channels: int, activation: type[nn.Module], stride: int = 1, dilation: int = 1
    ) -> None:
        super().__init__()
        hidden_channels = 2 * input_channels
        # The order of construction determines which initial weights a seed gives each layer.
        depthwise = Conv(hidden_channels, hidden_channels, stride=stride, dilation=dilation, depthwise=True, bias=False)
        expand = nn.Linear(input_channels, hidden_channels, bias=False)
        project = nn.Linear(hidden_channels, output_channels, bias=False)
        self.expand = add_norm_and_activation(expand, hidden_channels, activation)
        self.depthwise = add_norm_and_activation(depthwise, hidden_channels, activation)
        self.project = nn.Sequential(project, BatchNorm(output_channels))
        self.has_residual = stride == 1 and input_channels == output_channels

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.project(self.depthwise(self.expand(x)))
        return x + y if self.has_residual else y


class SeparableAttention(nn.Module):
    """Separable self-attention (Mehta and Rastegari, 2022), whose cost is linear in the number of tokens.

    The paper's single projection is split into three, so that the query, key and value have separate int8 scales.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.query = nn.Linear(dim, 1)
        self.key = nn.Linear(dim, dim)
        self.value = nn.Sequential(nn.Linear(dim, dim), nn.ReLU())
        self.dropout = nn.Dropout(TRANSFORMER_DROPOUT)
        self.project = nn.Linear(dim, dim)
        # The output is quadratic in the input and is not normalized, so training penalizes large values.
        # This penalty's attribute name, `restraint`, is part of a module path, which must not change between releases.
        self.restraint = ActivationPenalty()

    def forward(self, tokens: Tensor) -> Tensor:
        """`tokens` and the result are [batch, 4 sequences, length, dim]."""
        scores = self.query(tokens).flatten(2).unsqueeze(2).softmax(-1)  # [batch, 4, 1, length]
        context = self.dropout(scores) @ self.key(tokens)  # [batch, 4, 1, dim]
        output: Tensor = self.restraint(self.project(self.value(tokens) * context))
        return output


class TransformerLayer(nn.Module):
    def __init__(self, dim: int, activation: type[nn.Module]) -> None:
        super().__init__()
        self.attention = SeparableAttention(dim)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim),
            nn.Linear(dim, 2 * dim),
            activation(),
            nn.Dropout(TRANSFORMER_DROPOUT),
            nn.Linear(2 * dim, dim),
            nn.Dropout(TRANSFORMER_DROPOUT),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(tokens)
        output: Tensor = tokens + self.feed_forward(tokens)
        return output


class CoordinateAttention(nn.Module):
    """Coordinate attention (Hou et al., 2021): multiplies each channel by one gate per row and one per column."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = max(8, channels // 32)
        self.squeeze = add_norm_and_activation(nn.Linear(channels, hidden_channels), hidden_channels, nn.Hardswish)
        self.row_gate = nn.Sequential(nn.Linear(hidden_channels, channels), nn.Sigmoid())
        self.column_gate = nn.Sequential(nn.Linear(hidden_channels, channels), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        height = x.shape[1]
        means = torch.cat([x.mean(2), x.mean(1)], 1).unsqueeze(1)  # [batch, 1, height + width, channels]
        squeezed = self.squeeze(means)
        row_gates = self.row_gate(squeezed[:, :, :height]).flatten(1, 2).unsqueeze(2)  # [batch, height, 1, channels]
        # The column gates are [batch, 1, width, channels].
        output: Tensor = x * row_gates * self.column_gate(squeezed[:, :, height:])
        return output


class AffixBlock(nn.Module):
    """A residual block that fuses a transformer branch with a coordinate attention branch on the same input."""

    def __init__(
        self, channels: int, dim: int, depth: int, activation: type[nn.Module], has_coordinate_attention: bool
    ) -> None:
        super().__init__()
        self.local = nn.Sequential(Conv(channels, channels, depthwise=True), nn.Linear(channels, dim))
        self.transformer = nn.Sequential(*(TransformerLayer(dim, activation) for _ in range(depth)))
        self.project = nn.Linear(dim, channels)
        self.has_coordinate_attention = has_coordinate_attention
        if has_coordinate_attention:
            self.coordinate = CoordinateAttention(channels)
            self.fuse = nn.Linear(2 * channels, channels)
        self.dim = dim
        self.extra_channels = dim - channels

    def list_unnormalized_layers(self) -> list[nn.Module]:
        """Return the modules whose outputs are int8 tensors of the exported model, and which no BatchNorm bounds."""
        layers: list[nn.Module] = [self, *self.local]
        for layer in self.modules():
            if isinstance(layer, TransformerLayer):
                attention = layer.attention
                layers += [layer, attention.query, attention.key, attention.value[0], layer.feed_forward[1]]
        return layers

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = x.shape[1] // 2, x.shape[2] // 2
        local = self.local(x) + pad_channels(x, self.extra_channels)
        # Unfold into four token sequences, one for each pixel position within a 2x2 patch.
        patches = local.reshape(-1, rows, 2, columns, 2, self.dim)
        sequences = patches.permute(0, 2, 4, 1, 3, 5)  # [batch, 2, 2, rows, columns, dim]
        tokens = self.transformer(sequences.reshape(-1, 4, rows * columns, self.dim))
        # Project the tokens, and then fold them back into a feature map. The opposite order gives the same result, but
        # transposes more channels.
        sequences = self.project(tokens).reshape(-1, 2, 2, rows, columns, x.shape[3])
        patches = sequences.permute(0, 3, 1, 4, 2, 5)  # [batch, rows, 2, columns, 2, channels]
        output = patches.reshape(x.shape)
        if self.has_coordinate_attention:
            output = self.fuse(torch.cat([self.coordinate(x), output], 3))
        result: Tensor = x + output
        return result


class UtVAA(nn.Module):
    """The network. For an ablation, `without` names a part to omit: "affix" or "coordinate-attention"."""

    def __init__(
        self,
        config: UtVAAConfig,
        class_count: int,
        activation: type[nn.Module],
        without: str | None,
        input_channels: int = 3,
    ) -> None:
        super().__init__()

        def build_affix_block(channels: int, dim: int, depth: int) -> nn.Module:
            if without == "affix":
                return nn.Identity()
            return AffixBlock(channels, dim, depth, activation, without != "coordinate-attention")

        channels, head_channels = config.stage_channels, config.head_channels
        stem = Conv(input_channels, channels[0], stride=2, bias=False)
        self.stem = add_norm_and_activation(stem, channels[0], activation)
        self.block2 = Bottleneck(channels[0], channels[0], activation, stride=2)
        self.block3 = Bottleneck(channels[0], channels[1], activation, stride=2)
        self.block4 = Bottleneck(channels[1], channels[1], activation)
        self.block5 = Bottleneck(channels[1], channels[2], activation, stride=2, dilation=2)
        self.affix6 = build_affix_block(channels[2], config.transformer_dims[0], depth=2)
        self.block7 = Bottleneck(channels[2], channels[3], activation, dilation=4)
        self.block8 = Bottleneck(channels[3], channels[3], activation)
        self.affix9 = build_affix_block(channels[3], config.transformer_dims[1], depth=3)
        self.head = add_norm_and_activation(
            nn.Linear(channels[3], head_channels, bias=False), head_channels, activation
        )
        self.dropout = nn.Dropout(HEAD_DROPOUT)
        self.classifier = nn.Linear(head_channels, class_count)

    def forward(self, image: Tensor) -> Tensor:
        x = self.block5(self.block4(self.block3(self.block2(self.stem(image)))))
        x = self.affix9(self.block8(self.block7(self.affix6(x))))
        logits: Tensor = self.classifier(self.dropout(self.head(x).mean((1, 2))))
        return logits
