import pytest

from firmware_gen.model.model import Model
from firmware_gen.tflite.graph import make_activation, make_int32_constant
from firmware_gen.tflite.writer import write_tflite
from firmware_gen.utils.errors import UnsupportedModelError
from tests.support.random_graphs import INT32, RandomGraphBuilder
from tests.support.small_models import build_small_graph


@pytest.mark.parametrize(
    ("kind", "expected_hint"),
    [
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", "Recurrent layers"),
        ("READ_VARIABLE", "Stateful layers"),
        ("RFFT2D", "Audio front ends"),
        ("FLOOR_DIV", "without its post-processing"),
        ("CUMSUM", "Replace that layer"),
    ],
)
def test_error_names_the_unsupported_operator_and_gives_a_hint(kind, expected_hint):
    graph = build_small_graph()
    graph.operators[1].kind = kind
    with pytest.raises(UnsupportedModelError, match=f"{kind}.*{expected_hint}"):
        Model(write_tflite(graph))


def test_tile_with_computed_multiples_is_rejected():
    builder, image = RandomGraphBuilder(0, extreme=False), make_activation("image", (1, 4, 1), 0.05, 9)
    inputs = [builder.add_reshape(image, (4, 1)), make_int32_constant("axis", 1)]
    multiples = builder.add_int32_operator("ARG_MAX", inputs, (4,), outputType=INT32)
    tiled = builder.add_operator("TILE", [image, multiples], (1, 4, 2))
    with pytest.raises(UnsupportedModelError, match="TILE"):
        builder.build_model(image, [tiled])
