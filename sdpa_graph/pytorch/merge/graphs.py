"""The graphs that merge partial results, and that find the parts' gradients."""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce

from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.pygraph import PyGraph
from sdpa_graph.nodes.enums import ReductionMode
from sdpa_graph.pytorch.graphs.declarations import Declarations

# Rounding a smaller lse to fp32 changes a part's weight by less than 4e-6.
_COARSE_LSE = 2.0**7


def forward(declarations: Declarations, count: int) -> None:
    graph, rows = declarations.graph, partial(_rows, declarations)
    lses = [rows(f"lse_{n}") for n in range(count)]
    largest = reduce(graph.max, lses)
    shift = graph.binary_select(0.0, largest, graph.cmp_eq(largest, -math.inf))
    residuals = [_trusted(graph, rows(f"residual_{n}"), lse) for n, lse in enumerate(lses)]
    weights = [graph.exp((lse - shift) + x) for lse, x in zip(lses, residuals, strict=True)]
    total = reduce(operator.add, weights)
    all_are_empty, log_total = graph.cmp_eq(total, 0.0), graph.log(total)
    shares = [weight / graph.binary_select(1.0, total, all_are_empty) for weight in weights]

    rows("out", _mean(graph, shares, [rows(f"out_{n}") for n in range(count)]))
    lse = rows("lse", shift + log_total)
    rows("residual", graph.binary_select(0.0, (shift - lse) + log_total, all_are_empty))
    if "share_0" in declarations.given:
        for n, share in enumerate(shares):
            rows(f"share_{n}", share)


def backward(declarations: Declarations, count: int) -> None:
    graph, rows = declarations.graph, partial(_rows, declarations)
    d_out, d_lse = rows("d_out"), rows("d_lse")
    shares = [rows(f"share_{n}") for n in range(count)]
    d_shares = [
        graph.reduction(d_out * rows(f"out_{n}"), ReductionMode.ADD).set_dim(d_lse.get_dim())
        for n in range(count)
    ]
    mean = _mean(graph, shares, d_shares)
    for n, (share, d_share) in enumerate(zip(shares, d_shares, strict=True)):
        rows(f"d_out_{n}", _weighted(graph, share, d_out))
        rows(f"d_lse_{n}", _weighted(graph, share, d_share - mean + d_lse))


def _trusted(graph: PyGraph, residual: GraphTensor, lse: GraphTensor) -> GraphTensor:
    """0 unless it matters, and rounds away beside the lse, which may have been overwritten."""
    size = graph.abs(lse)
    counts = (size >= _COARSE_LSE) & (size < math.inf) & graph.cmp_eq(lse + residual, lse)
    return graph.binary_select(residual, 0.0, counts)


def _weighted(graph: PyGraph, share: GraphTensor, x: GraphTensor) -> GraphTensor:
    """Zero for a part that has no weight, even if x is NaN."""
    return graph.binary_select(0.0, share * x, graph.cmp_eq(share, 0.0))


def _mean(
    graph: PyGraph, shares: Sequence[GraphTensor], terms: Sequence[GraphTensor]
) -> GraphTensor:
    return reduce(operator.add, map(partial(_weighted, graph), shares, terms))


def _rows(declarations: Declarations, name: str, result: GraphTensor | None = None) -> GraphTensor:
    """Declares a tensor with its longest leading axis last, which is the one kernels tile."""
    layout, leading = declarations.given[name], declarations.given["out_0"].shape[:-1]
    shape, stride, rank = (*layout.shape, 1), (*layout.stride, 1), len(leading)
    longest = max(range(rank), key=leading.__getitem__, default=0)
    order = sorted(range(rank), key=lambda axis: axis == longest)
    dim = (*(shape[axis] for axis in order), int(shape[rank]))
    steps = (*(stride[axis] for axis in order), stride[rank])
    if result is None:
        return declarations.input(name, dim, steps)
    return declarations.output(name, result, dim, steps)
