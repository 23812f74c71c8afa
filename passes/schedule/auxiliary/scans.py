"""The loop that takes a stage's scans, such as that of a page table for ids out of range."""

from collections.abc import Iterable, Sequence
from functools import reduce

from sdpa_graph.nodes.elements import Scan, Slot, Store, runtime_axis
from sdpa_graph.nodes.op_table import ReduceKind
from sdpa_graph.nodes.reports import MAILBOX
from sdpa_graph.nodes.specs.auxiliary import ChecksSpec, ReportSpec, ScanSpec
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.values import FALSE, ZERO, Value, maximum, minimum, walk, where
from sdpa_graph.passes.schedule.guards import Guards
from sdpa_graph.passes.schedule.masks.bounds import loop_bounds
from sdpa_graph.passes.simplify.identities import simplify

_THREADS = 32
_NO_TILE = runtime_axis("unused", 1)


def scans_in(values: Iterable[Value]) -> list[Scan]:
    return [value for value in walk(values) if isinstance(value, Scan)]


def _span(scan: Scan) -> tuple[Value, Value]:
    """Outside it, the scan's condition is false."""
    start, _, _, stop = loop_bounds(
        simplify(scan.condition) & scan.over.in_range, scan.over, _NO_TILE
    )
    return start, stop


class Scans:
    """`stores` read what the loop has `found`: first the largest of all its maxima, then each sum.

    So the maxima must be used only through their own maximum.
    """

    def __init__(self, stores: Iterable[Value]) -> None:
        stores = list(stores)
        self._scans = scans_in(stores)
        self._sums = [scan for scan in self._scans if scan.kind is ReduceKind.SUM]
        places = dict.fromkeys(self._scans, 0) | {x: n for n, x in enumerate(self._sums, 1)}
        slots: dict[Value, Value] = {x: Slot(f"found[{n}]", x.dtype, ()) for x, n in places.items()}
        stores = [simplify(write, slots) for write in stores] if slots else stores
        self._reports = [x for x in stores if isinstance(x, Store) and x.buffer is MAILBOX]
        self.stores = [write for write in stores if write not in self._reports]

    def spec(self, warps: int, verdict: Sequence[Value] = ()) -> ChecksSpec:
        """The stores of a `verdict` go with the search for a fault, and share its work."""
        has_fault = self._reports[0].mask if self._reports else FALSE
        report = ReportSpec(has_fault=Hook(has_fault, verdict), send=Hook(stores=self._reports))
        return ChecksSpec(
            scan=self._scan(_THREADS * warps) if self._scans else None,
            report=report if self._reports or verdict else None,
        )

    def _scan(self, width: int) -> ScanSpec:
        guards = Guards(dict.fromkeys((scan.over for scan in self._scans), width))
        terms = {
            scan: guards.guarded(where(scan.condition & scan.over.in_range, scan.term, 0))
            for scan in self._scans
        }
        maxima = [term for scan, term in terms.items() if scan not in self._sums]
        largest = reduce(maximum, maxima) if maxima else ZERO
        starts, stops = zip(*map(_span, self._scans), strict=True)
        return ScanSpec(
            width=width,
            origin=Hook(reduce(minimum, (x.origin for x in self._scans))),
            count=Hook(reduce(maximum, (x.count for x in self._scans))),
            span=Hook((reduce(minimum, starts), reduce(maximum, stops))),
            terms=Hook((largest, *(terms[scan] for scan in self._sums))),
        )
