"""The Triton back end: emits hooks, compiles them into skeletons, and launches the result."""
