"""The mutable graph of a network during quantization. It is built from a PyTorch module, and passes optimize it."""

from itertools import count

from qat.quantization.nodes import Node


class NodeGraph:
    """`nodes` is in execution order. The first node is the input image, and the last one produces the logits."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add_node[NodeT: Node](self, node: NodeT) -> NodeT:
        self.nodes.append(node)
        return node

    def get_consumers(self, node: Node) -> list[Node]:
        return [consumer for consumer in self.nodes if node in consumer.inputs]

    def has_single_consumer(self, node: Node) -> bool:
        return len(self.get_consumers(node)) == 1

    def insert_before[NodeT: Node](self, consumer: Node, node: NodeT) -> NodeT:
        self.nodes.insert(self.nodes.index(consumer), node)
        return node

    def replace_node(self, old_node: Node, *new_nodes: Node) -> None:
        """Replace `old_node` with `new_nodes`, connect its consumers to the last of them, and remove dead nodes."""
        index = self.nodes.index(old_node)
        self.nodes[index : index + 1] = new_nodes
        for consumer in self.get_consumers(old_node):
            consumer.inputs = tuple(new_nodes[-1] if source is old_node else source for source in consumer.inputs)
        self.remove_dead_nodes(self.nodes[-1])

    def remove_dead_nodes(self, output: Node) -> None:
        """Remove every node that `output` does not depend on."""
        live_nodes = {output}
        for node in reversed(self.nodes):
            if node in live_nodes:
                live_nodes.update(node.inputs)
        self.nodes = [node for node in self.nodes if node in live_nodes]

    def make_names_unique(self) -> None:
        """Append `_1`, `_2` and so on to each node name that an earlier node already has."""
        used_names: set[str] = set()
        for node in self.nodes:
            candidates = (f"{node.name}_{suffix}" if suffix else node.name for suffix in count())
            node.name = next(name for name in candidates if name not in used_names)
            used_names.add(node.name)
