"""Valid .tflite files round-trip, and unsupported or corrupt ones are rejected with an error that says why."""

import contextlib
import json

import numpy as np
import pytest

from firmware_gen.compiler.isa import INSTRUCTION_SETS
from firmware_gen.compiler.planning.plan import compile_model
from firmware_gen.model.model import Model
from firmware_gen.tflite.graph import Graph, Operator, Tensor
from firmware_gen.tflite.writer import write_tflite
from firmware_gen.utils.errors import InputError, UnsupportedModelError
from tests.support.paths import SHARED_DIRECTORY, requires_shared_data
from tests.support.small_models import build_small_graph, build_small_model

BIT_FLIP_COUNT = 600


def test_file_round_trips_byte_for_byte():
    model = build_small_model(labels=("red", "green", "blue", "gray"))
    assert write_tflite(model.graph) == model.content
    assert model.labels == ["red", "green", "blue", "gray"]


def test_constants_are_16_byte_aligned_in_file():
    model = build_small_model()
    constants = [tensor for tensor in model.graph.list_tensors() if tensor.data is not None and not tensor.is_int4]
    assert {model.content.index(tensor.data.tobytes()) % 16 for tensor in constants if tensor.nbytes > 15} == {0}


def test_error_names_the_unsupported_operator():
    graph = build_small_graph()
    graph.operators[1].kind = "CUMSUM"
    with pytest.raises(UnsupportedModelError, match="CUMSUM"):
        Model(write_tflite(graph))


@requires_shared_data
def test_error_names_the_unsupported_lstm_operator():
    with pytest.raises(UnsupportedModelError, match="UNIDIRECTIONAL_SEQUENCE_LSTM"):
        Model.load(SHARED_DIRECTORY / "models/trained_lstm_int8.tflite")


def test_float_model_is_rejected():
    input_tensor, output_tensor = (Tensor(name, (1, 4), np.dtype(np.float32)) for name in "ab")
    graph = Graph(input_tensor, [output_tensor], [Operator("LOGISTIC", [input_tensor], [output_tensor])])
    with pytest.raises(UnsupportedModelError, match="float model"):
        Model(write_tflite(graph))


@pytest.mark.parametrize("content", [b"", b"\x89PNG\r\n\x1a\n" + bytes(100)])
def test_other_file_type_is_rejected(content):
    with pytest.raises(InputError, match="not a TFLite file"):
        Model(content)


def test_truncated_file_is_rejected():
    content = build_small_model().content
    for length in range(8, len(content) - 16, 37):
        with pytest.raises(InputError, match="truncated or corrupt"):
            Model(content[:length])


def test_inconsistent_shapes_are_rejected():
    graph = build_small_graph()
    graph.operators[0].options["strideH"] += 4
    with pytest.raises(InputError, match=r"CONV_2D.*produces shape"):
        Model(write_tflite(graph))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_file_with_flipped_bit_compiles_or_raises_input_error():
    content, generator, compiled_count = build_small_model(shape=(1, 4, 4, 1)).content, np.random.default_rng(0), 0
    for _ in range(BIT_FLIP_COUNT):
        corrupt_content = bytearray(content)
        corrupt_content[generator.integers(len(content))] ^= 1 << generator.integers(8)
        with contextlib.suppress(InputError):
            compiled_count += bool(compile_model(Model(bytes(corrupt_content)), INSTRUCTION_SETS["dsp"]).calls)
    assert 0 < compiled_count < BIT_FLIP_COUNT


def test_metadata_of_newer_format_is_rejected():
    graph = build_small_model().graph
    graph.metadata["qat"] = json.dumps(json.loads(graph.metadata["qat"]) | {"format": 99}).encode()
    with pytest.raises(InputError, match="format 99"):
        Model(write_tflite(graph))
