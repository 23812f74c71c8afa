"""Stages for a forward region on Hopper."""

from functools import partial

from sdpa_graph.nodes.dtypes import FP8
from sdpa_graph.nodes.elements import Store, Update, slot, store
from sdpa_graph.nodes.plan import Skeleton, Stage
from sdpa_graph.nodes.regions import ForwardRegion
from sdpa_graph.nodes.sizes import least
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import ZERO
from sdpa_graph.passes.schedule.forward import sharers, spread
from sdpa_graph.passes.schedule.forward_loop import FINISH, ForwardLoop, epilogue
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.hopper.copies import (
    KEY_BLOCK,
    WARPGROUP_ROWS,
    Copies,
    NotForHopperError,
    check_operands,
)
from sdpa_graph.passes.schedule.products import flop
from sdpa_graph.passes.schedule.staging import Staging, accumulator_order, heads_sharing
from sdpa_graph.passes.schedule.tile_sizes import tile_count
from sdpa_graph.passes.schedule.workspace_rows import pack_sequences
from sdpa_graph.passes.simplify.factors import split_factor
from sdpa_graph.passes.simplify.identities import simplify

_QUERY_BLOCK = 2 * WARPGROUP_ROWS


def hopper_stages(region: ForwardRegion, target: Target) -> list[Stage]:
    if len(region.products) > 1:
        raise NotForHopperError("it sums a function of two products row by row")
    return spread(region, sharers(target), partial(_hopper, target=target), copies_rows=True)


def _amax_by_rows(region: ForwardRegion, write: Store) -> Store:
    """An amax of the scaled sums needs only each row's largest sum, which the kernel supplies."""
    core, factor = split_factor(simplify(write.value), region.drain.feature)
    if write.update is not Update.AMAX or core is not region.drain.result:
        return write
    largest = slot("largest", region.domain.i)
    return store(write.buffer, write.indices, largest * factor, write.update)


def _hopper(name: str, region: ForwardRegion, target: Target) -> list[Stage]:
    domain, (product,), drain = region.domain, region.products, region.drain
    i, j, d = domain.i, domain.j, drain.feature
    dtypes = [product.rows.dtype, product.columns.dtype, drain.operand.dtype, drain.weight_type]
    dtype = check_operands(dtypes, [product.feature, d])
    loop = ForwardLoop(name, region, _QUERY_BLOCK, KEY_BLOCK, always_reads=True)
    copies = Copies(domain)
    copies.operand("q", product.rows, i, d, WARPGROUP_ROWS)
    copies.operand("k", product.columns, j, d, KEY_BLOCK)
    group = heads_sharing(drain.operand, domain.h)
    rows = pack_sequences(domain.b, j, KEY_BLOCK, loop.keep)
    staging = Staging(domain, j, KEY_BLOCK, accumulator_order, group, rows)
    if dtype in FP8:
        transposed = staging.transposed("v_transposed", drain.operand, d, KEY_BLOCK)
        copies.workspace("v", transposed, (d.size, KEY_BLOCK), staging)
    else:
        copies.operand("v", drain.operand, j, d, KEY_BLOCK)
    copied = copies.result("o", drain.stores, i, d, lambda t: t.is_float and t.itemsize <= 2)

    hooks = Hooks({i: _QUERY_BLOCK, j: KEY_BLOCK, d: d.size}, domain)
    copies.add_hooks(hooks)
    settings = loop.add_hooks(hooks)
    others = [_amax_by_rows(region, write) for write in drain.stores if write is not copied]
    hooks.add(
        "finish",
        f"{FINISH} largest",
        ZERO if copied is None else epilogue(region, copied.value),
        [epilogue(region, write) for write in others],
    )

    # Where the work varies from tile to tile, a program takes a long one and a short one together.
    row_tiles = tile_count(i, _QUERY_BLOCK)
    tiles = domain.b.size * domain.heads * row_tiles
    run = 2 if loop.tiles.is_uneven and row_tiles > 1 and tiles > target.processors else 1
    settings |= {"copies_o": copied is not None, "ring": 2 if dtype.itemsize * d.size > 128 else 4}
    # FP8 has a second accumulator, which leaves no registers for Q at the larger head size.
    q_in_registers = not (dtype in FP8 and d.size == 128)
    # A Q that stays in shared memory is in use to the end, so the next one needs blocks of its own.
    settings |= {"q_in_registers": q_in_registers, "q_ring": 2 if q_in_registers else 4}
    stage = Stage(
        name,
        Skeleton.HOPPER_FORWARD,
        least(target.processors, -(-tiles // run)),
        hooks.finished(),
        settings,
        {"heads": domain.heads, "row_tiles": row_tiles, "tiles": tiles, "run": run},
        copies.maps,
        flop=flop(domain, [product, drain]),
    )
    return [*loop.tiles.stages, *staging.stages("fwd_transpose_v"), stage]
