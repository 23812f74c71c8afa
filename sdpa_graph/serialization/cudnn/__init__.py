"""cuDNN frontend's JSON: what its `repr(graph)` returns and its log holds."""
