"""The picture of a graph's nodes: a band for each fused region, with the tensors that it uses.

A node that several regions compute appears in each. So does an input, beside each of its readers.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import networkx as nx

from sdpa_graph.explain import captions
from sdpa_graph.explain.diagram import Box, Caption, Diagram, Role
from sdpa_graph.explain.tables import regions
from sdpa_graph.explain.text import headline
from sdpa_graph.nodes.attention import AttentionNode, Sdpa, SdpaBackward
from sdpa_graph.nodes.elements import Buffer, Store
from sdpa_graph.nodes.expanded import ExpandedNode
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.operations import BlockAmaxNode, IndexNode, MatmulNode, Node, ReductionNode
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.targets import Target
from sdpa_graph.passes.pipeline import lower, make_plan

_HEAVY = AttentionNode, ExpandedNode, MatmulNode, ReductionNode, BlockAmaxNode
_LEGEND = {
    Role.INPUT: "input",
    Role.OUTPUT: "output",
    Role.CARRIED: "passed on",
    Role.HEAVY: "attention, matmul, reduction",
    Role.LIGHT: "other node",
}


def node_diagram(graph: Graph, target: Target, portable: bool = False) -> Diagram:
    """`graph` must be valid and inferred."""
    # A stage knows its nodes by name, and names need not differ.
    numbered = tuple(_renamed(node, str(number)) for number, node in enumerate(graph.nodes))
    plan = make_plan(lower(replace(graph, nodes=numbered)), target, portable=portable)
    stages = regions(plan)
    drawing = _Drawing(graph)
    for region, nodes in enumerate(_members(graph, stages)):
        drawing.add_region(region, nodes, list(stages[region].values()))
    title = graph.name, headline(plan)
    return Diagram(title, [captions.of_stages(each) for each in stages], drawing.arrows, _LEGEND)


def _renamed(node: Node, name: str) -> Node:
    if isinstance(node, ExpandedNode):
        node = replace(node, steps=tuple(replace(step, origin=name) for step in node.steps))
    return replace(node, name=name)


def _members(graph: Graph, stages: list[dict[int, Stage]]) -> list[list[Node]]:
    homes: dict[Node, set[int]] = defaultdict(set)
    borrowed: dict[Node, set[int]] = defaultdict(set)
    for region, numbered in enumerate(stages):
        nodes = [graph.nodes[int(number)] for number in numbered[min(numbered)].node_names]
        # The two passes of one attention share values, so each one's stages name the other too.
        is_forward = any(stage.name.startswith("fwd") for stage in numbered.values())
        own, other = (Sdpa, SdpaBackward) if is_forward else (SdpaBackward, Sdpa)
        has_own = any(isinstance(node, own) for node in nodes)
        for node in nodes:
            (borrowed if has_own and isinstance(node, other) else homes)[node].add(region)

    with_products = {n for n, each in enumerate(stages) if any(s.flop for s in each.values())}
    for node in reversed(graph.ordered_nodes):
        readers = set().union(*(homes[reader] for reader in graph.dependencies[node]))
        if not graph.scoped.keys().isdisjoint(node.outputs.values()):  # part of a callback
            homes[node] = readers & with_products or readers
        # A node that computes nothing of its own, such as a repeat, goes with its readers.
        homes[node] = homes[node] or borrowed[node] or readers

    members: list[list[Node]] = [[] for _ in stages]
    for node in graph.ordered_nodes:
        for region in homes[node]:
            members[region].append(node)
    return members


def _in_order(ports: Mapping[str, int], leading: tuple[str, ...]) -> dict[str, int]:
    """A saved graph has its ports in alphabetical order."""
    return {port: ports[port] for port in (*leading, *ports)}


class _Drawing:
    def __init__(self, graph: Graph) -> None:
        self.arrows: nx.DiGraph[Box] = nx.DiGraph()
        self._graph = graph
        self._writers: dict[Buffer, tuple[Node, Box]] = {}  # the first to use each
        self._makers: dict[int, Box] = {}  # of each tensor, the latest box to compute it

    def add_region(self, region: int, nodes: list[Node], stages: list[Stage]) -> None:
        self._region = region
        self._addressed = {buffer.position for stage in stages for buffer in stage.buffers}
        accesses = (access for stage in stages for access in stage.accesses)
        written = {access.buffer.position for access in accesses if isinstance(access, Store)}
        written.update(m.buffer.position for stage in stages for m in stage.tensor_maps.values())
        for node in nodes:
            is_heavy = isinstance(node, _HEAVY)
            caption = captions.of_node(self._graph, node)
            box = self._box(Role.HEAVY if is_heavy else Role.LIGHT, caption)
            if not isinstance(node, IndexNode):  # which takes only a shape from its input
                self._connect_inputs(node, box)
            if isinstance(node, AttentionNode | ExpandedNode):
                self._connect_parts(node, box, stages)
            self._makers |= dict.fromkeys(node.outputs.values(), box)
            outputs = _in_order(node.outputs, node.output_ports)
            results = {port: at for port, at in outputs.items() if at in written}
            self.arrows.add_edges_from((box, x) for x in self._tensors(Role.OUTPUT, node, results))

    def _box(self, role: Role, caption: Caption) -> Box:
        box = Box(role, caption, self._region)
        self.arrows.add_node(box)
        return box

    def _connect_inputs(self, node: Node, box: Box) -> None:
        graph, read = self._graph, {}
        for port, position in _in_order(node.inputs, node.input_ports).items():
            if position in graph.suppliers:
                if graph.suppliers[position] is not node:
                    self.arrows.add_edge(self._callback_argument(position), box)
            elif position in self._makers:
                self.arrows.add_edge(self._computed(position), box)
            elif position in self._addressed:
                read[port] = position
        self.arrows.add_edges_from((x, box) for x in self._tensors(Role.INPUT, node, read))

    def _connect_parts(self, node: Node, box: Box, stages: list[Stage]) -> None:
        """One node may take several regions, which hand their work on in workspace."""
        for buffer in (b for stage in stages for b in stage.buffers if b.position is None):
            writer, earlier = self._writers.setdefault(buffer, (node, box))
            if writer is node and earlier is not box:
                self.arrows.add_edge(earlier, box)

    def _callback_argument(self, position: int) -> Box:
        if position not in self._makers or self._makers[position].band != self._region:
            supplier = self._graph.suppliers[position]
            title = "scores" if supplier.inputs.get("score") == position else "scores' gradient"
            self._makers[position] = self._box(Role.CARRIED, (title, f"of {supplier.name}"))
        return self._makers[position]

    def _computed(self, position: int) -> Box:
        """The box to read a node's result from. Between regions, it passes through memory."""
        maker = self._makers[position]
        if maker.band != self._region:
            tensor = self._graph.tensors[position]
            name = tensor.name or self._graph.producers[position].name
            self._makers[position] = self._box(Role.CARRIED, captions.of_tensor(name, tensor))
            self.arrows.add_edge(maker, self._makers[position])
        return self._makers[position]

    def _tensors(self, role: Role, node: Node, ports: dict[str, int]) -> list[Box]:
        """A box for each, but one for all the scalars: an FP8 node has a dozen."""
        boxes, scalars = [], {}
        for port, position in ports.items():
            tensor = self._graph.tensors[position]
            name = tensor.name.removeprefix(f"{node.name}::") or port
            if isinstance(node, AttentionNode) and name.lower() != port.lower():
                name += f" ({port})"
            if captions.is_scalar(tensor):
                scalars[name] = tensor
            else:
                boxes.append(self._box(role, captions.of_tensor(name, tensor)))
        if len(scalars) > 1:
            return [*boxes, self._box(role, captions.of_scalars(list(scalars)))]
        return boxes + [self._box(role, captions.of_tensor(*each)) for each in scalars.items()]
