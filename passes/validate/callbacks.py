"""Rules on the nodes that `score_mod` and the other callbacks add."""

from collections.abc import Iterator

from sdpa_graph.nodes.attention import CALLBACK_ARGUMENTS, CALLBACKS, AttentionNode, SdpaBackward
from sdpa_graph.nodes.errors import Code, Problem, Subject
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.passes.validate.node_view import NodeView

_FIX = "a tensor made from a callback's arguments is only for that callback to return"


def scope_problems(graph: Graph) -> Iterator[Problem]:
    """What comes from an attention node's scores exists only inside that node."""
    for position in graph.scoped:
        if not graph.tensors[position].is_virtual:
            tensor = Subject(graph.label(position), graph.tensors[position].source)
            yield tensor.invalid(Code.CALLBACK, "it is part of a callback, but not virtual", _FIX)
    for node in graph.nodes:
        if isinstance(node, AttentionNode):
            for port, position in node.inputs.items():
                if not graph.scoped.get(position, frozenset()) <= _arguments_of(graph, node, port):
                    message = (
                        f"{port} is {graph.label(position)}, which belongs to another callback"
                    )
                    yield Subject(node.label, node.source).invalid(Code.CALLBACK, message, _FIX)


def _arguments_of(graph: Graph, node: AttentionNode, port: str) -> set[int]:
    """The callback arguments that the tensor on `port` may come from."""
    names = {name: (name,) for name in CALLBACK_ARGUMENTS} | dict.fromkeys(CALLBACKS, ("score",))
    own = CALLBACK_ARGUMENTS if port == "score_mod_bprop" else names.get(port, ())
    positions = (node.inputs[name] for name in own if name in node.inputs)
    return {position for position in positions if graph.suppliers[position] is node}


def captured_problems(view: NodeView, node: SdpaBackward) -> Iterator[Problem]:
    if not node.captured:
        return
    graph = view.graph
    pending = [
        at for port, at in node.inputs.items() if port in ("score_mod", "bias", "alibi_slopes")
    ]
    reached: set[int] = set()
    while pending:
        if (position := pending.pop()) not in reached:
            reached.add(position)
            pending += (
                graph.producers[position].inputs.values() if position in graph.producers else ()
            )
    for port in node.captured:
        if node.inputs[port] not in reached:
            yield view.invalid(
                Code.CALLBACK,
                f"{graph.label(node.inputs[port])} is in captured_gradients, "
                "but reaches the scores through neither score_mod, bias nor alibi_slopes",
                "use it in score_mod, or leave it out",
            )
