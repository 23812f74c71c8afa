"""The loop that takes a stage's scans, such as that of a page table for ids out of range."""

from collections.abc import Iterable, Sequence
from functools import reduce

from sdpa_graph.nodes.elements import Scan, Slot, Store, runtime_axis
from sdpa_graph.nodes.ops import ReduceKind
from sdpa_graph.nodes.plan import Setting
from sdpa_graph.nodes.reports import MAILBOX
from sdpa_graph.nodes.values import FALSE, ZERO, Value, maximum, minimum, walk, where
from sdpa_graph.passes.schedule.hooks import Hooks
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

    def add_hooks(
        self, hooks: Hooks, warps: int, verdict: Sequence[Value] = ()
    ) -> dict[str, Setting]:
        """A report has a hook of its own, so that a sound call never fetches its instructions.

        The stores of a `verdict` go with the search for a fault, and share its work.
        """
        reports = bool(self._reports or verdict)
        if reports:
            has_fault = self._reports[0].mask if self._reports else FALSE
            hooks.add("has_fault", "b h found", has_fault, verdict)
            hooks.add("report", "b h found", stores=self._reports)
        settings: dict[str, Setting] = {"reports": reports, "scans": 0}
        if not self._scans:
            return settings
        width = _THREADS * warps
        axes = dict.fromkeys((scan.over for scan in self._scans), width)
        guard = Hooks(axes)
        terms = {
            scan: guard.guarded(where(scan.condition & scan.over.in_range, scan.term, 0))
            for scan in self._scans
        }
        maxima = [term for scan, term in terms.items() if scan not in self._sums]
        starts, stops = zip(*map(_span, self._scans), strict=True)
        hooks.add("scan_origin", "b h", reduce(minimum, (x.origin for x in self._scans)))
        hooks.add("scan_count", "", reduce(maximum, (x.count for x in self._scans)))
        hooks.add("scan_span", "b h", (reduce(minimum, starts), reduce(maximum, stops)))
        largest = reduce(maximum, maxima) if maxima else ZERO
        hooks.add("scan_terms", "b h n", (largest, *(terms[scan] for scan in self._sums)))
        return settings | {"scans": 1 + len(self._sums), "scan_width": width}
