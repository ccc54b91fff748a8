"""An ONNX graph as a PyTorch module.

An ONNX value that depends on the image is a PyTorch tensor. Constants and shapes are NumPy arrays.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from qat.layers import BATCH_NORM_LAYERS, WEIGHT_LAYERS, FoldableBatchNorm
from qat.models.from_onnx.attributes import NodeAttributes
from qat.models.from_onnx.fusion import fuse_layer_norms
from qat.models.from_onnx.graph import (
    STANDARD_DOMAINS,
    describe_node,
    get_attributes,
    get_dependencies,
    get_initializers,
    get_opsets,
    select_required_nodes,
)
from qat.models.from_onnx.layers import LAYER_BUILDERS
from qat.models.from_onnx.operations import Operation, build_array_operation, call_operator, report_node_failure
from qat.models.from_onnx.operators import MULTI_INPUT_OPERATORS, OPERATORS, SHAPE_OPERATORS


class OnnxNetwork(nn.Module):
    """Computes the value `output_name` from the value `input_name`. Raises NodeError for a node that it cannot run.

    `image` and `logits` hold the names of the input and output values. `steps` holds the operations in execution order.

    Layer names are checkpoint keys. If a layer's name collides with an attribute of this module, `len(self.steps)` is
    appended to the name. Adding or renaming an attribute or a method can therefore change the keys.
    """

    def __init__(self, model: onnx.ModelProto, input_name: str, output_name: str, export_batch_size: int = 1) -> None:
        super().__init__()
        self.image, self.logits, self.constants = input_name, output_name, get_initializers(model.graph)
        self.steps: list[Operation] = []
        opsets = get_opsets(model)
        nodes = self._fold_constants(select_required_nodes(model.graph.node, [output_name]), opsets)
        nodes = select_required_nodes(fuse_layer_norms(nodes, self.constants), [output_name])
        used_names = {output_name}.union(*map(get_dependencies, nodes))
        tensor_names = {input_name}
        for node in nodes:
            with report_node_failure(describe_node(node)):
                if tensor_names.isdisjoint(get_dependencies(node)):
                    self.steps.append(build_array_operation(node, opsets))
                    continue
                attributes = NodeAttributes(get_attributes(node), opsets[""], export_batch_size, len(node.output))
                if not (self._fold_bias(node, nodes) or self._add_layer(node, attributes)):
                    self._add_function(node, attributes, tensor_names)
                if node.op_type != "Split" and used_names.intersection(node.output[1:]):
                    raise NotImplementedError("only its first output is supported")
                tensor_names.update(() if node.op_type in SHAPE_OPERATORS else node.output)
        self._insert_batch_norms()
        input_names = {output_name}.union(*(operation.inputs for operation in self.steps))
        self.constants = {name: value for name, value in self.constants.items() if name in input_names}

    def forward(self, images: Tensor) -> Tensor:
        values: dict[str, Any] = {}
        for _ in self.run_operations(images, values):
            pass
        logits: Tensor = values[self.logits].reshape(len(images), -1)
        return logits

    def run_operations(self, images: Tensor, values: dict[str, Any]) -> Iterator[Operation]:
        """Run each operation, store its outputs in `values`, and yield it.

        With more than one image, each tensor has the shape [image count, *s], where s is the tensor's shape in the
        ONNX graph for one image.
        """
        is_batch = len(images) > 1
        values.update({"": None, **self.constants, self.image: images[:, None] if is_batch else images})
        for operation in self.steps:
            function = self.get_submodule(operation.target) if isinstance(operation.target, str) else operation.target
            arguments = [values[name] for name in operation.inputs]
            with report_node_failure(operation.description):
                results = call_operator(operation.op_type, function, arguments, is_batch)
            values.update(
                zip(operation.outputs, results if isinstance(results, list | tuple) else [results], strict=False)
            )
            yield operation

    def remove_class_constants(self, class_count: int) -> None:
        """Remove any arithmetic on the logits that uses per-class constants, so that the classifier can be resized.

        For example, TensorFlow's exporter writes a BatchNorm on the logits as a Mul and an Add with such constants.
        """
        for index, operation in reversed(list(enumerate(self.steps))):
            if isinstance(operation.target, str) and isinstance(self.get_submodule(operation.target), WEIGHT_LAYERS):
                return
            operands = [name for name in operation.inputs if name not in self.constants]
            sizes = [self.constants[name].size for name in operation.inputs if name in self.constants]
            if operation.op_type in ("Add", "Sub", "Mul", "Div") and sizes == [class_count]:
                self.steps[index] = replace(operation, op_type="Identity", inputs=tuple(operands), target=lambda x: x)

    def _fold_constants(self, nodes: list[onnx.NodeProto], opsets: dict[str, int]) -> list[onnx.NodeProto]:
        """Evaluate the nodes that read only constants, and return the others."""
        remaining_nodes = []
        for node in nodes:
            if any(name not in self.constants for name in get_dependencies(node)):
                remaining_nodes.append(node)
                continue
            with report_node_failure(describe_node(node)):
                operation = build_array_operation(node, opsets)
                assert callable(operation.target)
                results = operation.target(*(self.constants[name] for name in operation.inputs))
                self.constants.update(zip(operation.outputs, results, strict=True))
        return remaining_nodes

    def _add_layer(self, node: onnx.NodeProto, attributes: NodeAttributes) -> bool:
        """Add `node` as a trainable layer if it has constant weights, and return whether it was added."""
        has_constant_weights = all(name in self.constants for name in filter(None, node.input[1:]))
        if not (node.op_type in LAYER_BUILDERS and node.domain in STANDARD_DOMAINS and has_constant_weights):
            return False
        layer = LAYER_BUILDERS[node.op_type](attributes, *map(self.constants.get, node.input[1:]))
        if layer is None:
            return False
        # The layer's name is also the name of its output tensor in the .tflite file and in the generated C.
        name = re.sub(r"\W+", "_", node.name or node.op_type, flags=re.ASCII).strip("_")
        while not name or hasattr(self, name):
            name = f"{name}_{len(self.steps)}"
        self.add_module(name, layer)
        # From opset 29, Gemm keeps the rank of a vector, as MatMul does.
        op_type = "MatMul" if node.op_type == "Gemm" and attributes.opset >= 29 else node.op_type
        self.steps.append(Operation(op_type, describe_node(node), (node.input[0],), tuple(node.output), name))
        return True

    def _add_function(self, node: onnx.NodeProto, attributes: NodeAttributes, tensor_names: set[str]) -> None:
        """Add `node` as an operation without weights. `tensor_names` are the values that depend on the image."""
        if node.domain not in STANDARD_DOMAINS:
            raise NotImplementedError(f"it is in the custom domain {node.domain!r}")
        if node.op_type not in OPERATORS:
            is_layer = node.op_type in LAYER_BUILDERS
            raise NotImplementedError("its weights must be constants" if is_layer else "it has no int8 lowering")
        if node.op_type not in MULTI_INPUT_OPERATORS and tensor_names.intersection(node.input[1:]):
            raise NotImplementedError("only its first input may depend on the image")
        function = OPERATORS[node.op_type](attributes)
        self.steps.append(Operation(node.op_type, describe_node(node), tuple(node.input), tuple(node.output), function))

    def _fold_bias(self, node: onnx.NodeProto, nodes: list[onnx.NodeProto]) -> bool:
        """If `node` adds per-channel constants to a layer's output, fold them into the layer's bias and return True.

        Many exporters write a bias as a separate Add. A folded bias can be trained, and resized with the classifier.
        """
        if node.op_type != "Add":
            return False
        layer_output, bias = node.input if node.input[1] in self.constants else node.input[::-1]
        producer = next((operation for operation in self.steps if layer_output in operation.outputs), None)
        if not (bias in self.constants and producer and isinstance(producer.target, str)):
            return False
        layer, values = self.get_submodule(producer.target), self.constants[bias]
        if not isinstance(layer, WEIGHT_LAYERS) or sum(layer_output in consumer.input for consumer in nodes) > 1:
            return False
        channel_shape = len(layer.weight), *[1] * (layer.weight.ndim - 2)
        if values.shape not in (channel_shape, (1, *channel_shape)):
            return False
        existing_bias = 0 if layer.bias is None else layer.bias.detach()
        layer.bias = nn.Parameter(torch.tensor(values, dtype=torch.float32).flatten() + existing_bias)
        self.steps[self.steps.index(producer)] = replace(producer, outputs=tuple(node.output))
        return True

    def _insert_batch_norms(self) -> None:
        """Add a `FoldableBatchNorm` after each convolution that has no BatchNorm, except the last layer."""
        layers = {name: layer for name, layer in self.named_children() if isinstance(layer, WEIGHT_LAYERS)}
        for name, layer in list(layers.items())[:-1]:
            index, operation = next(
                (index, operation) for index, operation in enumerate(self.steps) if operation.target == name
            )
            targets = [consumer.target for consumer in self.steps if operation.outputs[0] in consumer.inputs]
            has_norm = any(
                isinstance(target, str) and isinstance(getattr(self, target), BATCH_NORM_LAYERS) for target in targets
            )
            if isinstance(layer, nn.Conv2d) and not has_norm:
                self.add_module(f"{name}__norm", FoldableBatchNorm(layer.out_channels))
                self.steps.insert(index + 1, replace(operation, inputs=operation.outputs, target=f"{name}__norm"))
