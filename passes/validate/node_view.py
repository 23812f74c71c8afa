"""A node together with its tensors, as the rules look at it."""

from sdpa_graph.nodes.attention import AttentionNode
from sdpa_graph.nodes.errors import Subject
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.operations import Node
from sdpa_graph.nodes.sizes import least


class NodeView(Subject):
    def __init__(self, graph: Graph, node: Node) -> None:
        super().__init__(node.label, node.source)
        self.graph, self.node = graph, node
        self.inputs = {port: graph.tensors[at] for port, at in node.inputs.items()}
        self.outputs = {port: graph.tensors[at] for port, at in node.outputs.items()}
        self.ports = self.inputs | self.outputs
        self.dims = {port: tensor.dim for port, tensor in self.ports.items()}

    @property
    def inputs_have_shapes(self) -> bool:
        """The shapes in an attention node's callbacks come from the node, so they do not count."""
        own = self.graph.scoped if isinstance(self.node, AttentionNode) else {}
        dims = (self.dims[port] for port, at in self.node.inputs.items() if at not in own)
        return all(dim and least(*dim) > 0 for dim in dims)

    def is_used(self, port: str) -> bool:
        """Whether a result is an output of the graph, or is read by another node."""
        return self.node.outputs[port] in self.graph.operands or not self.outputs[port].is_virtual
