"""The PyTorch layer. It builds and caches graphs, and has no kernels of its own."""
