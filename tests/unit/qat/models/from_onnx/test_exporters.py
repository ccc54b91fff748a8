"""Tests the import of ONNX files written by the exporters of PyTorch, TensorFlow and this project."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from firmware_gen.utils.errors import InputError
from qat import api
from qat.models import build_network
from qat.runs.recipe import Recipe
from tests.support.export_checks import (
    assert_same_function,
    count_operators,
    export_and_verify,
    make_random_images,
    quantize_network,
)
from tests.support.operator_cases import OPERATOR_CASES
from tests.support.operator_networks import SIZE, build_operator_network
from tests.support.oracle import run_onnx
from tests.support.training import export_onnx_file

CASES_WITHOUT_ONNX_SUPPORT = {"adaptive pools", "channel shuffle", "multi-head attention"}
# The other cases are exported with opset 17.
OPSET_11_CASES = {
    "convolutions",
    "max pools",
    "average pools",
    "constant operands",
    "decomposed activations",
    "chunk and split",
}


def write_onnx_graph(path, nodes, input_shape, **constants):
    """Write a graph from the input "image" to the output "scores", and return `path` as a string."""
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, input_shape)
    scores = helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, ["n", "m"])
    initializers = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    graph = helper.make_graph(nodes, "test", [image], [scores], initializers)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=9), path)
    return str(path)


@pytest.mark.parametrize("case", sorted(set(OPERATOR_CASES) - CASES_WITHOUT_ONNX_SUPPORT))
def test_pytorch_export_matches_its_module_at_another_batch_size(case, tmp_path):
    forward, create_layers, _ = OPERATOR_CASES[case]
    module = build_operator_network(forward, *create_layers())
    path = export_onnx_file(module.network, tmp_path / "net.onnx", SIZE, 11 if case in OPSET_11_CASES else 17)
    network, images = build_network(Recipe(model=path, size=SIZE), 5).eval(), make_random_images(SIZE)
    assert torch.allclose(network(images), module(images), atol=1e-4)
    assert_same_function(quantize_network(network, SIZE), module, images)


def test_float_onnx_written_by_training_can_be_imported(trained_run):
    path, images = trained_run / "float.onnx", make_random_images(32)
    network = build_network(Recipe(model=str(path), size=32), 10).eval()
    expected = np.concatenate([run_onnx(path, image[None].numpy()) for image in images])
    assert np.allclose(network(images).detach(), expected, atol=1e-3)
    assert_same_function(quantize_network(network, 32), network, images)


def test_tensorflow_style_graph_is_imported(tmp_path):
    """The graph has an NHWC input, asymmetric padding, a separate bias addition and a final softmax."""
    rng, make_node = np.random.default_rng(0), helper.make_node
    shapes = {"filters": (4, 3, 3, 3), "matrix": (16, 5), "bias": (5,)}
    constants = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    nodes = [
        make_node("Transpose", ["image"], ["nchw"], perm=[0, 3, 1, 2]),
        make_node("Conv", ["nchw", "filters"], ["convolved"], strides=[2, 2], auto_pad="SAME_UPPER"),
        make_node("MaxPool", ["convolved"], ["pooled"], kernel_shape=[3, 3], strides=[2, 2], pads=[0, 0, 1, 1]),
        make_node("Transpose", ["pooled"], ["nhwc"], perm=[0, 2, 3, 1]),
        make_node("Reshape", ["nhwc", "flat_shape"], ["features"]),
        make_node("MatMul", ["features", "matrix"], ["product"]),
        make_node("Add", ["product", "bias"], ["logits"]),
        make_node("Softmax", ["logits"], ["scores"]),
    ]
    path = write_onnx_graph(tmp_path / "net.onnx", nodes, ("n", 8, 8, 3), flat_shape=np.array([-1, 16]), **constants)
    recipe, images = Recipe(model=path, size=8, normalize="0:1"), make_random_images(8)
    network = build_network(recipe, 5).eval()
    expected = run_onnx(path, ((images * 128 + 128) / 255).numpy())
    assert np.allclose(network(images).softmax(1).detach(), expected, atol=1e-5)
    assert count_operators(export_and_verify(network, 8))["TRANSPOSE"] == 0
    assert build_network(recipe, 2)(images).shape == (4, 2)


@pytest.mark.parametrize(
    ("operator", "input_shape", "message"),
    [
        ("Sqrt", (1, 3, 8, 8), "its Sqrt 'odd' cannot be used"),
        ("Relu", (1, 2, 8, 8), "must take a float32 RGB or grayscale image"),
        ("DynamicQuantizeLinear", (1, 3, 8, 8), "already quantized"),
    ],
)
def test_unsupported_file_is_rejected_before_the_run_directory_is_created(operator, input_shape, message, tmp_path):
    outputs = ["scores", "scale", "zero_point"] if "Quantize" in operator else ["scores"]
    path = write_onnx_graph(tmp_path / "net.onnx", [helper.make_node(operator, ["image"], outputs, "odd")], input_shape)
    with pytest.raises(InputError, match=message):
        api.train(model=path, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
