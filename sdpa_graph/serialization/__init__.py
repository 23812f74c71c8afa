"""The saved form of a graph: JSON that every later version can read."""

from sdpa_graph.serialization.reader import read_graph
from sdpa_graph.serialization.writer import write_graph

__all__ = ["read_graph", "write_graph"]
