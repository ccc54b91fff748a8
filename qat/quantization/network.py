"""The fake-quantized network. Quantization-aware training (QAT) trains it, and the exporters convert it."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from firmware_gen.imaging.input_spec import InputSpec
from firmware_gen.tflite import graph as tflite
from qat.models.reparametrization import is_reparametrized
from qat.quantization import rules  # noqa: F401 (the import registers the lowering rules)
from qat.quantization.insert_quantizers import insert_quantizers
from qat.quantization.lowering import lower_calls
from qat.quantization.node_graph import NodeGraph
from qat.quantization.nodes import Node
from qat.quantization.passes import optimize_graph
from qat.quantization.quantized_convolution import QuantConvNode
from qat.quantization.quantizers import ActivationQuantizer
from qat.quantization.tflite_builder import TfliteBuilder
from qat.quantization.tracing import trace_network


def build_node_graph(float_network: nn.Module, input_spec: InputSpec) -> NodeGraph:
    """Trace and lower `float_network`, and return the graph before any optimization."""
    return lower_calls(trace_network(float_network, input_spec))


class QuantizedNetwork(nn.Module):
    """A copy of `float_network` with `bits`-bit weights and int8 activations. It must be calibrated before use."""

    def __init__(self, float_network: nn.Module, input_spec: InputSpec, bits: int) -> None:
        super().__init__()
        self.input_spec = input_spec
        graph = build_node_graph(float_network, input_spec)
        optimize_graph(graph)
        insert_quantizers(graph, bits)
        if any(map(is_reparametrized, float_network.modules())):
            # Tracing has folded any pruning masks into the weights, so the weights that are zero are the pruned ones.
            for node in graph.nodes:
                if isinstance(node, QuantConvNode):
                    node.freeze_zero_weights()
        self._set_nodes(graph.nodes)

    def rewrite_graph(self, rewrite: Callable[[NodeGraph], None]) -> None:
        """Let `rewrite` change the graph. It must preserve the float function, and calibration must not have begun."""
        graph = NodeGraph()
        graph.nodes = list(self.nodes)
        rewrite(graph)
        self._set_nodes(graph.nodes)

    def _set_nodes(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        # The nodes are registered by name, so that the checkpoint keys do not depend on their order.
        self.layers = nn.ModuleDict({node.name.replace(".", "-"): node for node in self.nodes})
        self._quantizers = [module for module in self.modules() if isinstance(module, ActivationQuantizer)]
        self.last_consumers = {source: node for node in self.nodes for source in node.inputs}
        # Calibration and QAT change the parameters. `restore_float_network` needs their original values.
        self._float_parameters = {name: parameter.detach().clone() for name, parameter in self.named_parameters()}

    def forward(self, images: Tensor) -> Tensor:
        ((_, logits),) = deque(self.run_nodes(images), maxlen=1)
        return logits

    def run_nodes(self, images: Tensor) -> Iterator[tuple[Node, Tensor]]:
        """Yield each node and its output in execution order. An output is released after its last consumer runs."""
        outputs: dict[Node, Tensor] = {}
        for node in self.nodes:
            outputs[node] = node(*([outputs[source] for source in node.inputs] or [images]))
            for source in set(node.inputs):
                if self.last_consumers[source] is node:
                    del outputs[source]
            yield node, outputs[node]

    def get_quantizers(self) -> list[ActivationQuantizer]:
        return list(self._quantizers)

    def enable_fake_quant(self, enabled: bool) -> None:
        """Turn the fake quantization of activations and weights on or off."""
        for quantizer in self.get_quantizers():
            quantizer.tensor_quant.observer_only = not enabled

    @contextmanager
    def restore_float_network(self) -> Iterator[None]:
        """Compute the same function as the original `float_network` until the context exits.

        This is much faster than tracing that network again. Fake quantization is on afterwards.
        """
        parameters = dict(self.named_parameters())
        current_values = {name: parameter.data for name, parameter in parameters.items()}
        try:
            for name, parameter in parameters.items():
                parameter.data = self._float_parameters[name].to(parameter.device)
            self.enable_fake_quant(False)
            yield
        finally:
            for name, parameter in parameters.items():
                parameter.data = current_values[name]
            self.enable_fake_quant(True)

    @torch.no_grad()
    def to_tflite_graph(self, heads: Sequence[Node] = ()) -> tflite.Graph:
        """Return the integer graph. Its outputs are the logits, followed by the output of each of `heads`.

        A head is an extra output node, such as the out-of-distribution score. It may depend on further extra nodes.
        """
        nodes = list(self.nodes)

        def insert_node(node: Node) -> None:
            # A node runs directly after its last input. That input's live range then stays short, and the classifier
            # remains the last layer of the .tflite.
            for source in node.inputs:
                if source not in nodes:
                    insert_node(source)
            nodes.insert(max(map(nodes.index, node.inputs)) + 1, node)

        for head in heads:
            insert_node(head)
        builder = TfliteBuilder()
        tensors: dict[Node, tflite.Tensor] = {}
        for node in nodes:
            tensors[node] = node.emit(builder, *(tensors[source] for source in node.inputs))
        outputs = [tensors[node] for node in (self.nodes[-1], *heads)]
        return tflite.Graph(tensors[self.nodes[0]], outputs, builder.operators).prune_dead_operators()
