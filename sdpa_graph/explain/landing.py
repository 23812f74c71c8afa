"""Follows each primitive through fusion and scheduling, to the hooks in which it landed.

A primitive is read as element expressions, and each rewrite of those is on record. It has landed
in every hook that holds one of their descendants. One that has none left was merged into its
readers, as the first product of `(s * a) * b` is once that has become `s * (a * b)`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from sdpa_graph.explain.sites import Handovers, Kind, Site, is_given, sites_of
from sdpa_graph.nodes import provenance
from sdpa_graph.nodes.checks import Check
from sdpa_graph.nodes.elements import Slot
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.plan import Plan
from sdpa_graph.nodes.primitives import (
    Amax,
    Broadcast,
    Matmul,
    Program,
    Reduce,
    Repeat,
    Reshape,
    Scatter,
    Slice,
    Transpose,
)
from sdpa_graph.nodes.provenance import Provenance
from sdpa_graph.nodes.regions import ForwardRegion, Work
from sdpa_graph.nodes.reports import MAILBOX
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import Constant, Pointwise, Value, walk
from sdpa_graph.passes.pipeline import fused, lower, scheduled
from sdpa_graph.passes.simplify.identities import simplify_last

VIEWS = (Transpose, Reshape, Broadcast, Slice, Repeat)


class Fate(Enum):
    KEPT = auto()  # the same operation is there
    FOLDED = auto()  # it is part of other arithmetic, of a constant or of an address
    DROPPED = auto()  # it changes nothing there, so no code was made for it


Fates = dict[Site, Fate]


@dataclass(frozen=True)
class Landings:
    """`fates` has the primitives that take operands, in the program's order."""

    program: Program
    plan: Plan
    record: Provenance
    sites: list[Site]  # the hooks and the feeds, with or without primitives
    handovers: Handovers
    fates: dict[Value, Fates]


def landings(graph: Graph, target: Target, portable: bool = False) -> Landings:
    """Plans a valid graph once more, on the record."""
    with provenance.recording() as record:
        program = lower(graph)
        fusion = fused(program, target, portable)
        plan = scheduled(fusion, target, portable)
    sites: dict[Work | None, list[Site]] = defaultdict(list)
    for number, stage in enumerate(plan.stages):
        work = None if stage.work_number is None else fusion.work[stage.work_number]
        sites[work] += sites_of(number, stage, work)
    every_site = [site for own in sites.values() for site in own]
    for host, screening in fusion.hosts.items():
        sites.setdefault(screening, sites[host])

    # The starts and lengths of ragged tensors are read too, although no output is made of them.
    sizes = (x for each in program.ragged.values() for x in (each.start, *each.lengths.values()))
    live = walk([*program.values, *(x for x in sizes if x in record.elements)])
    fates: dict[Value, Fates] = {value: {} for value in live if value.operands}
    handovers, identities = Handovers(every_site, record), _identities(record)
    for work in fusion.work:
        main = max((site.stage for site in sites[work]), key=lambda n: plan.stages[n].flop)
        search = _Search(record, work, sites[work], main, handovers, identities)
        for value, found in search.run(fates).items():
            fates[value] |= found
    return Landings(program, plan, record, every_site, handovers, fates)


@dataclass(frozen=True)
class _Identity:
    """What simplifying does to a primitive of which nothing is left, and the operands it spares."""

    fate: Fate
    spared: set[Value]


def _identities(record: Provenance) -> dict[Value, _Identity]:
    simple: dict[Value, Value] = {}
    fates: dict[Value, Fate] = {}
    for x in walk(element for elements in record.elements.values() for element in elements):
        operands = [simple[operand] for operand in x.operands]
        simple[x] = simplify_last(x.with_operands(operands)) if operands else x
        if simple[x] in {*operands, *(part for operand in operands for part in operand.operands)}:
            fates[x] = Fate.DROPPED
        elif isinstance(simple[x], Constant):
            fates[x] = Fate.FOLDED

    def results(value: Value) -> set[Value]:
        return {simple[x] for x in record.elements.get(value, ())}

    identities: dict[Value, _Identity] = {}
    for value, elements in record.elements.items():
        outcomes = {fates.get(x) for x in elements if _is(x, _op(value))}
        if isinstance(value, Pointwise) and outcomes and None not in outcomes:
            spared = {x for x in value.operands if not results(value).isdisjoint(results(x))}
            fate = Fate.FOLDED if Fate.FOLDED in outcomes else Fate.DROPPED
            identities[value] = _Identity(fate, spared)
    return identities


def _op(value: Value) -> Op | None:
    return value.op if isinstance(value, Pointwise) else None


def _is(value: Value, op: Op | None) -> bool:
    return op is None or _op(value) is op


class _Search:
    """Places the primitives of one piece of fused work. `main` is the stage that has its loop."""

    def __init__(
        self,
        record: Provenance,
        work: Work,
        sites: Sequence[Site],
        main: int,
        handovers: Handovers,
        identities: Mapping[Value, _Identity],
    ) -> None:
        self._record, self._contents = record, record.contents[work]
        self._sites, self._main = sites, main
        self._handovers, self._identities = handovers, identities
        amaxes = (value for value, _ in self._contents.stored if isinstance(value, Amax))
        self._members = {*self._contents.members, *amaxes}
        self._holders: dict[Value, list[Site]] = defaultdict(list)
        for site in sites:
            for value in site.values:
                if not is_given(value):
                    self._holders[value].append(site)
        self._has_softmax = isinstance(work, ForwardRegion) and work.softmax is not None
        self._reducer = Site(main, Kind.SOFTMAX if self._has_softmax else Kind.REDUCTION)

    def run(self, program_order: Iterable[Value]) -> dict[Value, Fates]:
        # A check takes a bound on a sum apart, and does not read it.
        checks = (value for value in self._members if isinstance(value, Check))
        bounds = (x for check in checks for x in check.operands if x not in self._record.elements)
        own = {*self._members, *self._contents.inlined, *bounds}
        primitives = [value for value in program_order if value in own]
        readers: dict[Value, list[Value]] = defaultdict(list)
        tiles: set[Value] = set()
        for value in primitives:
            for operand in value.operands:
                readers[operand].append(value)
            if isinstance(value, Matmul) or not tiles.isdisjoint(value.operands):
                tiles.add(value)

        found: dict[Value, Fates] = {}
        for value in reversed(primitives):
            wanted = {reader: found[reader] for reader in readers[value]}
            found[value] = (
                self._anchored(value)
                or self._placed(value, wanted, is_tile=value in tiles)
                or dict.fromkeys(self._storing(value), self._merged(value))
            )
        return found

    def _anchored(self, value: Value) -> Fates:
        """What a kernel is built around is the skeleton's work, or else ends in a hook's store."""
        if isinstance(value, Matmul):
            return {Site(self._main, Kind.MATMUL): Fate.KEPT}
        if value in self._members and isinstance(value, Reduce):
            return {self._reducer: Fate.KEPT}
        if value in self._members and isinstance(value, Amax | Scatter | Check):
            return dict.fromkeys(self._storing(value), Fate.KEPT)
        return {}

    def _placed(self, value: Value, readers: Mapping[Value, Fates], is_tile: bool) -> Fates:
        """Where it was followed to, and with each reader that none of those sites supplies."""
        followed = self._followed(value, is_tile)
        is_mask = is_tile and _is(value, Op.SELECT) and {*followed.values()} == {Fate.FOLDED}
        if is_mask:  # It was followed by its condition, which other masks may share.
            reading = [site for site in followed if any(site in at for at in readers.values())]
            masked = {site for x in value.operands[1:] for site in self._followed(x, is_tile=True)}
            masking = reading or [site for site in followed if site in masked] or [*followed][:1]
            followed = dict.fromkeys(masking, Fate.FOLDED)

        fates = dict(followed)
        for reader, sites in readers.items():
            for site, reader_fate in sites.items():
                is_supplied = any(self._handovers.supplies(x, site, reader) for x in followed)
                if site in followed or is_supplied:
                    continue
                fate = self._beside(value, reader, site, reader_fate)
                if is_mask:  # a hook for interior tiles
                    fate = Fate.DROPPED
                if fates.get(site, Fate.DROPPED) is Fate.DROPPED:
                    fates[site] = fate
        return fates

    def _followed(self, value: Value, is_tile: bool) -> Fates:
        if isinstance(value, VIEWS) or value in self._identities:
            return {}
        # A selection folds into its condition, but only one on tiles is the mask that this serves.
        with_folds = is_tile or not value.dtype.is_float
        elements = self._record.elements.get(value, ())
        descendants = self._record.descendants(elements, is_given, with_folds)
        found: Fates = {}
        for element, is_whole in descendants.items():
            for site in self._holders.get(element, ()):
                if is_whole and site.kind is Kind.HOOK and _is(element, _op(value)):
                    found[site] = Fate.KEPT
                found.setdefault(site, Fate.FOLDED)
        # A mask also reaches the loop's bounds, but not with its scores.
        fates = {x: found[x] for x in self._sites if x in found and (x.takes_tiles or not is_tile)}
        slots = {x.name for x in descendants if isinstance(x, Slot)} if self._has_softmax else ()
        if "e" in slots and _is(value, Op.EXP):
            return {self._reducer: Fate.KEPT}
        if "s" in slots and not fates:
            return {site: Fate.FOLDED for site in self._sites if site.scales_scores}
        return fates

    def _beside(self, value: Value, reader: Value, site: Site, reader_fate: Fate) -> Fate:
        """The fate of a value that is at `site` only as an operand of `reader`."""
        if reader in self._identities and value not in self._identities[reader].spared:
            return Fate.DROPPED
        if reader_fate is Fate.DROPPED and reader not in self._identities:
            is_unmasked = _is(reader, Op.SELECT) and value is not reader.operands[0]
            if not is_unmasked:
                return Fate.DROPPED
        # The skeleton rounds the weights that a hook returns.
        rounds = site.kind is Kind.MATMUL and _is(value, Op.CAST) and value not in self._identities
        return Fate.KEPT if rounds else self._merged(value)

    def _merged(self, value: Value) -> Fate:
        return self._identities[value].fate if value in self._identities else Fate.FOLDED

    def _storing(self, value: Value) -> list[Site]:
        buffers = {buffer for stored, buffer in self._contents.stored if stored is value}
        if isinstance(value, Check):
            buffers.add(MAILBOX)
        return [
            site for site in self._sites if not buffers.isdisjoint([*site.written, *site.copied])
        ]
