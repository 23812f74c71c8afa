"""Shows a plan to people: as text, as tables and as a picture."""

from sdpa_graph.explain.text import explain

__all__ = ["explain"]
