"""Builds a one-operator classifier that predicts the brightest color channel, its float model, and a dataset."""

import numpy as np
import onnx
from PIL import Image

from firmware_gen.tflite.graph import Graph, Operator, make_activation, make_int32_constant
from firmware_gen.tflite.writer import write_tflite

COLOR_LABELS = ["red", "green", "blue"]


def build_color_tflite(metadata=None, shape=(1, 6, 4, 3)):
    """Return a .tflite whose scores are the channel means. Like a third-party model, it has no class names."""
    image, means = make_activation("image", shape, 1 / 255, -128), make_activation("means", (1, 3), 1 / 255, -128)
    operator = Operator("MEAN", [image, make_int32_constant("axes", [1, 2])], [means])
    return write_tflite(Graph(image, [means], [operator], metadata or {}))


def write_color_onnx(path, weights, shape=("batch", 3, 6, 4), spatial_axes=(2, 3)):
    """Write a float model that multiplies the channel means by the matrix `weights`, and return `path`.

    By default it resembles a PyTorch export: channels first, with the weights in a second file.
    """
    nodes = [
        onnx.helper.make_node("ReduceMean", ["x"], ["means"], axes=spatial_axes, keepdims=0),
        onnx.helper.make_node("MatMul", ["means", "weights"], ["y"]),
    ]
    input_info = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
    output_info = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    initializer = onnx.numpy_helper.from_array(np.float32(weights), "weights")
    graph = onnx.helper.make_graph(nodes, "net", [input_info], [output_info], [initializer])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 13)], ir_version=8)
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, location=f"{path.name}.data")
    return path


def write_color_images(root, count=8):
    """Write `count` solid-color images per class under `root`, named 120.png, 130.png and so on. Return `root`."""
    for channel, label in enumerate(COLOR_LABELS):
        (root / label).mkdir(parents=True)
        for level in range(120, 120 + 10 * count, 10):
            color = tuple(level if index == channel else 60 for index in range(3))
            Image.new("RGB", (8, 8), color).save(root / label / f"{level}.png")
    return root
