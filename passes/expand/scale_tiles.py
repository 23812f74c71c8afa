"""Where each scale lies in an F8_128x4 tensor, which primitives see as flat memory.

A tile is stored as [line % 32, line // 32, block], so lines that are 32 apart are neighbours.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sdpa_graph.nodes.block_scales import TILE_BLOCKS, TILE_LINES, Scaling
from sdpa_graph.nodes.dtypes import INT32
from sdpa_graph.nodes.primitives import Index
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import ZERO, Parameter, Value

_BAND = 32
_BANDS = TILE_LINES // _BAND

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
        inner = block // TILE_BLOCKS, line % _BAND, line // _BAND % _BANDS, block % TILE_BLOCKS
        offset: Value = ZERO
        for digit, size in zip((*outer, *inner), self._sizes, strict=True):
            offset = offset * size + digit
        return offset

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
        return *outer, Parameter("tiles", blocks // TILE_BLOCKS, INT32), _BAND, _BANDS, TILE_BLOCKS
