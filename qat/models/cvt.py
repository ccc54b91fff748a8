"""CvT and Swift-Lite-CvT: three stages of transformer layers with convolutional embeddings and projections.

CvT is from Wu et al. (2021). Swift-Lite-CvT is the small variant in Gangwar et al., "Time and Space Efficient
Multi-Model Convolution Vision Transformer for Tomato Disease Detection from Leaf Images with Varied Backgrounds".
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from qat.layers import BatchNorm, ClassToken, Conv


class EmbeddingConfig(NamedTuple):
    kernel_size: int
    stride: int
    padding: int


@dataclass(frozen=True)
class CvTConfig:
    """The number of attention heads and of transformer layers in each stage."""

    head_counts: tuple[int, int, int]
    depths: tuple[int, int, int]


HEAD_DIM = 64
EMBEDDINGS = (EmbeddingConfig(7, 4, 2), EmbeddingConfig(3, 2, 1), EmbeddingConfig(3, 2, 1))
SWIFT_LITE = CvTConfig(head_counts=(1, 2, 4), depths=(1, 1, 1))
BASELINE = CvTConfig(head_counts=(1, 3, 6), depths=(1, 2, 10))


class ConvAttention(nn.Module):
    """Multi-head self-attention whose query, key and value projections each start with a depthwise convolution.

    The input is [batch, height, width, dim], or [batch, 1 + height * width, dim] if `has_class_token` is set.
    With `class_token_only`, the output is computed for the class token alone.
    """

    def __init__(self, head_count: int, has_class_token: bool, class_token_only: bool) -> None:
        super().__init__()
        dim = head_count * HEAD_DIM
        self.query, self.key, self.value = (
            nn.Sequential(Conv(dim, dim, depthwise=True), BatchNorm(dim), nn.Linear(dim, dim)) for _ in range(3)
        )
        self.project = nn.Linear(dim, dim) if head_count > 1 else nn.Identity()
        self.head_count, self.has_class_token, self.class_token_only = head_count, has_class_token, class_token_only

    def forward(self, x: Tensor, height: int, width: int) -> Tensor:
        dim = self.head_count * HEAD_DIM
        feature_map = x[:, 1:].reshape(-1, height, width, dim) if self.has_class_token else x

        def project_tokens(projection: nn.Module) -> Tensor:
            tokens = projection(feature_map).flatten(1, 2)  # [batch, height * width, dim]
            tokens = torch.cat([x[:, :1], tokens], 1) if self.has_class_token else tokens
            return self._split_heads(tokens)

        query = self._split_heads(x[:, :1]) if self.class_token_only else project_tokens(self.query)
        attended = functional.scaled_dot_product_attention(query, project_tokens(self.key), project_tokens(self.value))
        merged = attended.transpose(1, 2).flatten(2)  # [batch, tokens, dim]
        output: Tensor = self.project(merged if self.has_class_token else merged.reshape(-1, height, width, dim))
        return output

    def _split_heads(self, tokens: Tensor) -> Tensor:
        """Convert [batch, tokens, dim] to [batch, heads, tokens, HEAD_DIM]."""
        return tokens.reshape(-1, tokens.shape[1], self.head_count, HEAD_DIM).transpose(1, 2)


class TransformerLayer(nn.Module):
    """A pre-norm transformer layer.

    The network's last layer sets `class_token_only`, because the classifier reads only the class token.
    """

    def __init__(self, head_count: int, has_class_token: bool, class_token_only: bool) -> None:
        super().__init__()
        dim = head_count * HEAD_DIM
        self.norm = nn.LayerNorm(dim)
        self.attention = ConvAttention(head_count, has_class_token, class_token_only)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim)
        )

    def forward(self, x: Tensor, height: int, width: int) -> Tensor:
        x = self.attention(self.norm(x), height, width) + (x[:, :1] if self.attention.class_token_only else x)
        output: Tensor = x + self.feed_forward(x)
        return output


class Stage(nn.Module):
    """A strided convolutional embedding and `depth` transformer layers. The last stage adds the class token."""

    def __init__(
        self, input_channels: int, head_count: int, depth: int, embedding: EmbeddingConfig, is_last: bool
    ) -> None:
        super().__init__()
        dim = head_count * HEAD_DIM
        convolution = Conv(
            input_channels, dim, embedding.kernel_size, stride=embedding.stride, padding=embedding.padding
        )
        self.embed = nn.Sequential(convolution, nn.LayerNorm(dim))
        self.class_token = ClassToken(dim) if is_last else None
        self.layers = nn.ModuleList(
            TransformerLayer(head_count, has_class_token=is_last, class_token_only=is_last and index == depth - 1)
            for index in range(depth)
        )

    def forward(self, feature_map: Tensor) -> Tensor:
        x: Tensor = self.embed(feature_map)
        height, width = x.shape[1], x.shape[2]
        if self.class_token:
            x = self.class_token(x.flatten(1, 2))
        for layer in self.layers:
            x = layer(x, height, width)
        return x


class CvT(nn.Module):
    def __init__(self, config: CvTConfig, class_count: int, input_channels: int = 3) -> None:
        super().__init__()
        dims = [input_channels, *(head_count * HEAD_DIM for head_count in config.head_counts)]
        self.stage1, self.stage2, self.stage3 = (
            Stage(dims[index], config.head_counts[index], config.depths[index], embedding, is_last=index == 2)
            for index, embedding in enumerate(EMBEDDINGS)
        )
        # The last layer never runs its query projection, which is kept only to match the paper's parameter count.
        self.stage3.layers[-1].get_submodule("attention.query").requires_grad_(False)
        self.norm = nn.LayerNorm(dims[-1])
        self.classifier = nn.Linear(dims[-1], class_count)

    def forward(self, image: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.norm(self.stage3(self.stage2(self.stage1(image))).flatten(1)))
        return logits
