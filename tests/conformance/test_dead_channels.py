"""Removing channels that cannot affect the outputs saves multiplications, and keeps the outputs bit-exact with TFLM."""

import numpy as np
import pytest

from firmware_gen.compiler.passes import optimize_graph
from firmware_gen.model.model import Model
from firmware_gen.tflite.graph import RELU, SAME, VALID, make_activation, make_constant
from firmware_gen.tflite.writer import write_tflite
from tests.support.conformance import assert_host_engine_matches_tflm
from tests.support.paths import SHARED_DIRECTORY, requires_shared_data
from tests.support.random_graphs import RandomGraphBuilder, build_deep_model, generate_test_inputs

DENSE_KINDS = ("CONV_2D", "FULLY_CONNECTED")


def count_multiplications(graph):
    layers = (operator for operator in graph.operators if operator.kind in (*DENSE_KINDS, "DEPTHWISE_CONV_2D"))
    return sum(layer.output.size // layer.output.shape[-1] * layer.inputs[1].size for layer in layers)


def prune_weights(graph, seed):
    """Return a model in which each dense layer ignores its odd input channels, and 25% of its filters are zero."""
    random = np.random.default_rng(seed)
    for layer in (operator for operator in graph.operators if operator.kind in DENSE_KINDS):
        weights = layer.inputs[1].data = layer.inputs[1].data.copy()
        weights[..., 1::2] = 0
        weights[random.random(len(weights)) < 0.25] = 0
    return Model(write_tflite(graph))


def build_channelwise_model(seed):
    """Return a model that has each kind of channel-wise operator between two linear layers."""
    builder, image = RandomGraphBuilder(seed, extreme=False), make_activation("image", (1, 9, 8, 3), 0.05, 3)

    def add_projection(x, channel_count=48):
        return builder.add_rescale(builder.add_linear(x, channel_count))

    def add_concatenation(x):
        qparams = float(x.scale), x.zero_point
        other = builder.add_operator("QUANTIZE", [add_projection(image, 32)], (*x.shape[:3], 32), qparams)
        return builder.add_operator("CONCATENATION", [x, other], (*x.shape[:3], 80), axis=-1)

    def add_flatten(x):
        return builder.add_reshape(x, (1, 1, 1, x.size))

    random_generators = [builder.add_depthwise, builder.add_pool, builder.add_silu]
    random_generators += [builder.add_binary, builder.add_reduction, builder.add_convolution]
    generators = *random_generators, *random_generators, add_concatenation, add_flatten
    outputs = [add_projection(add_layer(add_projection(image)), 5) for add_layer in generators]
    return builder.build_model(image, outputs)


@pytest.mark.parametrize(
    ("build_model", "seed"), [(build_channelwise_model, 0), (build_channelwise_model, 1), (build_deep_model, 2)]
)
def test_pruned_graph_needs_fewer_multiplications_and_matches_tflm(build_model, seed):
    model = prune_weights(build_model(seed).graph, seed)
    assert count_multiplications(optimize_graph(model.graph, fuse=True)) < count_multiplications(model.graph)
    assert_host_engine_matches_tflm(model, generate_test_inputs(model, 2))


@pytest.mark.parametrize(("padding", "bias", "expected_channels"), [(VALID, 900, 1), (SAME, 900, 4), (SAME, -9000, 1)])
def test_constant_channel_is_kept_only_if_it_differs_from_the_padding(padding, bias, expected_channels):
    builder, image = RandomGraphBuilder(0, extreme=False), make_activation("image", (1, 5, 5, 1), 0.05, 0)

    def add_convolution(x, weights, biases, output_size, **options):
        inputs = [
            x,
            make_constant("weights", np.int8(weights), [0.02]),
            make_constant("bias", np.int32(biases), [1e-3]),
        ]
        shape = 1, output_size, output_size, len(biases)
        return builder.add_operator("CONV_2D", inputs, shape, (0.05, -100), strideH=1, strideW=1, **options)

    # Channels 1 to 3 are constant. If `bias` is positive, their weights are zero. If it is negative, their weights are
    # nonzero, but the ReLU always outputs 0, which equals the padding value.
    weights = np.reshape([50, *[9 if bias < 0 else 0] * 3], (4, 1, 1, 1))
    hidden = add_convolution(image, weights, [0, bias, bias, bias], 5, fusedActivationFunction=RELU)
    output = add_convolution(hidden, np.full((2, 3, 3, 4), 5), [0, 70], 5 if padding == SAME else 3, padding=padding)
    model = builder.build_model(image, [output])
    assert optimize_graph(model.graph, fuse=True, channel_multiple=1).operators[0].output.shape[3] == expected_channels
    assert_host_engine_matches_tflm(model, generate_test_inputs(model, 2))


@requires_shared_data
def test_half_of_the_multiplications_of_the_visual_wake_words_model_are_removed():
    graph = Model.load(SHARED_DIRECTORY / "models/vww_96_int8.tflite").graph
    assert count_multiplications(optimize_graph(graph, fuse=True)) < 0.51 * count_multiplications(graph)
