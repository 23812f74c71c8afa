"""The graphs that merge partial results, and that find the parts' gradients."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from sdpa_graph.frontend.tensor import GraphTensor
from sdpa_graph.nodes.enums import ReductionMode
from sdpa_graph.pytorch.declarations import Declarations


class _Parts:
    """What the two graphs share: each part's output, and its share of the total weight."""

    def __init__(self, declarations: Declarations, count: int) -> None:
        self._declarations, graph = declarations, declarations.graph
        self._leading = declarations.layouts["lse_0"].shape
        lses = [self.rows(f"lse_{n}") for n in range(count)]
        peak = reduce(graph.max, lses)
        shift = graph.binary_select(0.0, peak, graph.cmp_eq(peak, -math.inf))
        exponents = [lse - shift for lse in lses]
        if "residual_0" in declarations.layouts:
            exponents = [x + self.rows(f"residual_{n}") for n, x in enumerate(exponents)]
        weights = [graph.exp(exponent) for exponent in exponents]
        total = reduce(operator.add, weights)
        self._shift, self._all_are_empty = shift, graph.cmp_eq(total, 0.0)
        self._log_total = graph.log(total)
        self.lse = shift + self._log_total
        divisor = graph.binary_select(1.0, total, self._all_are_empty)
        self.shares = [weight / divisor for weight in weights]
        self.outputs = [self.rows(f"out_{n}") for n in range(count)]
        self._is_empty = [graph.cmp_eq(lse, -math.inf) for lse in lses]

    def residual(self) -> GraphTensor:
        """What rounding `lse` lost."""
        lost = (self._shift - self.lse) + self._log_total
        return self._declarations.graph.binary_select(0.0, lost, self._all_are_empty)

    def weighted(self, part: int, x: GraphTensor) -> GraphTensor:
        """Zero for an empty part, even if x is NaN."""
        graph = self._declarations.graph
        return graph.binary_select(0.0, self.shares[part] * x, self._is_empty[part])

    def total(self, terms: Sequence[GraphTensor]) -> GraphTensor:
        return reduce(operator.add, (self.weighted(n, x) for n, x in enumerate(terms)))

    def rows(self, name: str, result: GraphTensor | None = None) -> GraphTensor:
        """Declares a tensor with its longest leading axis last, which is the one kernels tile."""
        layout, rank = self._declarations.layouts[name], len(self._leading)
        shape, stride = (*layout.shape, 1), (*layout.stride, 1)
        longest = max(range(rank), key=self._leading.__getitem__, default=0)
        order = sorted(range(rank), key=lambda axis: axis == longest)
        dim = (*(shape[axis] for axis in order), int(shape[rank]))
        steps = (*(stride[axis] for axis in order), stride[rank])
        if result is None:
            return self._declarations.input(name, dim, steps)
        return self._declarations.output(name, result, dim, steps)


def forward(declarations: Declarations, count: int) -> None:
    parts = _Parts(declarations, count)
    parts.rows("out", parts.total(parts.outputs))
    parts.rows("lse", parts.lse)
    if "residual" in declarations.layouts:
        parts.rows("residual", parts.residual())


def backward(declarations: Declarations, count: int) -> None:
    parts = _Parts(declarations, count)
    d_out, d_lse = parts.rows("d_out"), parts.rows("d_lse")
    d_shares = [
        declarations.graph.reduction(d_out * out, ReductionMode.ADD).set_dim(d_lse.get_dim())
        for out in parts.outputs
    ]
    mean = parts.total(d_shares)
    for n, d_share in enumerate(d_shares):
        parts.rows(f"d_out_{n}", parts.weighted(n, d_out))
        parts.rows(f"d_lse_{n}", parts.weighted(n, d_share - mean + d_lse))
