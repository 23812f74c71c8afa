"""`sdpa_graph.merge_attention`."""
