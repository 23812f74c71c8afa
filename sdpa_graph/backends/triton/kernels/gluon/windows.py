"""TMA copies of a head's live rows. The scheduler's `feeds/windows.py` explains the addressing."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from sdpa_graph.backends.triton.kernels.gluon.compat import reinterpret, tma_load, tma_store
from sdpa_graph.backends.triton.kernels.gluon.memory import Maps, matrix
from sdpa_graph.backends.triton.kernels.state import Args, Piece
from sdpa_graph.nodes.specs import feeds
from sdpa_graph.nodes.specs.feeds import Dense, Windowed

WRAP = gl.constexpr(feeds.WRAP)


class Window(NamedTuple):
    """The live rows are `start..end`. Row 0 lies `skipped` rows after the `head` coordinate."""

    head: gl.tensor
    skipped: gl.tensor
    start: gl.tensor
    end: gl.tensor


@gluon.jit
def window_of(args: Args, b: gl.tensor, h: gl.tensor, SOURCE: "Windowed") -> Window:
    head, skipped, start, end = SOURCE.window(args, b, h)
    return Window(head, skipped, start, end)


@gluon.jit
def load_rows(
    maps: Maps,
    window: Window,
    row: gl.tensor,
    column: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    block: gl.shared_memory_descriptor,
    SOURCE: "Windowed",
) -> None:
    """Rows that are not live arrive as zeros, whatever memory holds."""
    wrap, limit = WRAP, window.end
    if SOURCE.has_start:
        is_early = row < window.start
        wrap, limit = gl.where(is_early, 0, WRAP), gl.where(is_early, window.start, limit)
    at = [wrap, window.skipped + limit, window.head, wrap - limit + row, column]
    tma_load(maps[SOURCE.map], at, barrier, block)


@gluon.jit
def _store_rows(
    tensor_map: gl.base_value,
    window: Window,
    row: gl.tensor,
    COLUMN: gl.constexpr,
    tile: gl.tensor,
    buffer: gl.shared_memory_descriptor,
) -> None:
    HALF: gl.constexpr = tile.shape[1] // 2
    if tile.shape[1] > tensor_map.block_type.shape[4]:
        left, right = gl.split(tile.reshape([tile.shape[0], 2, HALF]).permute((0, 2, 1)))
        _store_rows(tensor_map, window, row, COLUMN, left, buffer)
        _store_rows(tensor_map, window, row, COLUMN + HALF, right, buffer)
    else:
        block = reinterpret(buffer, tile.dtype, tensor_map.block_type.shape, tensor_map.layout)
        tma.store_wait(0)
        matrix(block).store(tile)
        fence_async_shared()
        at = [WRAP, window.skipped + window.end, window.head, WRAP - window.end + row, COLUMN]
        tma_store(tensor_map, at, block)


@gluon.jit
def store(
    args: Args,
    maps: Maps,
    piece: Piece,
    COLUMN: gl.constexpr,
    tile: gl.tensor,
    buffer: gl.shared_memory_descriptor,
    DESTINATION: "Dense",
) -> None:
    """Stores a tile's live rows through any memory that holds a box, one box at a time."""
    window = window_of(args, piece.b, piece.h, DESTINATION)
    _store_rows(maps[DESTINATION.map], window, piece.first, COLUMN, tile, buffer)
