"""Python's operators on tensors. Each adds the nodes that the graph's methods would."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from sdpa_graph.nodes.operations import PointwiseMode as Mode

if TYPE_CHECKING:
    from sdpa_graph.frontend.building.builder import Builder
    from sdpa_graph.frontend.building.tensor import GraphTensor

Operand: TypeAlias = "Operators | float"

_ROLES = ("the first operand", "the second operand", "the mask")


class Operators:
    """`==` and `!=` are left to compare identity, because tensors are dictionary keys."""

    _graph: Builder

    # Makes `numpy_scalar * tensor` call `__rmul__`.
    __array_ufunc__ = None
    # Or Python would iterate by indexing, which has no end.
    __iter__ = None

    def _apply(self, mode: Mode, *operands: Operand) -> GraphTensor:
        return self._graph._pointwise(mode, dict(zip(_ROLES, operands, strict=False)))

    def __bool__(self) -> bool:
        raise TypeError(
            "a graph's tensor has no truth value: use &, | and ~ for and, or and not, "
            "binary_select for if, and `is None` to see whether there is a tensor"
        )

    def __add__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.ADD, self, other)

    def __radd__(self, other: float) -> GraphTensor:
        return self._apply(Mode.ADD, other, self)

    def __sub__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.SUB, self, other)

    def __rsub__(self, other: float) -> GraphTensor:
        return self._apply(Mode.SUB, other, self)

    def __mul__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.MUL, self, other)

    def __rmul__(self, other: float) -> GraphTensor:
        return self._apply(Mode.MUL, other, self)

    def __truediv__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.DIV, self, other)

    def __rtruediv__(self, other: float) -> GraphTensor:
        return self._apply(Mode.DIV, other, self)

    def __floordiv__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.FLOOR_DIV, self, other)

    def __rfloordiv__(self, other: float) -> GraphTensor:
        return self._apply(Mode.FLOOR_DIV, other, self)

    def __getitem__(self, indices: Operand | tuple[Operand, ...]) -> GraphTensor:
        return self._graph._gather(self, indices if isinstance(indices, tuple) else (indices,))

    def __mod__(self, other: Operand) -> GraphTensor:
        return self._floored_remainder(self, other)

    def __rmod__(self, other: float) -> GraphTensor:
        return self._floored_remainder(other, self)

    def __pow__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.POW, self, other)

    def __rpow__(self, other: float) -> GraphTensor:
        return self._apply(Mode.POW, other, self)

    def __matmul__(self, other: Operators) -> GraphTensor:
        return self._graph._matmul(self, other)

    def __neg__(self) -> GraphTensor:
        return self._apply(Mode.NEG, self)

    def __abs__(self) -> GraphTensor:
        return self._apply(Mode.ABS, self)

    def __lt__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.CMP_LT, self, other)

    def __le__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.CMP_LE, self, other)

    def __gt__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.CMP_GT, self, other)

    def __ge__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.CMP_GE, self, other)

    def __and__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.LOGICAL_AND, self, other)

    def __rand__(self, other: float) -> GraphTensor:
        return self._apply(Mode.LOGICAL_AND, other, self)

    def __or__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.LOGICAL_OR, self, other)

    def __ror__(self, other: float) -> GraphTensor:
        return self._apply(Mode.LOGICAL_OR, other, self)

    def __invert__(self) -> GraphTensor:
        return self._apply(Mode.LOGICAL_NOT, self)

    def _floored_remainder(self, dividend: Operand, divisor: Operand) -> GraphTensor:
        """Python's remainder has the divisor's sign, where `mod` gives it the dividend's."""
        divisor = self._graph._operand(divisor, "the divisor")
        remainder = self._apply(Mode.MOD, dividend, divisor)
        signs_differ = (remainder < 0) & (divisor > 0) | (remainder > 0) & (divisor < 0)
        return self._apply(Mode.BINARY_SELECT, remainder + divisor, remainder, signs_differ)
