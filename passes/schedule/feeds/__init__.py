"""Picks how an operand reaches shared memory, from the way that its loads are addressed."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from sdpa_graph.nodes.dtypes import FLOAT, FP8, SIXTEEN_BIT
from sdpa_graph.nodes.elements import Axis, Load, Store, Update
from sdpa_graph.nodes.regions import Domain
from sdpa_graph.nodes.specs.feeds import Dense, Feed, SharedBlocks, TensorMap
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import TRUE, Value, walk
from sdpa_graph.passes.schedule.family import DeclinedError
from sdpa_graph.passes.schedule.feeds.listed import listed
from sdpa_graph.passes.schedule.feeds.rows import Rows, swizzle
from sdpa_graph.passes.schedule.feeds.windows import dense, paged

_COPIED = (FLOAT, *SIXTEEN_BIT, *FP8)


def blocks_of(tensor_map: TensorMap, count: int) -> SharedBlocks:
    shape = count, *tensor_map.box
    dtype, swizzle_bytes = tensor_map.buffer.dtype, tensor_map.swizzle_bytes
    return SharedBlocks(dtype=dtype, shape=shape, swizzle_bytes=swizzle_bytes)


def dense_feed(
    name: str, rows: Rows, block: Shape, blocks: int = 1, swizzle_bytes: int | None = None
) -> Feed:
    """Like the others, it has one slot until it is given its depth."""
    source = dense(name, rows, block, swizzle_bytes)
    return Feed(source=source, memory=blocks_of(source.map, blocks), blocks=blocks)


def any_feed(name: str, rows: Rows, block: Shape, blocks: int) -> Feed:
    """The cheapest that can describe the rows."""
    with suppress(DeclinedError):
        return dense_feed(name, rows, block, blocks)
    dtype = rows.access.buffer.dtype
    memory = SharedBlocks(dtype=dtype, shape=(blocks, *block), swizzle_bytes=swizzle(block, dtype))
    with suppress(DeclinedError):
        source = paged(name, rows, block)
        if source.is_banded:
            _, bands, *band = source.whole_map.box
            memory = replace(memory, shape=(blocks, source.boxes * bands, *band))
        return Feed(source=source, memory=memory, blocks=blocks)
    return Feed(source=listed(name, rows), memory=memory, blocks=blocks)


def find_bias(tiles: Iterable[Value], domain: Domain, block: Shape) -> Load | None:
    """What they load for each score, if TMA can fetch that in the hooks' stead."""
    i, j = domain.i, domain.j
    for x in walk(tiles):
        if isinstance(x, Load) and {i, j} <= set(x.indices) and x.mask is TRUE:
            if x.dtype in _COPIED:
                with suppress(DeclinedError):
                    dense("bias", Rows(x, i, j), block)
                    return x
    return None


def copied_store(
    name: str, stores: Sequence[Store], axes: tuple[Axis, Axis], tile: Shape, row_bytes: int
) -> tuple[Store, Dense] | tuple[None, None]:
    """The store, if there is one, that TMA takes over from an epilogue that gives such tiles.

    It goes through a buffer whose rows have `row_bytes`.
    """
    for write in stores:
        dtype = write.buffer.dtype
        if write.update is Update.SET and dtype in _COPIED and write.value.axes.issuperset(axes):
            box = tile[0], min(tile[1], row_bytes // dtype.itemsize)
            with suppress(DeclinedError):
                return write, dense(name, Rows(write, *axes), box)
    return None, None
