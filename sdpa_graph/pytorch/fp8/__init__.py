"""FP8 training: a module that quantises, keeps the scales, and runs the FP8 attention nodes."""

from sdpa_graph.pytorch.fp8.module import Fp8Attention

__all__ = ["Fp8Attention"]
