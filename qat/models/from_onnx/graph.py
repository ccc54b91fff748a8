"""Queries on the structure of an ONNX graph."""

import heapq
from collections.abc import Iterable, Sequence
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from firmware_gen.utils.arrays import Array

STANDARD_DOMAINS = ("", "ai.onnx")
# These change neither the values of their first input nor the order of those values.
VIEW_OPERATORS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
FINAL_ACTIVATIONS = ("Softmax", "LogSoftmax", "Sigmoid")
FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)


def describe_node(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name or node.output[0]!r}"


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def get_opsets(model: onnx.ModelProto) -> dict[str, int]:
    return {"" if opset.domain in STANDARD_DOMAINS else opset.domain: opset.version for opset in model.opset_import}


def get_initializers(graph: onnx.GraphProto) -> dict[str, Array]:
    return {tensor.name: widen_float16(numpy_helper.to_array(tensor)) for tensor in graph.initializer}


def widen_float16(values: Array) -> Array:
    return values.astype(np.float32) if values.dtype == np.float16 else values


def get_dependencies(node: onnx.NodeProto) -> list[str]:
    """Return the node's inputs, followed by the outer values that its subgraphs capture."""
    names = list(node.input)
    for subgraph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        local_names = _get_defined_names(subgraph)
        names += [name for inner in subgraph.node for name in get_dependencies(inner) if name not in local_names]
    return list(dict.fromkeys(filter(None, names)))


def _get_defined_names(graph: onnx.GraphProto) -> set[str]:
    outputs = {name for node in graph.node for name in node.output}
    return outputs | {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Sort the nodes topologically, in place. Raise ValueError for a cycle or an undefined value.

    A graph that is already sorted keeps its order. This matters because checkpoint keys depend on the node order.
    """
    nodes = list(graph.node)
    dependencies = [get_dependencies(node) for node in nodes]
    used_names = {value.name for value in graph.output}.union(*dependencies)
    if undefined_names := used_names - _get_defined_names(graph):
        raise ValueError(f"no node produces {min(undefined_names)!r}")
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    sorter = TopologicalSorter(
        {index: [producers[name] for name in names if name in producers] for index, names in enumerate(dependencies)}
    )
    sorter.prepare()
    ready_indices: list[int] = []
    sorted_nodes = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready_indices, index)
        sorter.done(index := heapq.heappop(ready_indices))
        sorted_nodes.append(nodes[index])
    del graph.node[:]
    graph.node.extend(sorted_nodes)


def select_required_nodes(nodes: Sequence[onnx.NodeProto], output_names: Iterable[str]) -> list[onnx.NodeProto]:
    """Return the nodes that `output_names` depend on. `nodes` must be sorted topologically."""
    required_names, required_nodes = set(output_names), []
    for node in reversed(nodes):
        if required_names.intersection(node.output):
            required_names.update(get_dependencies(node))
            required_nodes.append(node)
    return required_nodes[::-1]


def find_logits(graph: onnx.GraphProto) -> tuple[str, onnx.NodeProto | None]:
    """Return the name of the logits, and the final softmax or sigmoid node (None if the graph has neither).

    Trailing reshapes are skipped, because they may hard-code the class count. That count changes if the classifier
    layer is replaced.
    """
    producers = {name: node for node in graph.node for name in node.output}
    name, activation = graph.output[0].name, None
    while node := producers.get(name):
        if node.op_type in FINAL_ACTIVATIONS and activation is None:
            activation = node
        elif not (node.op_type in VIEW_OPERATORS or _is_float_cast(node)):
            break
        name = node.input[0]
    return name, activation


def _is_float_cast(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and get_attributes(node).get("to") in FLOAT_TYPES
