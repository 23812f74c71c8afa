"""Where lengths, starts and page ids are checked: in a forward kernel, or in a stage apart."""

from collections.abc import Sequence
from dataclasses import replace
from math import nan

from sdpa_graph.nodes.dtypes import INT32, INT64
from sdpa_graph.nodes.elements import Axis, Buffer, Load, Scan, Store, store
from sdpa_graph.nodes.op_table import ReduceKind
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import ForwardRegion, Screening
from sdpa_graph.nodes.reports import MAILBOX
from sdpa_graph.nodes.sizes import greatest
from sdpa_graph.nodes.specs.auxiliary import CheckSpec
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import (
    FALSE,
    ONE,
    ZERO,
    Parameter,
    Value,
    constant,
    equal,
    rewrite,
    substitute,
    where,
)
from sdpa_graph.passes.schedule.auxiliary.generic import CLEARED, zeroing
from sdpa_graph.passes.schedule.auxiliary.scans import Scans, scans_in
from sdpa_graph.passes.schedule.guards import Guards
from sdpa_graph.passes.schedule.hooks import prepared
from sdpa_graph.passes.schedule.tile_sizes import tile_count
from sdpa_graph.passes.simplify.identities import simplify

_WARPS = 2
# A thread waits for memory at each entry of a scan, so a longer one takes all the warps it can.
_SHORT_SCAN = 256
_SEQUENCES_A_PROGRAM = 1024
_TABLED_A_PROGRAM = 32 * _WARPS  # a thread that took several would run long, cold code
_NOTHING = constant(0, INT64)


def _report(work: Screening) -> Store:
    return store(MAILBOX, (ZERO,), work.word, mask=~equal(work.code, 0))


def check_stage(work: Screening, cleared: Sequence[Buffer], target: Target) -> Stage:
    """It also zeroes the buffers `cleared`, which saves their launch."""
    b, zeros = work.b, zeroing(cleared)
    # Where all sequences share a verdict, a program that finds it serves many.
    block = 1 if b in work.code.axes else _SEQUENCES_A_PROGRAM
    is_long = any(scan.over.size > _SHORT_SCAN for scan in scans_in([work.code]))
    warps = target.most_warps if is_long else _WARPS
    block_cleared = CLEARED * warps // _WARPS
    guards = Guards(dict.fromkeys(zeros, block_cleared) | ({b: block} if block > 1 else {}))
    scans = Scans([*work.verdict, _report(work)])
    table_block = min(block, _TABLED_A_PROGRAM)
    checking = tile_count(b, block)
    busy = checking + tile_count(b, table_block) * bool(work.table)
    spec = CheckSpec(
        shares=Hook((Parameter("checking", checking, INT32), Parameter("busy", busy, INT32))),
        block_checked=block,
        checks=scans.spec(warps, verdict=scans.stores),
        block_tabled=table_block,
        table=Hook(stores=work.table),
        block_cleared=block_cleared,
        clear=Hook(stores=[*zeros.values()]),
    )
    programs = greatest(busy, *(tile_count(i, block_cleared) for i in zeros))
    return Stage("check", prepared(spec, guards), programs, warps=warps, releases_next=True)


def hosting(region: ForwardRegion, work: Screening) -> ForwardRegion:
    """The region with the check inside it, which saves a launch."""
    scans = scans_in([work.code])
    # This kernel packs nothing into workspace, so a bound on the sum of the lengths is harmless.
    sums: dict[Value, Value] = {x: _NOTHING for x in scans if x.kind is ReduceKind.SUM}
    stored = {write.buffer: simplify(write.value, sums) for write in (*work.verdict, *work.table)}

    def computed(value: Value) -> Value:
        if not isinstance(value, Load) or value.buffer not in stored:
            return value
        return substitute(stored[value.buffer], {work.b: value.indices[0]})

    def inlined(value: Value) -> Value:
        return rewrite(value, computed)

    report = substitute(simplify(_report(work), sums), {} if work.b.size > 1 else {work.b: ZERO})
    stores = [
        x for x in map(inlined, (*region.accumulation.stores, report)) if isinstance(x, Store)
    ]
    accumulation, softmax = region.accumulation, region.softmax
    return ForwardRegion(
        region.domain,
        tuple(
            replace(x, rows=inlined(x.rows), columns=inlined(x.columns)) for x in region.products
        ),
        softmax and replace(softmax, score=inlined(softmax.score)),
        replace(
            accumulation,
            weight=inlined(accumulation.weight),
            operand=inlined(accumulation.operand),
            stores=tuple(stores),
        ),
    )


def scanned_in_parts(
    stores: Sequence[Store], part: Axis, total: Value | None
) -> tuple[list[Store], Value, tuple[Store, ...]]:
    """(what each part reports, the factor of its sums, the stores that are left for afterwards)."""
    reports = [write for write in stores if write.buffer is MAILBOX]
    if not reports:
        return [], ONE, tuple(stores)
    (report,) = reports
    shares: dict[Value, Value] = {}
    for scan in scans_in(reports):
        count = Parameter("share", -(-scan.over.size // part.size), INT32)
        first = part * count
        is_own = (scan.over >= first) & (scan.over < first + count)
        shares[scan] = Scan(scan.kind, scan.term, scan.condition & is_own, scan.over, first, count)
    own = substitute(report, shares)
    assert isinstance(own, Store)
    is_spoilt = FALSE if total is None else ~equal(total, total)
    (is_sound,) = report.mask.operands
    rest = (substitute(x, {is_sound: ~is_spoilt}) for x in stores if x is not report)
    return [own], where(own.mask, nan, 1.0), tuple(x for x in rest if isinstance(x, Store))
