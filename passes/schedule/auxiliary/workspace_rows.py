"""Where a sequence's rows lie in workspace: apart, or packed if their total has a known bound."""

import typing
from dataclasses import dataclass

from sdpa_graph.nodes.dtypes import FLOAT, INT32
from sdpa_graph.nodes.elements import Axis, load, runtime_axis, scratch, slot, store
from sdpa_graph.nodes.op_table import Op, ReduceKind
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import Domain, Reduction
from sdpa_graph.nodes.values import (
    ZERO,
    Parameter,
    Pointwise,
    Value,
    cast,
    ceil_div,
    maximum,
    minimum,
    substitute,
    where,
)
from sdpa_graph.passes.schedule.auxiliary.generic import reduction_stage
from sdpa_graph.passes.schedule.tile_sizes import tile_count
from sdpa_graph.passes.simplify.identities import conjuncts

# The starts are summed in fp32.
_MAX_TILES = 2**24


@dataclass(frozen=True)
class PackedRows:
    """Each sequence has `count` rows from `start`, in whole tiles. `stage` finds the starts."""

    start: Value
    count: Value
    capacity: int
    stage: Stage


def pack_sequences(b: Axis, row: Axis, block: int, keep: Value) -> PackedRows | None:
    """Packed rows, if `keep` ends at lengths with a bound on their sum, and that saves memory."""
    for condition in conjuncts(keep):
        match condition:
            case Pointwise(op=Op.LT, args=(x, Pointwise(op=Op.SHARE, args=(_, total)) as length)):
                assert isinstance(total, Parameter)
                tiles = typing.cast(int, total.number) // block + b.size
                is_smaller = tiles < min(b.size * tile_count(row, block), _MAX_TILES)
                if x is row and length.axes == {b} and is_smaller:
                    return _packed(b, minimum(length, row.extent), block, tiles)
    return None


def live_tiles(b: Axis, row: Axis, block: int, keep: Value) -> Value | None:
    """The rows in the tiles that a loop under `keep` may read, if sequences have lengths."""
    for condition in conjuncts(keep):
        match condition:
            case Pointwise(op=Op.LT, args=(x, length)) if x is row and length.axes == {b}:
                return _tiles(minimum(length, row.extent), block) * block
    return None


def _tiles(length: Value, block: int) -> Value:
    """Even an empty sequence has one, because a kernel may read it before it looks at the mask."""
    return maximum(ceil_div(length, block), 1)


def _packed(b: Axis, length: Value, block: int, capacity: int) -> PackedRows:
    tiles = _tiles(length, block)
    starts = scratch("first_tiles", INT32, (b.size,))
    own, earlier, one = runtime_axis("i", b.size), runtime_axis("d", b.size), runtime_axis("b", 1)
    term = where(earlier < own, cast(substitute(tiles, {b: earlier}), FLOAT), 0.0)
    total = slot("acc", own)
    stores = (store(starts, (own,), cast(total, INT32)),)
    domain = Domain(one, one, own, earlier)
    work = Reduction("sequence_starts", domain, ReduceKind.SUM, term, earlier, total, stores)
    # Lengths that break their bound are reported, and stay inside the workspace.
    start = maximum(
        minimum(load(starts, (b,)), Parameter("capacity", capacity, INT32) - tiles), ZERO
    )
    return PackedRows(start * block, tiles * block, capacity * block, reduction_stage(work))
