"""Stages for work outside regions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from sdpa_graph.nodes.dtypes import FLOAT, INT32
from sdpa_graph.nodes.elements import Axis, Buffer, Fold, Store, runtime_axis, slot, store
from sdpa_graph.nodes.plan import Skeleton, Stage
from sdpa_graph.nodes.regions import Contraction, Domain, Filling, Map, Reduction
from sdpa_graph.nodes.sizes import greatest, is_traced
from sdpa_graph.nodes.values import ZERO, Parameter, Value, apply, cast, constant
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.tile_sizes import power_of_two, tile_count

_TILE_ELEMENTS, _FILLED = 4096, 32768
CLEARED = 128  # elements, by each program
_FEW_COLUMNS, _MAX_COLUMNS = 128, 1024
_MATMUL_BLOCK, _MATMUL_DEPTH = 64, 32


def _blocks(domain: Domain) -> dict[Axis, int]:
    size = domain.j.size
    if is_traced(size):  # two kernels serve all its values
        size = _FEW_COLUMNS if size <= _FEW_COLUMNS else _MAX_COLUMNS
    columns = min(power_of_two(size), _MAX_COLUMNS)
    return {domain.i: min(_TILE_ELEMENTS // columns, 256), domain.j: columns}


def tiled_stage(
    name: str,
    skeleton: Skeleton,
    domain: Domain,
    blocks: Mapping[Axis, int],
    hooks: Hooks,
    steps: int = 1,
    **settings: int,
) -> Stage:
    """One program for each tile of the domain, or each row of tiles where j is reduced."""
    row_tiles = tile_count(domain.i, blocks[domain.i])
    column_tiles = tile_count(domain.j, blocks[domain.j])
    if skeleton is Skeleton.REDUCE_ROWS:
        steps, column_tiles = column_tiles, 1
    return Stage(
        name,
        skeleton,
        domain.b.size * domain.h.size * row_tiles * column_tiles,
        hooks.finished(),
        settings={"block_i": blocks[domain.i], "block_j": blocks[domain.j], **settings},
        sizes={
            "heads": domain.h.size,
            "row_tiles": row_tiles,
            "column_tiles": column_tiles,
            "steps": steps,
        },
    )


def map_stage(
    name: str, domain: Domain, stores: Iterable[Value], blocks: Mapping[Axis, int] | None = None
) -> Stage:
    blocks = blocks or _blocks(domain)
    hooks = Hooks(blocks)
    hooks.add("body", "b h i d", stores=stores)
    return tiled_stage(name, Skeleton.MAP, domain, blocks, hooks)


def pointwise_stage(work: Map) -> Stage:
    return map_stage("pointwise", work.domain, work.stores)


def _element(buffer: Buffer, number: Value) -> list[Value]:
    """The coordinates of a buffer's nth element, with no size compiled in."""
    at: list[Value] = [ZERO] * len(buffer.shape)
    first, *others = [axis for axis, size in enumerate(buffer.shape) if size > 1] or [0]
    for axis in reversed(others):
        size = Parameter(f"{buffer.name}_size_{axis}", buffer.shape[axis], INT32)
        at[axis], number = number % size, number // size
    at[first] = number
    return at


def zeroing(buffers: Sequence[Buffer]) -> dict[Axis, Store]:
    """For each buffer, an axis that numbers its elements, and the store of zeros along it."""
    rows = (
        Axis("i", Parameter(f"count_{n}", math.prod(buffer.shape), INT32))
        for n, buffer in enumerate(buffers)
    )
    return {
        i: store(buffer, _element(buffer, i), cast(constant(0.0), buffer.dtype))
        for buffer, i in zip(buffers, rows, strict=True)
    }


def clear_stage(buffers: Sequence[Buffer]) -> Stage:
    """Zeroes the buffers that later stages add to, or take maxima into."""
    one, stores = Axis("d", constant(1)), zeroing(buffers)
    domain = Domain(one, one, max(stores, key=lambda axis: axis.size), one)
    return map_stage("clear", domain, stores.values(), {**dict.fromkeys(stores, CLEARED), one: 1})


def fill_stage(work: Filling) -> Stage:
    """Its tiles are large, since most have nothing to write."""
    domains = work.stores.values()
    widest = max((each.j for each in domains), key=lambda d: d.size)
    columns = power_of_two(widest.size)
    heads = runtime_axis("h", greatest(*(each.h.size for each in domains)))
    rows = runtime_axis("i", greatest(*(each.i.size for each in domains)))
    blocks = dict.fromkeys([rows, *(each.i for each in domains)], min(_FILLED // columns, 1024))
    blocks |= dict.fromkeys((each.j for each in domains), columns)
    return map_stage("fill", Domain(runtime_axis("b", 1), heads, rows, widest), work.stores, blocks)


def reduction_stage(work: Reduction) -> Stage:
    domain, kind = work.domain, work.kind
    blocks = _blocks(domain)
    hooks = Hooks(blocks)
    partial = slot("partial", domain.i, domain.j)
    along_rows = work.over is domain.j
    term = hooks.within(work.term, [domain.j], kind.identity) if along_rows else work.term
    hooks.add("identity", "", constant(kind.identity, FLOAT))
    hooks.add("accumulate", "b h i d r partial", apply(kind.op, partial, term))
    if along_rows:
        whole_tile = Axis("d", constant(blocks[domain.j]))
        hooks.add("fold", "partial", Fold(kind, slot("partial", whole_tile), whole_tile, domain.i))
    hooks.add("finish", "b h i d acc", stores=work.stores)
    skeleton = Skeleton.REDUCE_ROWS if along_rows else Skeleton.REDUCE_TILES
    return tiled_stage(work.name, skeleton, domain, blocks, hooks, work.over.size)


def matmul_stage(work: Contraction) -> Stage:
    domain, product = work.domain, work.product
    k = product.feature
    blocks = {domain.i: _MATMUL_BLOCK, domain.j: _MATMUL_BLOCK, k: _MATMUL_DEPTH}
    hooks = Hooks(blocks)
    hooks.add("left", "b h i k", hooks.within(product.rows, [domain.i, k], 0))
    hooks.add("right", "b h k d", hooks.within(product.columns, [k, domain.j], 0))
    hooks.add("finish", "b h i d acc", stores=work.stores)
    steps = tile_count(k, _MATMUL_DEPTH)
    stage = tiled_stage("matmul", Skeleton.MATMUL, domain, blocks, hooks, steps, block_k=blocks[k])
    flop = 2 * math.prod(axis.size for axis in (domain.b, domain.h, domain.i, domain.j, k))
    return replace(stage, flop=flop, pipeline_depth=2)
