"""Traces `score_mod` and `mask_mod`, written with torch ops, into a program and then into nodes.

A mod runs on proxies at every call, and leaves a program on a tape. The program is text, so it
crosses a custom op and keys the cache of graphs. Only a new program is lowered into nodes.
"""

from sdpa_graph.pytorch.tracing.block_masks import as_function, is_block_mask
from sdpa_graph.pytorch.tracing.lowering import callbacks
from sdpa_graph.pytorch.tracing.program import (
    differentiable,
    has_score_mod,
    indices_of_mask,
    without_score_mod,
)
from sdpa_graph.pytorch.tracing.tracer import Mods, trace

__all__ = [
    "Mods",
    "as_function",
    "callbacks",
    "differentiable",
    "has_score_mod",
    "indices_of_mask",
    "is_block_mask",
    "trace",
    "without_score_mod",
]
