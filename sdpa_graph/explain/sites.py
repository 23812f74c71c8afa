"""The places in a plan where a primitive can land, and which of them hand values to which."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from sdpa_graph.nodes.checks import Check
from sdpa_graph.nodes.elements import Address, Buffer, Load, Slot, Store, is_per_head
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.primitives import Amax
from sdpa_graph.nodes.provenance import Provenance
from sdpa_graph.nodes.regions import BackwardRegion, ForwardRegion, Work
from sdpa_graph.nodes.specs.feeds import Dense, Feed
from sdpa_graph.nodes.specs.loops import WorkQueue
from sdpa_graph.nodes.specs.spec import flatten
from sdpa_graph.nodes.values import Pointwise, Value, walk


class Kind(StrEnum):
    """A hook, or else a piece of the skeleton that calls the hooks."""

    HOOK = "hook"
    FEEDS = "feeds"
    MATMUL = "matmul"
    SOFTMAX = "online softmax"
    REDUCTION = "reduction"


@dataclass(frozen=True, eq=False)
class Site:
    """`roots` are the element expressions that it evaluates, and `stage` counts from 0."""

    stage: int
    kind: Kind
    hook_name: str = ""
    roots: Sequence[Value] = ()
    interior: Value | None = None  # what a hook first returns for tiles that need no mask
    copied: Sequence[Buffer] = ()

    @property
    def name(self) -> str:
        return self.hook_name or self.kind

    @property
    def scales_scores(self) -> bool:
        """Scores that are only a product times a factor are scaled by the skeleton."""
        return self.hook_name == "loop.softmax.factor"

    @cached_property
    def values(self) -> Collection[Value]:
        return dict.fromkeys(walk(self.roots))

    @cached_property
    def read(self) -> list[Buffer]:
        loads = (x for x in self.values if isinstance(x, Load) and x.buffer not in self.copied)
        return [*dict.fromkeys(x.buffer for x in loads)]

    @cached_property
    def written(self) -> list[Buffer]:
        return [*dict.fromkeys(x.buffer for x in self.values if isinstance(x, Store))]

    @cached_property
    def slot_names(self) -> set[str]:
        return {x.name for x in self.values if isinstance(x, Slot)}

    @cached_property
    def takes_tiles(self) -> bool:
        """Whether a matmul's result can reach it."""
        handed = (x for x in self.values if stands_in(x) and x.dtype.is_float)
        return not self.roots or self.scales_scores or not all(map(is_per_head, handed))


def sites_of(number: int, stage: Stage, work: Work | None) -> Iterator[Site]:
    """Its feeds, with the hooks that give their addresses, and its other hooks."""
    feeds = tuple(f"{name}." for name in (*stage.spec.find(Feed), *stage.spec.find(Dense)))
    queues = tuple(f"{name}." for name in stage.spec.find(WorkQueue))
    if feeds:
        addresses = [
            x for name, hook in stage.hooks.items() if name.startswith(feeds) for x in hook.roots
        ]
        bases = (x for x in addresses if isinstance(x, Address))
        copied = [x.buffer for x in stage.tensor_maps.values()] + [x.buffer for x in bases]
        operands = [operand for operand in _operands(work) if _source(operand) in copied]
        yield Site(number, Kind.FEEDS, roots=[*operands, *addresses], copied=copied)
    for name, hook in stage.hooks.items():
        if not name.startswith(feeds + queues):
            interior = None if hook.interior is None else next(flatten(hook.interior))
            yield Site(number, Kind.HOOK, name, hook.roots, interior)


def _operands(work: Work | None) -> list[Value]:
    """Those that a region's matmuls take from memory."""
    assert isinstance(work, ForwardRegion | BackwardRegion)
    sums = [work.accumulation] if isinstance(work, ForwardRegion) else work.accumulations.values()
    factors = [x for product in work.products for x in (product.rows, product.columns)]
    return [*factors, *(accumulation.operand for accumulation in sums)]


def _source(operand: Value) -> Buffer | None:
    """The buffer of an operand that is only read, with zeros in place of some rows."""
    while isinstance(operand, Pointwise) and operand.op is Op.SELECT:
        operand = operand.args[1]
    return operand.buffer if isinstance(operand, Load) else None


def stands_in(element: Value) -> bool:
    """A slot or a load from workspace stands for what was computed elsewhere."""
    is_reread = isinstance(element, Load) and element.buffer.position is None
    return is_reread or isinstance(element, Slot)


def is_given(element: Value) -> bool:
    """Whether a hook has it without computing it."""
    return not element.operands or stands_in(element)


class Handovers:
    def __init__(self, sites: Sequence[Site], record: Provenance) -> None:
        self._reads: dict[int, set[Buffer]] = defaultdict(set)
        for site in sites:
            self._reads[site.stage].update(site.read, site.copied)
        replaced: dict[Value, list[Value]] = defaultdict(list)
        for old, results in record.rewrites.items():
            for new in results:
                if isinstance(new, Slot):
                    replaced[new].append(old)
        # For each slot that took the place of an expression, the forms of that expression.
        self._forms = {slot: record.descendants(old, is_given) for slot, old in replaced.items()}

    def supplies(self, source: Site, reader: Site, user: Value | None = None) -> bool:
        """Whether something that `source` computes can reach `reader`, or a primitive there."""
        if isinstance(user, Amax | Check):  # the skeleton carries its running maximum
            return source.stage <= reader.stage
        if source.kind is Kind.FEEDS:
            return source.stage == reader.stage and reader.kind is Kind.MATMUL
        if source.kind is not Kind.HOOK or source.stage > reader.stage:
            return source.stage <= reader.stage
        if source.stage < reader.stage:
            return not self._reads[reader.stage].isdisjoint(source.written)
        if reader.kind is not Kind.HOOK or source.scales_scores:
            return reader.takes_tiles and "acc" not in source.slot_names
        if "partial" in source.slot_names and "acc" in reader.slot_names:  # a sum, and its epilogue
            return True
        forms = (self._forms[x] for x in reader.values if x in self._forms)
        return any(root in each for each in forms for root in source.roots if not is_given(root))
