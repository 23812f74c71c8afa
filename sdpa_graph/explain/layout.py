"""Places a diagram's boxes in rows, band under band, in time that is nearly linear."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean

import networkx as nx

from sdpa_graph.explain.diagram import Box, Diagram, Role

_GAP = 18.0
_SWEEPS = 6
# An arrow over more rows than this is cut, and its end names its source.
_LONGEST_ARROW = 14


@dataclass(frozen=True)
class Arrangement:
    rows: list[list[Box]]
    centres: dict[Box, float]
    routes: list[list[Box]]  # each arrow's source, a bend in each row that it passes, and its end


def lay_out(diagram: Diagram, width: Callable[[Box], float]) -> Arrangement:
    row_of = _assign_rows(diagram.arrows)
    band_at = {row: box.band for box, row in row_of.items()}
    routes = []
    for source, end in diagram.arrows.edges:
        passed = range(row_of[source] + 1, row_of[end])
        if len(passed) <= _LONGEST_ARROW:
            bends = {Box(Role.BEND, (), band_at[row]): row for row in passed}
            row_of |= bends
            routes.append([source, *bends, end])
        elif source.band == end.band:
            stand_in = Box(Role.CARRIED, ("from above", *source.caption[:2]), end.band)
            row_of[stand_in] = passed[-1]
            routes.append([stand_in, end])

    rows: list[list[Box]] = [[] for _ in band_at]
    for box, row in row_of.items():
        rows[row].append(box)
    links: nx.DiGraph[Box] = nx.DiGraph()
    links.add_nodes_from(row_of)
    links.add_edges_from(link for route in routes for link in pairwise(route))
    return Arrangement(rows, _arrange(rows, links, width), routes)


def _assign_rows(arrows: "nx.DiGraph[Box]") -> dict[Box, int]:
    inner: dict[int, nx.DiGraph[Box]] = defaultdict(nx.DiGraph)
    for box in arrows:
        inner[box.band].add_node(box)
    for source, end in arrows.edges:
        if source.band == end.band:
            inner[source.band].add_edge(source, end)

    levels: dict[Box, tuple[int, int]] = {}
    for band, graph in inner.items():
        # As low as they can go, which puts an input just above its reader.
        generations = enumerate(nx.topological_generations(graph.reverse()))
        depth = {box: -height for height, boxes in generations for box in boxes}
        for box in nx.topological_sort(graph):
            if graph.pred[box] and len(graph.pred[box]) >= len(graph.succ[box]):
                depth[box] = max(depth[source] for source in graph.pred[box]) + 1
        # A box with no arrow in its band goes where there is most room.
        crowds = Counter(depth[box] for box in graph if graph.degree[box])
        for box in nx.isolates(graph) if crowds else ():
            depth[box] = min(crowds, key=lambda level: (crowds[level], level))
            crowds[depth[box]] += 1
        levels |= {box: (band, depth[box]) for box in graph}
    numbers = {level: row for row, level in enumerate(sorted(set(levels.values())))}
    return {box: numbers[level] for box, level in levels.items()}


def _arrange(
    rows: list[list[Box]], links: "nx.DiGraph[Box]", width: Callable[[Box], float]
) -> dict[Box, float]:
    """Sweeps down and up, and moves each box towards the mean of its neighbours."""
    centres: dict[Box, float] = {}
    # No row may stray outside the widest, or they would drift apart as they follow one another.
    room = max((sum(width(box) + _GAP for box in row) for row in rows), default=0.0)

    def settle(row: list[Box], neighbours: Callable[[Box], Iterable[Box]]) -> None:
        wishes = {
            box: fmean([centres[other] for other in neighbours(box)] or [centres[box]])
            for box in row
        }
        row.sort(key=wishes.__getitem__)
        places = _spread([wishes[box] for box in row], [*map(width, row)], room)
        centres.update(zip(row, places, strict=True))

    for row in rows:
        centres.update(zip(row, _spread([0.0] * len(row), [*map(width, row)], room), strict=True))
    for _ in range(_SWEEPS):
        for row in rows:
            settle(row, lambda box: links.pred[box] or links.succ[box])
        for row in reversed(rows):
            settle(row, lambda box: links.succ[box] or links.pred[box])
    for row in rows:  # which leaves chains straight
        settle(row, links.pred.__getitem__)
    return centres


def _spread(wishes: list[float], widths: list[float], room: float) -> list[float]:
    """The centres nearest to the wished ones that keep the order and do not overlap."""
    packed = [0.0, *accumulate((left + right) / 2 + _GAP for left, right in pairwise(widths))]
    # Boxes that collide move as one run, by the mean of their wished shifts.
    runs: list[tuple[float, int]] = []
    for wish, place in zip(wishes, packed, strict=True):
        total, count = wish - place, 1
        while runs and runs[-1][0] / runs[-1][1] > total / count:
            earlier_total, earlier_count = runs.pop()
            total, count = total + earlier_total, count + earlier_count
        runs.append((total, count))
    least, most = (widths[0] - room) / 2, (room - widths[-1]) / 2 - packed[-1]
    shifts = (min(max(total / count, least), most) for total, count in runs for _ in range(count))
    return [place + shift for place, shift in zip(packed, shifts, strict=True)]
