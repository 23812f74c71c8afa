"""Attention over several processes: a sequence in a ring, or batches and heads as DTensors."""

from sdpa_graph.pytorch.distributed.context_parallel import ContextParallel

__all__ = ["ContextParallel"]
