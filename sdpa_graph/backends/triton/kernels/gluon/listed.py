"""Rows that lie anywhere, by cp.async. A warpgroup copies them, 16 bytes a thread at a time."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from sdpa_graph.backends.triton.kernels.gluon.compat import async_load
from sdpa_graph.backends.triton.kernels.gluon.rings import Slot
from sdpa_graph.backends.triton.kernels.state import Args
from sdpa_graph.nodes.specs.feeds import Listed


@gluon.constexpr_function
def _team(width: int, dtype: gl.dtype) -> int:
    """How many threads share a row: as many as fill a line of the cache, if it is that long."""
    return min(8, width * dtype.primitive_bitwidth // 128)


@gluon.constexpr_function
def team_layout(each: list[int], team: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([*each], [32 // team, team], [4, 1], [1, 0])


@gluon.jit
def row_offsets(
    args: Args,
    b: gl.tensor,
    h: gl.tensor,
    row: gl.tensor,
    blocks: gl.shared_memory_descriptor,
    LISTED: "Listed",
) -> gl.tensor:
    """As [team, row of the team]. Each thread looks up a share of its team's rows.

    Those lie whole swizzles apart, so one register addresses all their places in shared memory.
    """
    TEAM: gl.constexpr = _team(blocks.shape[2], blocks.dtype)
    EACH: gl.constexpr = blocks.shape[1] * TEAM // 128
    LAYOUT: gl.constexpr = team_layout([1, 1], TEAM)
    teams = gl.arange(0, 128 // TEAM, gl.SliceLayout(1, LAYOUT))[:, None]
    rows = row + teams + gl.arange(0, EACH, gl.SliceLayout(0, LAYOUT))[None, :] * (128 // TEAM)
    return LISTED.offset(args, b, h, rows) + gl.zeros_like(rows)


@gluon.jit
def gather_rows(args: Args, offsets: gl.tensor, slot: Slot, LISTED: "Listed") -> None:
    ROWS: gl.constexpr = slot.blocks[0].shape[0]
    WIDTH: gl.constexpr = slot.blocks[0].shape[1]
    VECTOR: gl.constexpr = 128 // slot.blocks[0].dtype.primitive_bitwidth
    TEAM: gl.constexpr = 128 // offsets.shape[0]
    EACH: gl.constexpr = offsets.shape[1]
    TILE: gl.constexpr = team_layout([1, VECTOR], TEAM)
    shared = (
        gl.convert_layout(offsets, team_layout([1, EACH], TEAM)).permute((1, 0)).reshape([ROWS])
    )
    starts = gl.convert_layout(shared, gl.SliceLayout(1, TILE), assert_trivial=True)[:, None]
    for part in gl.static_range(len(slot.blocks)):
        d = part * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, TILE))[None, :]
        pointers = LISTED.base(args) + d + starts.to(gl.int64) * VECTOR
        async_load(slot.blocks[part], pointers, (starts >= 0) & (d < LISTED.features))
    async_copy.mbarrier_arrive(slot.full, increment_count=False)
