"""Builds small ONNX files, imports them as PyTorch networks, and compares those networks with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from qat.models import build_network
from qat.runs.recipe import Recipe
from tests.support.export_checks import make_random_images

SIZE, CLASS_COUNT = 16, 5


class GraphBuilder:
    """Builds an ONNX graph node by node. `output` is the name of the most recent node's output."""

    def __init__(self, shape=(1, 3, SIZE, SIZE), opset=18, dtype=np.float32):
        self.shape, self.opset, self.dtype = shape, opset, dtype
        self.nodes, self.initializers, self.output = [], [], "image"
        self.generator = np.random.default_rng(0)

    def add(self, op_type, *inputs, source=None, **attributes):
        """Append a node whose first input is `source`, or by default the output of the previous node.

        Each of the other `inputs` is the name of a value if it is a string, and otherwise a constant.
        """
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output = f"value_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, [source or self.output, *names], [output], **attributes))
        self.output = output
        return self

    def add_constant(self, value):
        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.initializers.append(numpy_helper.from_array(array, f"constant_{len(self.initializers)}"))
        return self.initializers[-1].name

    def make_weights(self, *shape):
        return self.generator.normal(0, 0.3, shape)

    def add_stem(self):
        return self.add("Conv", self.make_weights(8, 3, 3, 3), self.make_weights(8), pads=[1, 1, 1, 1])

    def add_classifier(self, feature_count=8, class_count=CLASS_COUNT):
        return self.add("Gemm", self.make_weights(feature_count, class_count), self.make_weights(class_count))

    def add_head(self, class_count=CLASS_COUNT):
        return self.add("Relu").add("GlobalAveragePool").add("Flatten").add_classifier(8, class_count)

    def build_model(self, input_dtype=np.float32, metadata=None):
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(input_dtype))
        image = helper.make_tensor_value_info("image", element_type, self.shape)
        output = helper.make_tensor_value_info(self.output, element_type, ["batch", "classes"])
        graph = helper.make_graph(self.nodes, "test", [image], [output], self.initializers)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)
        helper.set_model_props(model, metadata or {})
        return model

    def save(self, directory, **options):
        onnx.save(self.build_model(**options), directory / "net.onnx")
        return str(directory / "net.onnx")


def import_file(path, class_count=CLASS_COUNT, size=SIZE):
    return build_network(Recipe(model=path, size=size), class_count).eval()


def run_file(path, images):
    """Return ONNX Runtime's output for each NHWC image."""
    session = onnxruntime.InferenceSession(path)
    (image_input,) = session.get_inputs()
    batch_size = image_input.shape[0] if isinstance(image_input.shape[0], int) else 2
    inputs = images.numpy() if image_input.shape[3] == 3 else images.permute(0, 3, 1, 2).numpy()
    inputs = inputs.astype(np.float16 if "16" in image_input.type else np.float32)
    outputs = [session.run(None, {image_input.name: np.stack([image] * batch_size)})[0] for image in inputs]
    return torch.tensor(np.stack([output.reshape(batch_size, -1)[0] for output in outputs])).float()


def assert_matches_file(path, activation=lambda logits: logits, tolerance=1e-4, class_count=CLASS_COUNT):
    """Import `path`, compare its output with ONNX Runtime's on a batch and on one image, and return the network."""
    network, images = import_file(path, class_count), make_random_images(SIZE)
    expected = run_file(path, images)
    for count in (len(images), 1):
        torch.testing.assert_close(activation(network(images[:count])), expected[:count], atol=tolerance, rtol=0)
    return network
