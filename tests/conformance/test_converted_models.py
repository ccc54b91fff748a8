"""Checks bit-exactness with TFLM on graph patterns that TensorFlow's converter produces, such as a dynamic batch."""

import re

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from firmware_gen.backends.native.host_engine import HostEngine
from firmware_gen.backends.tflm.arena import estimate_tflm_arena_bytes
from firmware_gen.compiler.isa import INSTRUCTION_SETS
from firmware_gen.compiler.planning.plan import compile_model
from firmware_gen.model.model import Model
from firmware_gen.reference.interpreter import run_graph
from firmware_gen.tflite.graph import SAME, VALID, Graph, Operator, Tensor, make_activation, make_int32_constant
from firmware_gen.tflite.writer import write_tflite
from firmware_gen.utils.errors import UnsupportedModelError
from tests.support.firmware import build_firmware, skip_compilation
from tests.support.oracle import run_tflm_reference
from tests.support.paths import SHARED_DIRECTORY, requires_shared_data
from tests.support.random_graphs import INT32, RandomGraphBuilder, generate_test_inputs

CONVERTED_DIRECTORY = SHARED_DIRECTORY / "models/converted"
EXPECTED_ERRORS = {"layer_norm": "SQUARE.*batch normalization", "int16_activations": "16-bit activations.*full int8"}


def assert_all_engines_agree(model, oracle_content=None):
    """Check that the native engine (the generated C), the reference interpreter and TFLM give the same outputs.

    TFLM runs twice: on `model.tflm_content`, which is the graph after this tool's folding passes, and on the .tflite
    bytes `oracle_content`. The default for `oracle_content` is the model's original file.
    """
    engine, inputs = HostEngine(model), generate_test_inputs(model, 2)
    expected = run_tflm_reference(model, inputs, estimate_tflm_arena_bytes(model.graph), model.tflm_content)
    assert [engine.run(values) for values in inputs] == expected
    assert [run_graph(model.graph, values) for values in inputs] == expected
    assert run_tflm_reference(model, inputs, content=oracle_content) == expected


@requires_shared_data
@pytest.mark.parametrize("path", sorted(CONVERTED_DIRECTORY.glob("*.tflite")), ids=lambda path: path.stem)
def test_converted_file_matches_tflm_or_is_rejected_with_a_hint(path):
    if path.stem in EXPECTED_ERRORS:
        with pytest.raises(UnsupportedModelError, match=EXPECTED_ERRORS[path.stem]):
            Model.load(path)
        return
    model = Model.load(path)
    # TFLM computes only a quarter of the output of the original dilated_default_batch.tflite. This test therefore
    # gives TFLM the folded graph, and the next test checks the original file with LiteRT.
    assert_all_engines_agree(model, model.tflm_content if path.stem == "dilated_default_batch" else None)


@requires_shared_data
def test_folded_dilation_is_within_one_lsb_of_litert_on_the_original_file():
    model = Model.load(CONVERTED_DIRECTORY / "dilated_default_batch.tflite")
    litert = Interpreter(model_content=model.content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    litert.allocate_tensors()
    values = generate_test_inputs(model, 1)[0]
    litert.set_tensor(litert.get_input_details()[0]["index"], values)
    litert.invoke()
    expected = litert.get_tensor(litert.get_output_details()[0]["index"]).ravel()
    # LiteRT rounds once when it requantizes, and TFLM rounds twice.
    assert np.abs(np.frombuffer(run_graph(model.graph, values), np.int8) - expected.astype(int)).max() <= 1


def test_space_to_batch_around_a_convolution_is_folded_into_its_dilation():
    builder, image = RandomGraphBuilder(0, extreme=False), make_activation("image", (1, 7, 8, 3), 0.05, 9)
    block_shape = make_int32_constant("block_shape", [2, 3])
    paddings, crops = make_int32_constant("paddings", [[2, 3], [3, 4]]), make_int32_constant("crops", [[0, 1], [0, 1]])
    batched = builder.add_operator("SPACE_TO_BATCH_ND", [image, block_shape, paddings], (1, 6, 5, 3))
    convolved = builder.add_weighted_operator(
        "CONV_2D", batched, (4, 3, 3, 3), (1, 4, 3, 4), 0, padding=VALID, strideH=1, strideW=1
    )
    output = builder.add_operator("BATCH_TO_SPACE_ND", [convolved, block_shape, crops], (1, 7, 8, 4))
    convolution = builder.operators[1]
    options = convolution.options | {"padding": SAME, "dilationHFactor": 2, "dilationWFactor": 3}
    dilated = Operator("CONV_2D", [image, *convolution.inputs[1:]], [output], options)
    assert_all_engines_agree(builder.build_model(image, [output]), write_tflite(Graph(image, [output], [dilated])))
    with pytest.raises(UnsupportedModelError, match=r"SPACE_TO_BATCH_ND.*batch size of 1"):
        builder.build_model(image, [convolved])


def test_upsampling_with_a_dynamic_batch_size_gets_static_shapes(tmp_path, monkeypatch):
    """Keras upsamples with a TILE and a RESHAPE to a computed shape. Later tensors store each dynamic size as 1."""
    builder, image = RandomGraphBuilder(1, extreme=False), make_activation("image", (1, 5, 4, 3), 0.05, 9)
    expanded = builder.add_operator("EXPAND_DIMS", [image, make_int32_constant("axis", 2)], (1, 5, 1, 4, 3))
    tiled = builder.add_operator("TILE", [expanded, make_int32_constant("multiples", [1, 1, 2, 1, 1])], (1, 5, 2, 4, 3))
    input_shape = builder.add_int32_operator("SHAPE", [image], (4,), outType=INT32)
    output_shape = builder.add_int32_operator("MUL", [input_shape, make_int32_constant("factors", [1, 2, 1, 1])], (4,))
    upsampled = builder.add_operator("RESHAPE", [tiled, output_shape], (1, 1, 4, 3))
    model = builder.build_model(image, [builder.add_operator("RELU", [upsampled], upsampled.shape)])
    values = generate_test_inputs(model, 1)[0]
    assert model.graph.outputs[0].shape == (1, 10, 4, 3)
    assert run_graph(model.graph, values) == values.repeat(2, 1).clip(min=9).tobytes()
    assert_all_engines_agree(model, model.tflm_content)

    skip_compilation(monkeypatch)
    directory = build_firmware(model, "host", tmp_path).folder
    assert (directory / "model.tflite").read_bytes() == model.content
    registered_operators = re.findall(r"resolver\.Add(\w+)", (directory / "tflm/model_tflm.cc").read_text())
    assert registered_operators == ["BroadcastTo", "ExpandDims", "Relu", "Reshape"]


@pytest.mark.parametrize("token_count", [2, 9])
def test_fully_connected_with_computed_weights_matches_tflm(token_count):
    builder, queries = RandomGraphBuilder(4, extreme=False), make_activation("queries", (1, token_count, 12), 0.05, 7)
    keys = builder.add_reshape(builder.add_operator("RELU", [queries], queries.shape, (0.04, -90)), (token_count, 12))
    scores = builder.add_operator("FULLY_CONNECTED", [queries, keys], (token_count, token_count), (0.5, -13))
    assert_all_engines_agree(builder.build_model(queries, [scores]))


def test_tile_before_a_mul_becomes_a_broadcast_without_a_copy_kernel():
    builder, image = RandomGraphBuilder(5, extreme=False), make_activation("image", (1, 6, 5, 8), 0.05, 7)
    means = builder.add_operator("MEAN", [image, make_int32_constant("axes", [1, 2])], (1, 1, 1, 8), keepDims=True)
    multiples = make_int32_constant("multiples", [1, 6, 5, 1])
    gate = builder.add_operator("TILE", [builder.add_logistic(means), multiples], image.shape)
    model = builder.build_model(image, [builder.add_operator("MUL", [gate, image], image.shape, (0.04, 0))])
    assert "copy" not in {layer.kernel for layer in compile_model(model, INSTRUCTION_SETS["portable"]).layers}
    assert_all_engines_agree(model, model.tflm_content)


def test_concatenation_beyond_the_tflm_input_limit_is_split():
    builder, image = RandomGraphBuilder(6, extreme=False), make_activation("image", (1, 3, 2, 2), 0.05, 7)
    inputs = [builder.add_operator("LEAKY_RELU", [image], image.shape, alpha=index / 23) for index in range(23)]
    output = builder.add_operator("CONCATENATION", inputs, (1, 3, 2, 46), axis=3)
    model = builder.build_model(image, [output])
    assert_all_engines_agree(model, model.tflm_content)
    values = generate_test_inputs(model, 1)[0]
    assert run_graph(model.graph, values) == run_graph(Graph(image, [output], builder.operators), values)


def test_float_data_movement_outside_the_quantized_region_matches_tflm():
    builder, image = RandomGraphBuilder(3, extreme=False), Tensor("image", (1, 3, 6, 5), np.dtype(np.float32))
    channels_last = builder.add_permutation(image, [0, 2, 3, 1])
    x = builder.add_convolution(builder.add_operator("QUANTIZE", [channels_last], channels_last.shape, (1 / 255, -128)))
    x = builder.add_operator("QUANTIZE", [x], x.shape, (float(x.scale), x.zero_point + 128), np.uint8)
    dequantized = Tensor("dequantized", x.shape, image.dtype)
    builder.operators.append(Operator("DEQUANTIZE", [x], [dequantized]))
    x = builder.add_operator("CONCATENATION", [dequantized, dequantized], (*x.shape[:3], 2 * x.shape[3]), axis=3)
    model = builder.build_model(image, [builder.add_reshape(x, (1, x.size))])
    assert model.takes_pixels
    assert_all_engines_agree(model)
