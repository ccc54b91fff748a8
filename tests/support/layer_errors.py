"""Compares a simulation of a quantized network with the integer model, one layer at a time.

End to end, later layers amplify every rounding difference, so no tight bound holds. Here each simulated layer receives
the integer model's inputs, and its output must then be within 1 LSB of the integer model's.
"""

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from firmware_gen.reference.interpreter import compute_activations
from tests.support.oracle import run_onnx


def measure_brevitas_errors(network, model, input_values):
    """Return the maximum absolute error of each node of `network` against `model`, in LSBs, by node name."""
    activations = compute_activations(model.graph, input_values)
    expected = {tensor.name: _dequantize(tensor, array) for tensor, array in activations.items() if len(tensor.scales)}
    node_outputs, errors = {}, {}
    for node in network.nodes:
        simulated = node(*([node_outputs[source] for source in node.inputs] or [expected["image"]])).detach()
        simulated = node.output_quantizer(simulated) if node.is_quantized_by_consumer else simulated
        # The export merges consecutive reshapes, so the first of two has no tensor in the file. A layer that the
        # export reshapes into a 4-D feature map has its output under the name "NAME/map".
        exported = expected.get(node.name, expected.get(f"{node.name}/map"))
        node_outputs[node] = simulated if exported is None else exported.reshape(node.shape)
        if exported is not None:
            error = (simulated - node_outputs[node]) / node.output_quantizer.scale
            errors[node.name] = round(float(error.abs().max()))
    return errors


def measure_onnx_errors(content, model, input_values):
    """Return the maximum absolute error of each int8 tensor of the ONNX model `content` against `model`, in LSBs."""
    activations = compute_activations(model.graph, input_values)
    expected = {f"{tensor.name}/quantized": array for tensor, array in activations.items()}
    onnx_model = onnx.load_from_string(content)
    graph = onnx_model.graph
    names = [node.output[0] for node in graph.node if node.output[0] in expected]
    # Each layer reads the integer model's values as constants, and each layer's result becomes a graph output.
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in expected:
            graph.initializer.append(numpy_helper.from_array(expected[node.input[0]], f"{node.input[0]}/expected"))
            node.input[0] += "/expected"
    del graph.output[:]
    graph.output.extend(helper.make_tensor_value_info(name, onnx.TensorProto.INT8, None) for name in names)
    outputs = run_onnx(onnx_model.SerializeToString(), input_values.astype(np.float32) / 128, all_outputs=True)
    return {
        name: int(np.abs(actual.astype(int) - expected[name]).max())
        for name, actual in zip(names, outputs, strict=True)
    }


def assert_within_one_lsb(errors, min_layer_count):
    assert len(errors) >= min_layer_count
    assert {name: error for name, error in errors.items() if error > 1} == {}


def _dequantize(tensor, array):
    return torch.tensor((array.astype(np.float32) - tensor.zero_point) * tensor.scale)
