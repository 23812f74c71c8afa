"""The pictures that can be drawn of a plan."""

from enum import StrEnum, auto

from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.targets import Target


class View(StrEnum):
    NODES = auto()
    PRIMITIVES = auto()


def picture(graph: Graph, target: Target, portable: bool, view: str) -> str:
    """The SVG of a valid, inferred graph's plan."""
    # These import networkx, which is slow to load.
    from sdpa_graph.explain.node_view import node_diagram
    from sdpa_graph.explain.primitive_view import primitive_diagram
    from sdpa_graph.explain.svg import to_svg

    if view not in [*View]:
        raise ValueError(f"view must be one of {', '.join(View)}, not {view!r}")
    diagram_of = node_diagram if view == View.NODES else primitive_diagram
    return to_svg(diagram_of(graph, target, portable))
