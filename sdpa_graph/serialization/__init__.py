"""The saved forms of a graph: JSON that every later version can read, and cuDNN's dumps."""

from sdpa_graph.serialization.cudnn.writer import write_cudnn_dump
from sdpa_graph.serialization.reader import read_graph
from sdpa_graph.serialization.writer import write_graph

__all__ = ["read_graph", "write_cudnn_dump", "write_graph"]
