"""Where each scale lies in an F8_128x4 tensor, which primitives see as flat memory.

A tile is stored as [line % 32, line // 32, block], so lines that are 32 apart are neighbours.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sdpa_graph.nodes.attention import BATCH, COLUMNS, HEADS, ROWS
from sdpa_graph.nodes.block_scales import TILE_BLOCKS, TILE_LINES, Scaling
from sdpa_graph.nodes.dtypes import INT32
from sdpa_graph.nodes.op_table import ReduceKind
from sdpa_graph.nodes.primitives import Gather, Index, reduce_axis
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import ZERO, Parameter, Value, cast, ceil_div, where

_BAND = 32
_BANDS = TILE_LINES // _BAND
_IN_TILE = _BAND, _BANDS, TILE_BLOCKS

# A size that is not an int is passed at launch, so that kernels do not depend on it.
_Sizes = Sequence[int | Value]


@dataclass(frozen=True)
class ScaleTiles:
    """`dim` is the scale tensor's own. An offset is a number whose digits have `_sizes`."""

    scaling: Scaling
    dim: Shape

    def offset(self, at: Sequence[Value]) -> Value:
        line, block = (at[axis] for axis in self._axes)
        matrix, plane = at[:-2], line // TILE_LINES
        outer = (plane, *matrix) if self.scaling.has_planes else (*matrix, plane)
        return _number((*outer, block // TILE_BLOCKS, *self._in_tile(at)), self._sizes)

    def ragged_offset(self, at: Sequence[Value], lengths: Value) -> Value:
        """Each head has the tiles that its sequences need, one after another, then spare ones."""
        units = dict(zip(self._axes, (TILE_LINES, TILE_BLOCKS), strict=True))
        along, across = (self.dim[axis] // units[axis] for axis in (ROWS, COLUMNS))
        rows = units[ROWS] * self.scaling.block[0]
        first = _sums_before(ceil_div(lengths, rows))
        digits = at[HEADS], first + at[ROWS] // units[ROWS], at[COLUMNS] // units[COLUMNS]
        counts = self.dim[HEADS], self.dim[BATCH] * along, across
        sizes = (Parameter("tiles", count, INT32) for count in counts)
        return _number((*digits, *self._in_tile(at)), (*sizes, *_IN_TILE))

    def places(self) -> tuple[Value, ...]:
        """The indices of the scale at each offset."""
        assert not self.scaling.has_planes
        rest: Value = Index(1, 0, math.prod(self.dim))
        digits: list[Value] = []
        for size in reversed(self._sizes):
            digits.insert(0, rest % size)
            rest = rest // size
        *matrix, plane, tile, in_band, band, in_tile = digits
        line, block = plane * TILE_LINES + band * _BAND + in_band, tile * TILE_BLOCKS + in_tile
        lines, blocks = self._axes
        return (*matrix, line, block) if lines < blocks else (*matrix, block, line)

    def _in_tile(self, at: Sequence[Value]) -> tuple[Value, ...]:
        line, block = (at[axis] for axis in self._axes)
        return line % _BAND, line // _BAND % _BANDS, block % TILE_BLOCKS

    @property
    def _axes(self) -> tuple[int, int]:
        axes = self.scaling.tile_axes(self.dim)
        assert axes is not None
        return axes

    @property
    def _sizes(self) -> _Sizes:
        lines, blocks = (self.dim[axis] for axis in self._axes)
        matrices = [Parameter("matrices", size, INT32) for size in self.dim[:-2]]
        planes = Parameter("planes", lines // TILE_LINES, INT32)
        outer = (planes, *matrices) if self.scaling.has_planes else (*matrices, planes)
        return *outer, Parameter("tiles", blocks // TILE_BLOCKS, INT32), *_IN_TILE


def _number(digits: Sequence[Value], sizes: _Sizes) -> Value:
    number: Value = ZERO
    for digit, size in zip(digits, sizes, strict=True):
        number = number * size + digit
    return number


def _sums_before(counts: Value) -> Value:
    """For each sequence, of those before it. They are few enough for FLOAT to be exact."""
    own, other = (Index(4, axis, counts.shape[BATCH]) for axis in (BATCH, COLUMNS))
    earlier = where(other < own, Gather(counts, (other, ZERO, ZERO, ZERO)), 0)
    return cast(reduce_axis(ReduceKind.SUM, earlier, COLUMNS), INT32)
