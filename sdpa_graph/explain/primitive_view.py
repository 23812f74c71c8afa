"""The picture of a graph's primitives: a band for each stage, and in it a box for each hook."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from textwrap import wrap

import networkx as nx

from sdpa_graph.explain.diagram import Box, Caption, Diagram, Ink, Line, Role, Word
from sdpa_graph.explain.formulas import Formula, Formulas
from sdpa_graph.explain.landing import Fate, Landings, landings
from sdpa_graph.explain.sites import Handovers, Kind, Site
from sdpa_graph.explain.text import headline
from sdpa_graph.nodes.elements import Buffer
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.primitives import Input
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import Value

_COLUMNS, _STAGE_COLUMNS = 44, 20
_LEGEND = {Role.HOOK: "hook, generated", Role.SKELETON: "skeleton, hand-written"}
_GAP = Word("    ")
_KEY: Caption = (
    (
        *(Word("input", Ink.TENSOR), _GAP, Word("scalar", Ink.SCALE), _GAP),
        *(Word("output", Ink.RESULT), _GAP),
        Word("Dashed arrows pass through memory.", Ink.MUTED),
    ),
    (
        *(Word("*", Ink.FOLDED), Word(" folded into other work", Ink.MUTED), _GAP),
        *(Word("* 1", Ink.DROPPED), Word(" dropped", Ink.MUTED), _GAP),
        *(Word("[also in 3]", Ink.REPEATED), Word(" done in stage 3 too", Ink.MUTED)),
    ),
)


def primitive_diagram(graph: Graph, target: Target, portable: bool = False) -> Diagram:
    """`graph` must be valid and inferred."""
    landed = landings(graph, target, portable)
    formulas = Formulas(graph, landed)
    cards = _cards(landed, formulas)
    boxes = {card: _box(card, landed, formulas) for card in cards}
    arrows: nx.DiGraph[Box] = nx.DiGraph()
    arrows.add_nodes_from(boxes.values())
    for source, reader in _links(cards, landed.handovers):
        # A box can hold both ends of a chain that passes through another.
        if not nx.has_path(arrows, boxes[reader], boxes[source]):
            arrows.add_edge(boxes[source], boxes[reader])
    plan = landed.plan
    stages = [[_stage_caption(n, stage)] for n, stage in enumerate(plan.stages)]
    title = graph.name, headline(plan)
    return Diagram(title, stages, arrows, _LEGEND, _KEY)


@dataclass(eq=False)
class _Card:
    """The hooks of one stage that have the same primitives, or one piece of its skeleton."""

    lines: dict[Value, Formula]
    sites: list[Site] = field(default_factory=list)

    @property
    def stage(self) -> int:
        return self.sites[0].stage

    @property
    def is_hook(self) -> bool:
        return self.sites[0].kind is Kind.HOOK


_Link = tuple[_Card, _Card]


def _cards(landed: Landings, formulas: Formulas) -> list[_Card]:
    primitives: dict[Site, list[Value]] = {site: [] for site in landed.sites}
    for value, sites in landed.fates.items():
        for site in sites:
            primitives.setdefault(site, []).append(value)
    read = {buffer for site in landed.sites for buffer in site.read}
    cards: dict[object, _Card] = {}
    for site, own in primitives.items():
        lines = dict(formulas.at(site, own))
        # That leaves out the hooks that only share out the work.
        if (
            lines
            or site.read
            or site.copied
            or any(x in read or x.position is not None for x in site.written)
        ):
            is_alike = site.kind is Kind.HOOK and not site.written
            likeness = (site.stage, *lines.items()) if is_alike else site
            cards.setdefault(likeness, _Card(lines)).sites.append(site)
    return sorted(cards.values(), key=lambda card: card.stage)


def _links(cards: Sequence[_Card], handovers: Handovers) -> list[_Link]:
    def supplies(source: _Card, reader: _Card, user: Value | None = None) -> bool:
        return any(handovers.supplies(a, b, user) for a in source.sites for b in reader.sites)

    homes: dict[Value, list[_Card]] = defaultdict(list)
    for card in cards:
        for value in card.lines:
            homes[value].append(card)
    links: list[_Link] = []
    for card in cards:
        for user, line in card.lines.items():
            for value in (x for x in line.reads if x not in card.lines):
                sources = [x for x in homes[value] if supplies(x, card, user)]
                links += [(x, card) for x in sources if x.stage == sources[-1].stage]

    # Some boxes have no primitive to link them: one combines scales, and another transposes.
    handing_on = {source.stage for source, reader in links if source.stage < reader.stage}
    for source in cards:
        if source.is_hook and not source.lines:
            hooks = (x for x in cards if x.is_hook and x.stage == source.stage and x is not source)
            links += [(source, x) for x in hooks if supplies(source, x)]
        if source.stage not in handing_on:
            links += [(source, x) for x in _first_reader(source, cards)]
    return links


def _first_reader(source: _Card, cards: Sequence[_Card]) -> list[_Card]:
    """The first box of a later stage to read what `source` wrote, before that is written again."""
    written = {buffer for site in source.sites for buffer in site.written}
    for card in (x for x in cards if x.stage > source.stage):
        for site in card.sites:
            if not written.isdisjoint([*site.read, *site.copied]):
                return [card]
            written.difference_update(site.written)
    return []


def _box(card: _Card, landed: Landings, formulas: Formulas) -> Box:
    def repeats(value: Value) -> str:
        made = (at for at, fate in landed.fates[value].items() if fate is not Fate.DROPPED)
        return ", ".join(map(str, sorted({site.stage + 1 for site in made} - {card.stage + 1})))

    notes = [*map(repeats, card.lines)]
    is_shared = len(notes) > 1 and len(set(notes)) == 1 and bool(notes[0])
    lines: list[Line] = []
    for formula, note in zip(card.lines.values(), notes, strict=True):
        mark = [Word(" "), Word(f"[also in {note}]", Ink.REPEATED)]
        lines += _wrapped([*formula.words, *(mark if note and not is_shared else [])])
    if is_shared:
        lines.append((Word(f"[all also in {notes[0]}]", Ink.REPEATED),))
    interior = card.sites[0].interior if len(card.sites) == 1 else None
    if interior is not None and (code := formulas.of_element(interior)):
        lines += _wrapped(_muted(f"unmasked: {code}"))

    def word(buffer: Buffer) -> Word:
        is_tensor = buffer.position is not None and buffer.position in formulas.tensors
        return formulas.tensor(buffer.position or 0) if is_tensor else Word(buffer.name, Ink.MUTED)

    outputs = landed.program.outputs
    named = {x.position for f in card.lines.values() for x in f.reads if isinstance(x, Input)}
    named |= {at for at, value in outputs.items() if value in card.lines}
    uses = {
        "moves": (x for site in card.sites for x in site.copied),
        "loads": (x for site in card.sites for x in site.read),
        "stores": (x for site in card.sites for x in site.written),
    }
    for heading, buffers in uses.items():
        lines += _listing(heading, (word(x) for x in buffers if x.position not in named))
    role = Role.HOOK if card.is_hook else Role.SKELETON
    names = [site.name for site in card.sites]
    title = ", ".join(names if len(names) <= 3 else [*names[:2], f"{len(names) - 2} more"])
    return Box(role, (title, *lines), card.stage)


def _stage_caption(number: int, stage: Stage) -> Caption:
    remarks = (line for remark in stage.remarks for line in wrap(remark, _STAGE_COLUMNS))
    return f"{number + 1}. {stage.name}", f"{stage.skeleton.family} kernel", *remarks


def _muted(text: str) -> list[Word]:
    return [Word(f"{word} ", Ink.MUTED) for word in text.split()]


def _listing(heading: str, items: Iterable[Word]) -> list[Line]:
    words = [word for item in dict.fromkeys(items) for word in (Word(", ", Ink.MUTED), item)]
    return _wrapped([Word(f"{heading} ", Ink.MUTED), *words[1:]]) if words else []


def _wrapped(words: Sequence[Word]) -> list[Line]:
    """Lines break after spaces, and all but the first are indented."""
    runs: list[list[Word]] = [[]]
    for word in words:
        runs[-1].append(word)
        if word.text.endswith(" "):
            runs.append([])
    lines: list[list[Word]] = [[]]
    for run in runs:
        if lines[-1] and len("".join(word.text for word in lines[-1] + run).rstrip()) > _COLUMNS:
            lines.append([Word("  ")])
        lines[-1] += run
    return [tuple(line) for line in lines]
