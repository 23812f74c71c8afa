"""Rules on how nodes are wired together."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from sdpa_graph.nodes.errors import Problem
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.operations import Node

_MOST_PORTS_SHOWN = 64


def structure_problems(graph: Graph) -> Iterator[Problem]:
    for node in graph.nodes:
        yield from _port_problems(node)

    writers = Counter(position for node in graph.nodes for position in node.outputs.values())
    writers.update(graph.suppliers.keys())
    for position, count in writers.items():
        if count > 1:
            yield Problem(
                graph.label(position),
                f"it is the result of {count} nodes",
                "give each node a result tensor of its own",
                graph.tensors[position].source,
            )

    if cycle := graph.cycle:
        message = f"it depends on its own result: {graph.cycle_path}"
        yield Problem(cycle[0].label, message, "break the cycle", cycle[0].source)


def _port_problems(node: Node) -> Iterator[Problem]:
    sides = (
        (node.inputs, node.input_ports, node.OPTIONAL_INPUTS),
        (node.outputs, node.output_ports, node.OPTIONAL_OUTPUTS),
    )
    for given, required, optional in sides:
        known = dict.fromkeys((*required, *optional))
        fix = f"its ports are {', '.join(islice(known, _MOST_PORTS_SHOWN))}"
        for port in required:
            if port not in given:
                yield Problem(node.label, f"port {port} has no tensor", fix, node.source)
        for port in given:
            if port not in known:
                yield Problem(node.label, f"there is no port {port!r}", fix, node.source)
