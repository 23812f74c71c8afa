"""Rules on how nodes are wired together."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from sdpa_graph.nodes.errors import Code, Problem, Subject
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
            yield Subject(graph.label(position), graph.tensors[position].source).invalid(
                Code.WIRING,
                f"it is the result of {count} nodes",
                "give each node a result tensor of its own",
            )

    if cycle := graph.cycle:
        yield Subject(cycle[0].label, cycle[0].source).invalid(
            Code.WIRING, f"it depends on its own result: {graph.cycle_path}", "break the cycle"
        )


def _port_problems(node: Node) -> Iterator[Problem]:
    subject = Subject(node.label, node.source)
    sides = (
        (node.inputs, node.input_ports, node.OPTIONAL_INPUTS),
        (node.outputs, node.output_ports, node.OPTIONAL_OUTPUTS),
    )
    for given, required, optional in sides:
        known = dict.fromkeys((*required, *optional))
        fix = f"its ports are {', '.join(islice(known, _MOST_PORTS_SHOWN))}"
        for port in required:
            if port not in given:
                yield subject.invalid(Code.WIRING, f"port {port} has no tensor", fix)
        for port in given:
            if port not in known:
                yield subject.invalid(Code.WIRING, f"there is no port {port!r}", fix)
