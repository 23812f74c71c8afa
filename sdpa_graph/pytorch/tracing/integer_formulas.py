"""The nodes for each step on integers or bools. Bitwise ops are written as arithmetic."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sdpa_graph.frontend.pygraph import PyGraph
from sdpa_graph.frontend.tensor import GraphTensor
from sdpa_graph.nodes.dtypes import INT32, INT64
from sdpa_graph.pytorch.tracing.dtypes import INTEGER_BITS
from sdpa_graph.pytorch.tracing.float_formulas import multiplied_out, remainder

Formula = Callable[..., GraphTensor]

LOGIC: dict[str, Formula] = {
    **dict.fromkeys(("and", "mul", "minimum", "clamp_max"), PyGraph.logical_and),
    **dict.fromkeys(("or", "add", "maximum", "clamp_min"), PyGraph.logical_or),
    "xor": PyGraph.cmp_neq,
    "not": PyGraph.logical_not,
}

_PLAIN: dict[str, Formula] = {
    **{name: getattr(PyGraph, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **dict.fromkeys(("maximum", "clamp_min"), PyGraph.max),
    **dict.fromkeys(("minimum", "clamp_max"), PyGraph.min),
    "floor_divide": PyGraph.floor_div,
    "trunc_divide": lambda graph, x, y: (x - graph.mod(x, y)) // y,
    "fmod": PyGraph.mod,
    "remainder": remainder,
    "relu": lambda graph, x: graph.max(x, 0),
    "sign": lambda graph, x: graph.min(graph.max(x, -1), 1),
    "not": lambda graph, x: -1 - x,
}


class Integers:
    """Two's complement arithmetic. A result may still need wrapping to a narrow dtype."""

    def __init__(self, graph: PyGraph, dtype: str) -> None:
        self._graph = graph
        self._bits = INTEGER_BITS[dtype] + (dtype == "uint8")  # with the sign's
        self._register = INT64 if dtype == "int64" else INT32

    def apply(self, op: str, operands: Sequence[Any]) -> GraphTensor:
        if op in _PLAIN:
            return _PLAIN[op](self._graph, *operands)
        formulas: dict[str, Formula] = {
            "and": self._and,
            "or": lambda x, y: x - self._and(x, y) + y,
            "xor": lambda x, y: x - 2 * self._and(x, y) + y,
            "left_shift": self._left_shift,
            "right_shift": self._right_shift,
            "pow": self._power,
        }
        return formulas[op](*operands)

    def _tensor(self, x: Any) -> GraphTensor:
        return self._graph.identity(x).set_data_type(self._register)

    def _low_bits(self, x: GraphTensor, count: int) -> GraphTensor:
        if count < self._bits - 1:
            return remainder(self._graph, x, 2**count)
        return self._graph.binary_select(x - -(2**count), x, x < 0)

    def _bits_of(self, x: GraphTensor, count: int) -> Iterator[tuple[int, GraphTensor]]:
        """(weight, whether it is set) for each bit of an x in range(2**count), from the highest."""
        for weight in (2**bit for bit in reversed(range(count))):
            is_set = x >= weight
            x = self._graph.binary_select(x - weight, x, is_set)
            yield weight, is_set

    def _and(self, x: Any, y: Any) -> GraphTensor:
        if not isinstance(x, GraphTensor):
            x, y = y, x
        if isinstance(y, int):
            return self._masked(x, y) if y >= 0 else x - self._masked(x, ~y)
        select, count = self._graph.binary_select, self._bits - 1
        total = select(-(2**count), self._tensor(0), (x < 0) & (y < 0))
        bits = (self._bits_of(self._low_bits(each, count), count) for each in (x, y))
        for (weight, in_x), (_, in_y) in zip(*bits, strict=True):
            total = select(total + weight, total, in_x & in_y)
        return total

    def _masked(self, x: GraphTensor, mask: int) -> GraphTensor:
        """Each run of ones in the mask is the difference of two remainders."""
        total = self._tensor(0)
        edges = mask ^ (mask << 1)
        for bit in range(1, edges.bit_length()):
            if edges >> bit & 1:
                low = self._low_bits(x, bit)
                total = total - low if mask >> bit & 1 else total + low
        return total

    def _left_shift(self, x: Any, count: Any) -> GraphTensor:
        if isinstance(count, int) and 0 <= count < self._bits - 1:
            return self._graph.mul(x, 2**count)
        return x * self._power(2, self._tensor(count))  # type: ignore[no-any-return]

    def _right_shift(self, x: Any, count: Any) -> GraphTensor:
        graph, most = self._graph, self._bits - 2
        if isinstance(count, int) and 0 <= count <= most:
            return graph.floor_div(x, 2**count)
        count = self._tensor(count)
        shifted = graph.floor_div(x, self._power(2, graph.min(count, most)))
        only_sign = graph.binary_select(-1, 0, graph.cmp_lt(x, 0))
        return graph.binary_select(shifted, only_sign, (count >= 0) & (count <= most))

    def _power(self, x: Any, exponent: Any) -> GraphTensor:
        graph, x = self._graph, self._tensor(x)
        if isinstance(exponent, int):
            return multiplied_out(graph, x, exponent) if exponent else self._tensor(1)
        # Outside range(128) only the powers of 0, 1 and -1 fit, and they go by parity.
        is_small = (exponent >= 0) & (exponent < 128)
        small = graph.binary_select(exponent, 126 + remainder(graph, exponent, 2), is_small)
        result = self._tensor(1)
        for _, is_set in self._bits_of(small, 7):
            result = result * result * graph.binary_select(x, 1, is_set)
        return graph.binary_select(0, result, (exponent < 0) & graph.cmp_neq(abs(x), 1))
