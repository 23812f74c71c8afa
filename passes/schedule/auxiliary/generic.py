"""Stages for work outside regions."""

import math
from collections.abc import Iterable, Mapping, Sequence

from sdpa_graph.nodes.dtypes import FLOAT, INT32
from sdpa_graph.nodes.elements import Axis, Buffer, Fold, Store, runtime_axis, slot, store
from sdpa_graph.nodes.op_table import ReduceKind
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import Contraction, Domain, Filling, Map, Reduction, flop
from sdpa_graph.nodes.sizes import greatest, is_traced
from sdpa_graph.nodes.specs import parameters as p
from sdpa_graph.nodes.specs.auxiliary import MapSpec, MatmulSpec, ReductionSpec
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import ZERO, Parameter, Value, apply, cast, constant
from sdpa_graph.passes.schedule.grids import Grid, at_launch, tile_grid
from sdpa_graph.passes.schedule.guards import Guards
from sdpa_graph.passes.schedule.hooks import prepared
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


def _grid(domain: Domain, blocks: Mapping[Axis, int], whole_rows: bool = False) -> Grid:
    rows, columns = (tile_count(axis, blocks[axis]) for axis in (domain.i, domain.j))
    return tile_grid(domain.b.size, domain.h.size, rows, 1 if whole_rows else columns)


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


def fold_hook(kind: ReduceKind, row: Axis, columns: int) -> Hook[p.Partial]:
    whole_tile = Axis("d", constant(columns))
    return Hook(Fold(kind, slot("partial", whole_tile), whole_tile, row))


def reduction_stage(work: Reduction) -> Stage:
    domain, kind = work.domain, work.kind
    i, j, blocks = domain.i, domain.j, _blocks(domain)
    guards, along_rows = Guards(blocks), work.over is j
    term = guards.within(work.term, [j], kind.identity) if along_rows else work.term
    grid = _grid(domain, blocks, whole_rows=along_rows)
    spec = ReductionSpec(
        work=grid.hook,
        block_i=blocks[i],
        block_j=blocks[j],
        steps=at_launch("steps", tile_count(j, blocks[j]) if along_rows else work.over.size),
        identity=Hook(constant(kind.identity, FLOAT)),
        accumulate=Hook(apply(kind.op, slot("partial", i, j), term)),
        fold=fold_hook(kind, i, blocks[j]) if along_rows else None,
        finish=Hook(stores=work.stores),
    )
    return Stage(work.name, prepared(spec, guards), grid.programs)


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
