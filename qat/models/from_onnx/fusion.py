"""Fuses the ONNX nodes into which an exporter has decomposed a LayerNorm.

The decomposed form cannot be used, because its square root and division have no int8 lowering. PyTorch decomposes
LayerNorm below opset 17, and TensorFlow's exporter does so at any opset.

The nodes that compute the variance are not checked here. The importer later compares the network's output with ONNX
Runtime's, and that comparison rejects a false match.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from firmware_gen.utils.arrays import Array
from qat.models.from_onnx.graph import get_attributes

# An operator type that only this importer uses: (x - mean) / sqrt(variance + epsilon) along one axis.
STANDARDIZATION = "DecomposedLayerNormalization"


def fuse_layer_norms(nodes: Sequence[onnx.NodeProto], constants: Mapping[str, Array]) -> list[onnx.NodeProto]:
    """Replace the last node of each decomposed LayerNorm. Its other nodes are left for dead-node elimination."""
    matcher = _Matcher(nodes, constants)
    return [fused for node in nodes for fused in next(matcher.match_layer_norm(node), [node])]


class _Matcher:
    """A backtracking pattern matcher. Each `_match_*` method yields one result per match of the ONNX value `name`."""

    def __init__(self, nodes: Sequence[onnx.NodeProto], constants: Mapping[str, Array]) -> None:
        self.producers, self.constants = {name: node for node in nodes for name in node.output}, constants

    def match_layer_norm(self, node: onnx.NodeProto) -> Iterator[list[onnx.NodeProto]]:
        """If `node` is the last node of a decomposed LayerNorm, yield the nodes that replace it."""
        for x, mean, epsilon, gamma, beta in self._match_decompositions(node.output[0]):
            for attributes in self._match_mean(mean, x):
                fused = [helper.make_node(STANDARDIZATION, [x], [], node.name, epsilon=epsilon, **attributes)]
                for op_type, constant in (("Mul", gamma), ("Add", beta)):
                    if constant:
                        fused[-1].output.append(f"{node.output[0]}/before_{op_type}")
                        fused.append(helper.make_node(op_type, [fused[-1].output[0], constant], [], node.name))
                fused[-1].output.append(node.output[0])
                yield fused

    def _match_decompositions(self, name: str) -> Iterator[tuple[str, str, float, str | None, str | None]]:
        """Yield (input, mean, epsilon, gamma, beta) for each decomposition. All but epsilon are value names."""
        # (x - mean) / std
        for centered, std in self._match_operator("Div", name):
            for x, mean in self._match_operator("Sub", centered):
                yield from ((x, mean, epsilon, None, None) for epsilon in self._match_std(std))
        # (x - mean) * scale
        for centered, scale in self._match_operator("Mul", name):
            for x, mean in self._match_operator("Sub", centered):
                yield from ((x, mean, epsilon, gamma, None) for epsilon, gamma in self._match_scale(scale))
        # x * scale + (beta - mean * scale)
        for product, offset in self._match_operator("Add", name):
            for x, scale in self._match_operator("Mul", product):
                for mean, beta in self._match_offset(offset, scale):
                    yield from ((x, mean, epsilon, gamma, beta) for epsilon, gamma in self._match_scale(scale))

    def _match_operator(self, op_type: str, name: str) -> Iterator[list[str]]:
        """Yield the inputs of the producer of `name`, in both orders if it is commutative."""
        if (node := self.producers.get(name)) and node.op_type == op_type:
            yield list(node.input)
            if op_type in ("Add", "Mul"):
                yield list(node.input)[::-1]

    def _match_mean(self, name: str, x: str) -> Iterator[dict[str, Any]]:
        """If `name` is a mean of `x` over one axis, yield the attributes that specify that axis for the fused node."""
        # TensorFlow's exporter turns a Transpose of the mean into a Reshape.
        for source, _ in self._match_operator("Reshape", name):
            yield from self._match_mean(source, x)
        if [x] in self._match_operator("GlobalAveragePool", name):
            yield {"axis": 2, "rank": 3}
        for source, *axes_input in self._match_operator("ReduceMean", name):
            attributes = get_attributes(self.producers[name])
            axes = self.constants.get(axes_input[0], []) if axes_input else attributes.get("axes", [])
            if source == x and len(axes) == 1 and attributes.get("keepdims", 1):
                yield {"axis": int(axes[0])}

    def _match_std(self, name: str) -> Iterator[float]:
        """Yield the epsilon of sqrt(variance + epsilon)."""
        for (radicand,) in self._match_operator("Sqrt", name):
            for _, epsilon in self._match_operator("Add", radicand):
                if epsilon in self.constants and self.constants[epsilon].size == 1:
                    yield float(self.constants[epsilon].item())

    def _match_scale(self, name: str) -> Iterator[tuple[float, str | None]]:
        """Yield (epsilon, gamma) if `name` is `1 / std * gamma`, and (epsilon, None) if it is `1 / std`."""
        products = [(inverse, gamma) for inverse, gamma in self._match_operator("Mul", name) if gamma in self.constants]
        for inverse, gamma in [(name, None), *products]:
            for (std,) in self._match_operator("Reciprocal", inverse):
                yield from ((epsilon, gamma) for epsilon in self._match_std(std))

    def _match_offset(self, name: str, scale: str) -> Iterator[tuple[str, str]]:
        """Yield (mean, beta) if `name` is `beta - mean * scale` or `beta + (-mean) * scale`."""
        for op_type in ("Sub", "Add"):
            for beta, product in self._match_operator(op_type, name):
                for term, factor in self._match_operator("Mul", product):
                    if factor == scale and beta in self.constants:
                        means = [[term]] if op_type == "Sub" else self._match_operator("Neg", term)
                        yield from ((mean, beta) for (mean,) in means)
