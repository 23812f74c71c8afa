"""`python -m sdpa_graph`."""

from sdpa_graph.cli import app

app(prog_name="sdpa-graph")
