"""The quantisers of the block recipe. They are graphs of public ops, and read each operand once."""

from sdpa_graph.pytorch.fp8.quantisers.launches import (
    empty_key_mean,
    empty_quantised_gradient,
    empty_quantised_operands,
    key_mean,
    quantised_gradient,
    quantised_operands,
)

__all__ = [
    "empty_key_mean",
    "empty_quantised_gradient",
    "empty_quantised_operands",
    "key_mean",
    "quantised_gradient",
    "quantised_operands",
]
