"""A tiny image classifier with random weights, for tests that need a model that compiles quickly."""

from firmware_gen.model.model import Model
from firmware_gen.tflite.graph import NO_ACTIVATION, Graph, make_activation
from firmware_gen.tflite.metadata import ModelMetadata, write_metadata
from firmware_gen.tflite.writer import write_tflite
from tests.support.random_graphs import RandomGraphBuilder


def build_small_graph(seed=0, shape=(1, 12, 10, 3), class_count=4):
    """Return a graph of a 3x3 convolution, a SiLU and a linear layer, for an input of `shape`."""
    builder, image = RandomGraphBuilder(seed, extreme=False), make_activation("image", shape, 1 / 128, 0)
    features = builder.add_silu(builder.add_convolution(image, (3, 3)))
    flattened = builder.add_reshape(features, (1, features.size))
    logits = builder.add_weighted_operator(
        "FULLY_CONNECTED", flattened, (class_count, flattened.size), (1, class_count), 0
    )
    builder.operators[-1].options["fusedActivationFunction"] = NO_ACTIVATION
    return Graph(image, [logits], builder.operators)


def build_small_model(seed=0, shape=(1, 12, 10, 3), labels=("red", "green", "blue", "grey"), **metadata):
    """Return the `Model` of `build_small_graph`, with `labels` and the other fields of `metadata`."""
    graph = build_small_graph(seed, shape, len(labels))
    write_metadata(graph, ModelMetadata(list(labels), **metadata))
    return Model(write_tflite(graph))
