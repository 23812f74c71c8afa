"""The online softmax of both families, for coarse weights.

A tile's weights are relative to its own `peak`, so they fill e4m3's range however faint the tile
is. If that is a whole number of binades, their mantissas do not depend on the tiling. The
sums are relative to `RowStats.shift`, which is an earlier peak, and a tile adds its `share`.
"""

import math

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.softmax import LOG2_E, or_zero
from sdpa_graph.nodes import op_table
from sdpa_graph.nodes.specs.loops import CoarseSpec

LN_2 = tl.constexpr(math.log(2))
MAX_WHOLE_SHIFT = tl.constexpr(op_table.MAX_WHOLE_SHIFT)
# How far a peak may rise above the shift, before that is moved.
SLACK = tl.constexpr(6.0)


@triton.jit
def moderate_peak(tile_max: tl.tensor, K: "CoarseSpec") -> tl.tensor:
    return tl.ceil(tile_max * LOG2_E) * LN_2 if K.has_whole_peaks else tile_max


@triton.jit
def peak_of(tile_max: tl.tensor, K: "CoarseSpec") -> tl.tensor:
    return tl.where(tl.abs(tile_max) < MAX_WHOLE_SHIFT, moderate_peak(tile_max, K), tile_max)


@triton.jit
def rise(shift: tl.tensor, peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The new shift, and the decay that the sums have yet to be scaled by."""
    risen = tl.where(peak - shift > SLACK, peak, shift)
    return risen, tl.exp2((shift - or_zero(risen)) * LOG2_E)


@triton.jit
def share_of(peak: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return tl.exp2((peak - or_zero(shift)) * LOG2_E)
