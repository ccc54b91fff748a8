"""Runs the `onnx` package's own test cases for every operator that the ONNX importer supports."""

import importlib
import itertools
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.backend.test.case import node as node_cases

from qat.models.from_onnx.fusion import STANDARDIZATION
from qat.models.from_onnx.layers import LAYER_BUILDERS
from qat.models.from_onnx.module import OnnxNetwork
from qat.models.from_onnx.operations import NodeError
from qat.models.from_onnx.operators import MULTI_INPUT_OPERATORS, OPERATORS
from qat.models.from_onnx.reference import ReferenceSession
from qat.models.from_onnx.source import ImageInput
from tests.support.onnx_models import GraphBuilder

# The operators whose module in `onnx.backend.test.case.node` is not named by the lowercase operator type.
MODULE_NAMES = {"BatchNormalization": "batch_normalization"}
# For each operator, the accepted rejection messages as `|`-separated substrings. A case that is not rejected
# must produce its expected output.
UNSUPPORTED_VARIANTS = {
    "Attention": "is not supported|only a 4-D query|only its first output",
    "AveragePool": "two axes, with no dilation",
    "BatchNormalization": "training mode",
    "Cast": "not float16, float32 or float64",
    "Dropout": "training mode|only its first output",
    "LayerNormalization": "over the batch axis",
    "Max": "scalar constant",
    "MaxPool": "two axes, with no dilation|only its first output",
    "Min": "scalar constant",
    "Pad": "only padding with zeros",
    "Pow": "must be a scalar",
    "Resize": "changes the size",
}
# All of ONNX's cases for these operators use unsupported variants. test_from_onnx.py covers the supported ones.
ALWAYS_REJECTED = ("Resize",)


def collect_cases(op_type):
    """Return the cases of one operator. ONNX's `collect_testcases` generates all operators' cases, which is slow."""
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{node_cases.__name__}.{MODULE_NAMES.get(op_type, op_type.lower())}")
    return [case for case in node_cases._NodeTestCases if [node.op_type for node in case.model.graph.node] == [op_type]]


def convert_to_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def run_case(case, input_index, output_index, image_count):
    """Run `case` on a batch of `image_count` images, and return output `output_index` for the first image.

    The node's input `input_index` serves as the image. Its other inputs become constants.
    """
    model, inputs = onnx.ModelProto(), list(map(convert_to_array, case.data_sets[0][0]))
    model.CopyFrom(case.model)
    names = [value.name for value in model.graph.input]
    constants = dict(zip(names, inputs, strict=True)) | {"zero": np.int64(0)}
    x = torch.tensor(constants.pop(names[input_index]))
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    model.graph.node.insert(0, helper.make_node("Gather", ["images", "zero"], [names[input_index]]))
    network, values = OnnxNetwork(model, "images", model.graph.output[output_index].name).eval(), {}
    list(network.run_operations(torch.stack([x, 1 - 2 * x][:image_count]), values))
    output = values[network.logits]
    return output.detach()[0 if image_count > 1 else ...].numpy() if isinstance(output, torch.Tensor) else output


@pytest.mark.parametrize("op_type", sorted({*OPERATORS, *LAYER_BUILDERS} - {STANDARDIZATION}))
def test_node_cases_match_or_are_rejected_with_their_cause(op_type):
    match_count, cases = 0, collect_cases(op_type)
    for case in cases:
        inputs, outputs = ([convert_to_array(value) for value in values] for values in case.data_sets[0])
        input_indices = range(len(inputs) if op_type in MULTI_INPUT_OPERATORS else 1)
        # Every LayerNormalization case also outputs the mean and inverse standard deviation, which are not checked.
        output_indices = range(1 if op_type == "LayerNormalization" else len(outputs))
        for input_index, output_index, image_count in itertools.product(input_indices, output_indices, (1, 2)):
            x, expected = inputs[input_index], outputs[output_index]
            # A value that depends on the image is always a non-empty float32 tensor.
            if getattr(x, "dtype", None) != np.float32 or not x.size:
                continue
            try:
                actual = run_case(case, input_index, output_index, image_count)
            except NodeError as error:
                assert isinstance(error.__cause__, NotImplementedError), f"{case.name}: {error}"
                assert any(cause in str(error) for cause in UNSUPPORTED_VARIANTS[op_type].split("|")), case.name
                continue
            assert actual.shape == expected.shape, case.name
            np.testing.assert_allclose(actual, expected.astype(actual.dtype), case.rtol, 1e-5, err_msg=case.name)
            match_count += 1
    assert cases and (match_count > 0) != (op_type in ALWAYS_REJECTED)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_pools_with_random_padding_match_onnx_runtime(op_type):
    generator = np.random.default_rng(0)
    for _ in range(150):
        kernel_size = generator.integers(1, 5, 2)
        attributes = {"kernel_shape": kernel_size.tolist(), "strides": generator.integers(1, 4, 2).tolist()}
        attributes |= {"pads": generator.integers(np.tile(kernel_size, 2)).tolist()}
        attributes |= {"ceil_mode": int(generator.integers(2))}
        if op_type == "AveragePool":
            attributes["count_include_pad"] = int(generator.integers(2))
        graph = GraphBuilder(opset=22).add(op_type, **attributes)
        model, image = graph.build_model(), generator.normal(size=(3, *generator.integers(4, 10, 2))).astype("f")
        image_input = ImageInput("image", onnx.TensorProto.FLOAT, True, None, None, None)
        expected = ReferenceSession(model, image_input, [graph.output]).compute_values(image, 1)[graph.output]
        actual = OnnxNetwork(model, "image", graph.output)(torch.tensor(image[None]))
        np.testing.assert_allclose(actual, expected.reshape(1, -1), atol=1e-5, err_msg=f"{image.shape} {attributes}")
