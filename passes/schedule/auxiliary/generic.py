"""Stages for work outside regions."""

import math
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from sdpa_graph.nodes.dtypes import FLOAT, INT32
from sdpa_graph.nodes.elements import Axis, Buffer, Fold, Store, runtime_axis, slot, store
from sdpa_graph.nodes.op_table import ReduceKind
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import Contraction, Domain, Filling, Map, Reduction, SideBySide, flop
from sdpa_graph.nodes.sizes import greatest, is_traced, least
from sdpa_graph.nodes.specs import parameters as p
from sdpa_graph.nodes.specs.auxiliary import (
    MapSpec,
    MatmulSpec,
    ReductionSpec,
    SharedMapSpec,
    StridingMapSpec,
)
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import (
    ZERO,
    Parameter,
    Value,
    apply,
    cast,
    ceil_div,
    constant,
    is_constant,
)
from sdpa_graph.passes.schedule.auxiliary.live_rows import LiveRows, live_rows
from sdpa_graph.passes.schedule.grids import Grid, at_launch, tile_grid
from sdpa_graph.passes.schedule.guards import Guards
from sdpa_graph.passes.schedule.hooks import prepared
from sdpa_graph.passes.schedule.tile_sizes import power_of_two, tile_count

_TILE_ELEMENTS, _FILLED = 4096, 32768
CLEARED = 128  # elements, by each program
_FEW_COLUMNS, _MAX_COLUMNS = 128, 1024
_MATMUL_BLOCK, _MATMUL_DEPTH = 64, 32
_FOLDING = "reduce_and_map"
_WARP_SIZE, _MOST_WARPS = 32, 16
_THREAD_SHARE, _MOST_THREAD_SHARE = 32, 64  # elements
# A sequence has programs for this many times the mean length. If it is longer, they loop.
_LONGER_THAN_TYPICAL = 4
# Of a reduction from row to row: narrow tiles, so that a few heads still make many programs.
_STRIP_ROWS, _STRIP_COLUMNS = 256, 32
_STRIP = Axis("i", constant(_STRIP_ROWS))


def _blocks(domain: Domain) -> dict[Axis, int]:
    size = domain.j.size
    if is_traced(size):  # two kernels serve all its values
        size = _FEW_COLUMNS if size <= _FEW_COLUMNS else _MAX_COLUMNS
    columns = min(power_of_two(size), _MAX_COLUMNS)
    return {domain.i: min(_TILE_ELEMENTS // columns, 256), domain.j: columns}


def _grid(domain: Domain, blocks: Mapping[Axis, int]) -> Grid:
    rows, columns = (tile_count(axis, blocks[axis]) for axis in (domain.i, domain.j))
    return tile_grid(domain.b.size, domain.h.size, rows, columns)


def map_stage(
    name: str, domain: Domain, stores: Iterable[Value], blocks: Mapping[Axis, int] | None = None
) -> Stage:
    blocks = blocks or _blocks(domain)
    grid = _grid(domain, blocks)
    spec = MapSpec(
        work=grid.hook,
        block_i=blocks[domain.i],
        block_j=blocks[domain.j],
        body=Hook(stores=[*stores]),
    )
    return Stage(name, prepared(spec, Guards(blocks)), grid.programs)


def pointwise_stage(work: Map) -> Stage:
    domain, stores = work.domain, work.stores
    if not work.folds:
        return map_stage("pointwise", domain, stores)
    blocks, warps = _folding_tile(work)
    is_ragged = any(x.buffer.is_ragged for x in stores)
    if is_ragged and (live := live_rows(stores, domain.i)):
        return replace(_striding_stage(work, blocks, live), warps=warps)
    return replace(map_stage(_FOLDING, domain, stores, blocks), warps=warps)


def shared_stage(work: SideBySide) -> Stage:
    stages = [pointwise_stage(each) for each in work.maps]
    spec = None
    for stage in reversed(stages):
        assert isinstance(stage.spec, MapSpec)
        spec = SharedMapSpec(count=at_launch("programs", stage.programs), own=stage.spec, rest=spec)
    assert spec is not None
    return Stage(stages[0].name, spec, sum(stage.programs for stage in stages))


def _folding_tile(work: Map) -> tuple[dict[Axis, int], int]:
    """Its blocks, and its warps."""
    columns = power_of_two(work.domain.j.size)
    # With more threads than columns, Triton loads a row vector in the layout of the tile that
    # meets it. Otherwise it may move the whole tile into the vector's.
    warps = min(max(2 * columns // _WARP_SIZE, 4), _MOST_WARPS)
    rows = work.block or min(warps * _WARP_SIZE * _THREAD_SHARE // columns, 256)
    needed = rows * columns // (_WARP_SIZE * _MOST_THREAD_SHARE)
    return {work.domain.i: rows, work.domain.j: columns}, min(max(warps, needed), _MOST_WARPS)


def _striding_stage(work: Map, blocks: Mapping[Axis, int], live: LiveRows) -> Stage:
    """Its programs are counted by the rows in its buffers, and not by the longest sequence."""
    domain, block = work.domain, blocks[work.domain.i]
    rows = least(*(_rows_held(x.buffer) for x in work.stores if x.buffer.is_ragged))
    typical = rows // (domain.b.size * block) + 1
    tiles = least(tile_count(domain.i, block), _LONGER_THAN_TYPICAL * typical)
    grid, rest = (
        tile_grid(domain.b.size, domain.h.size, tiles, 1),
        live.stores_past_end(work.stores),
    )
    spec = StridingMapSpec(
        work=grid.hook,
        block_i=block,
        block_j=blocks[domain.j],
        bounds=Hook((Parameter("stride", tiles * block, INT32), live.end, domain.i.extent)),
        body=Hook(stores=work.stores),
        vacant=Hook(stores=rest) if rest else None,
    )
    return Stage(_FOLDING, prepared(spec, Guards(blocks)), grid.programs)


def _rows_held(buffer: Buffer) -> int:
    """By a ragged buffer, at most."""
    assert buffer.capacity is not None
    _, heads, _, features = buffer.shape
    return typing.cast(int, buffer.capacity.number) // (heads * features * buffer.dtype.itemsize)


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


def fold_hook(kind: ReduceKind, row: Axis, columns: int) -> Hook[p.Partial]:
    whole_tile = Axis("d", constant(columns))
    return Hook(Fold(kind, slot("partial", whole_tile), whole_tile, row))


def reduction_stage(work: Reduction) -> Stage:
    domain, kind, over = work.domain, work.kind, work.over
    i, j, blocks = domain.i, domain.j, _blocks(domain)
    if over is i:
        blocks = {i: _STRIP_ROWS, j: min(blocks[j], _STRIP_COLUMNS)}
    guards = Guards(blocks)
    fold: Hook[p.Partial] | None = None
    if over is i:
        fold = Hook(Fold(kind, slot("partial", _STRIP), _STRIP, _STRIP))
    elif over is j:
        fold = fold_hook(kind, i, blocks[j])
    term = guards.within(work.term, [over], kind.identity) if fold else work.term
    tiles = (1 if axis is over else tile_count(axis, blocks[axis]) for axis in (i, j))
    grid = tile_grid(domain.b.size, domain.h.size, *tiles)
    spec = ReductionSpec(
        work=grid.hook,
        block_i=blocks[i],
        block_j=blocks[j],
        steps_down=over is i,
        steps=Hook(_steps(work, blocks.get(over, 1))),
        identity=Hook(constant(kind.identity, FLOAT)),
        accumulate=Hook(apply(kind.op, slot("partial", i, j), term)),
        fold=fold,
        finish=Hook(stores=work.stores),
    )
    return Stage(work.name, prepared(spec, guards), grid.programs, warps=8 if over is i else 4)


def _steps(work: Reduction, block: int) -> Value:
    """They end with the live rows, if the others add nothing."""
    live = live_rows([work.term], work.over) if work.over is work.domain.i else None
    if live and is_constant(live.past_end(work.term), work.kind.identity):
        return ceil_div(live.end, block)
    return Parameter("steps", tile_count(work.over, block), INT32)


def matmul_stage(work: Contraction, target: Target) -> Stage:
    domain, product = work.domain, work.product
    i, j, k = domain.i, domain.j, product.feature
    blocks = {i: _MATMUL_BLOCK, j: _MATMUL_BLOCK, k: _MATMUL_DEPTH}
    guards, grid = Guards(blocks), _grid(domain, blocks)
    spec = MatmulSpec(
        work=grid.hook,
        block_i=blocks[i],
        block_j=blocks[j],
        block_k=blocks[k],
        fp32_precision=target.fp32_precision,
        steps=at_launch("steps", tile_count(k, _MATMUL_DEPTH)),
        left=Hook(guards.within(product.rows, [i, k], 0)),
        right=Hook(guards.within(product.columns, [k, j], 0)),
        finish=Hook(stores=work.stores),
    )
    work_done = flop(domain, [product])
    return Stage("matmul", prepared(spec, guards), grid.programs, pipeline_depth=2, flop=work_done)
