"""Test cases that together use each family of supported PyTorch operators.

A case's body is a function `body(network, x)` that `OperatorNetwork` applies between its first and its last layer.
"""

import torch
from torch import nn
from torch.nn import functional

from tests.support.operator_networks import apply_layers


def apply_max_pools(_network, x):
    x = functional.max_pool2d(x, 3, stride=2, padding=1)
    x = functional.max_pool2d(x, 3, stride=1, padding=1)
    return functional.max_pool2d(x, 2, ceil_mode=True)


def apply_average_pools(_network, x):
    x = functional.avg_pool2d(x, 3, stride=2, padding=1)
    x = functional.avg_pool2d(x, 3, stride=1, padding=1, count_include_pad=False)
    return functional.avg_pool2d(x, 2, ceil_mode=True)


def apply_squeeze_excitation(network, x):
    reduce, expand = network.layers
    return x * expand(reduce(functional.adaptive_avg_pool2d(x, 1)).relu_()).sigmoid().expand_as(x)


def apply_residual_block(network, x):
    y = apply_layers(network, x)
    y += x
    return functional.relu(y, inplace=True)


def apply_decomposed_activations(network, x):
    y = apply_layers(network, x * functional.relu6(x + 3) / 6)
    return y * y.sigmoid()


def apply_self_attention(network, x):
    tokens = x.flatten(2).transpose(1, 2)
    return network.layers[0](tokens, tokens, tokens, need_weights=False)[0].mean(1)


# Each case is (body, a function that returns the body's layers, the expected count of some TFLite operators).
# A body without layers uses `list` as that function.
OPERATOR_CASES = {
    "convolutions": (
        apply_layers,
        lambda: [
            *(nn.Tanh(), nn.Conv2d(8, 16, 3, groups=8, stride=2), nn.LeakyReLU(0.1, inplace=True)),
            *(nn.Conv2d(16, 8, (1, 3), groups=4, padding=(0, 1)), nn.Hardsigmoid(), nn.Conv2d(8, 4, 2, padding="same")),
        ],
        {"TANH": 1, "LEAKY_RELU": 1, "DEPTHWISE_CONV_2D": 1, "CONV_2D": 4},
    ),
    "batch norms after activations": (
        apply_layers,
        lambda: [
            *(nn.ReLU(), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU6(), nn.BatchNorm2d(8)),
            *(nn.Flatten(), nn.BatchNorm1d(800), nn.Dropout()),
        ],
        {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 2},
    ),
    "max pools": (apply_max_pools, list, {"MAX_POOL_2D": 3, "PADV2": 1}),
    "average pools": (apply_average_pools, list, {"AVERAGE_POOL_2D": 3}),
    "adaptive pools": (
        lambda _, x: functional.adaptive_max_pool2d(functional.adaptive_avg_pool2d(x, (5, 4)), (3, 1)),
        list,
        {"CONCATENATION": 2},
    ),
    "max reductions": (
        lambda _, x: x * x.max(1, keepdim=True)[0] + x.amax((2, 3), keepdim=True),
        list,
        {"MAX_POOL_2D": 3},
    ),
    "squeeze-and-excitation": (
        apply_squeeze_excitation,
        lambda: [nn.Conv2d(8, 2, 1), nn.Conv2d(2, 8, 1)],
        {"MEAN": 1, "MUL": 1},
    ),
    "residual block": (
        apply_residual_block,
        lambda: [nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)],
        {"ADD": 1, "RELU": 0},
    ),
    "constant operands": (
        lambda network, x: (2 - x / 3).relu() * network.channel_scales.exp() - network.position_embedding,
        list,
        {"SUB": 1, "MUL": 0},
    ),
    "decomposed activations": (
        apply_decomposed_activations,
        lambda: [nn.Conv2d(8, 4, 3, padding=1)],
        {"LOGISTIC": 1, "MUL": 1, "HARD_SWISH": 1},
    ),
    "lookup tables": (
        apply_layers,
        lambda: [nn.Mish(), nn.Conv2d(8, 8, 1), nn.GELU("tanh"), nn.MaxPool2d(2), nn.PReLU(8)],
        {"GATHER": 2},
    ),
    "chunk and split": (
        lambda _, x: torch.cat([*x.chunk(3, 1)[::-1], x.split([2, 6], 1)[0].sigmoid()], 1)[:, :, ::2, 1:],
        list,
        {"CONCATENATION": 1, "STRIDED_SLICE": 1},
    ),
    "channel shuffle": (apply_layers, lambda: [nn.ReLU(), nn.ChannelShuffle(2), nn.Conv2d(8, 4, 3)], {"TRANSPOSE": 1}),
    "pad and view": (lambda _, x: functional.pad(x, (1, 0, 0, 2)).relu().view(len(x), -1), list, {"PAD": 1}),
    "conv1d and softmax over channels": (
        lambda network, x: x * apply_layers(network, x.mean((2, 3))[:, None]).view(len(x), 8, 1, 1).softmax(1),
        lambda: [nn.Conv1d(1, 1, 3, padding=1)],
        {"SOFTMAX": 1},
    ),
    "multi-head attention": (
        apply_self_attention,
        lambda: [nn.MultiheadAttention(8, 2, batch_first=True)],
        {"SOFTMAX": 1, "TRANSPOSE": 4},
    ),
}
