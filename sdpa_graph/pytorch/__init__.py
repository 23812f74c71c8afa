"""The PyTorch layer. It builds and caches graphs, and has no kernels of its own.

    arguments ─▶ calls ─▶ Call ─▶ ops ─▶ runtime ─▶ graphs ─▶ core Graph

`fp8` and `distributed` rewrite a `Call`, and hand it to the same `ops`.
"""
