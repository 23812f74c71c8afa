"""The graph-building API, which is cuDNN frontend's. It imports torch only to run a graph."""
