"""Places a diagram's boxes in rows, region under region, in time that is nearly linear."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from statistics import fmean

import networkx as nx

from sdpa_graph.explain.diagram import Box, Diagram, Role

_GAP = 18.0
_SWEEPS = 6
# An arrow over more rows than this is cut, and its end names its source.
_LONGEST_ARROW = 14


@dataclass(frozen=True)
class Layout:
    rows: list[list[Box]]
    centres: dict[Box, float]
    routes: list[list[Box]]  # each arrow's source, a bend in each row that it passes, and its end


def lay_out(diagram: Diagram, width: Callable[[Box], float]) -> Layout:
    row_of = _assign_rows(diagram.arrows)
    region_at = {row: box.region for box, row in row_of.items()}
    routes = []
    for source, end in diagram.arrows.edges:
        passed = range(row_of[source] + 1, row_of[end])
        if len(passed) <= _LONGEST_ARROW:
            bends = {Box(Role.BEND, (), region_at[row]): row for row in passed}
            row_of |= bends
            routes.append([source, *bends, end])
        elif source.region == end.region:
            stand_in = Box(Role.CARRIED, ("from above", *source.caption[:2]), end.region)
            row_of[stand_in] = passed[-1]
            routes.append([stand_in, end])

    rows: list[list[Box]] = [[] for _ in region_at]
    for box, row in row_of.items():
        rows[row].append(box)
    links: nx.DiGraph[Box] = nx.DiGraph()
    links.add_nodes_from(row_of)
    links.add_edges_from(link for route in routes for link in pairwise(route))
    return Layout(rows, _arrange(rows, links, width), routes)


def _assign_rows(arrows: "nx.DiGraph[Box]") -> dict[Box, int]:
    inner: dict[int, nx.DiGraph[Box]] = defaultdict(nx.DiGraph)
    for box in arrows:
        inner[box.region].add_node(box)
    for source, end in arrows.edges:
        if source.region == end.region:
            inner[source.region].add_edge(source, end)

    levels: dict[Box, tuple[int, int]] = {}
    for region, graph in inner.items():
        # As low as they can go, which puts an input just above its reader.
        generations = enumerate(nx.topological_generations(graph.reverse()))
        depth = {box: -height for height, boxes in generations for box in boxes}
        for box in nx.topological_sort(graph):
            if graph.pred[box] and len(graph.pred[box]) >= len(graph.succ[box]):
                depth[box] = max(depth[source] for source in graph.pred[box]) + 1
        levels |= {box: (region, depth[box]) for box in graph}
    numbers = {level: row for row, level in enumerate(sorted(set(levels.values())))}
    return {box: numbers[level] for box, level in levels.items()}


def _arrange(
    rows: list[list[Box]], links: "nx.DiGraph[Box]", width: Callable[[Box], float]
) -> dict[Box, float]:
    """Sweeps down and up, and moves each box towards the mean of its neighbours."""
    centres: dict[Box, float] = {}

    def settle(row: list[Box], neighbours: Callable[[Box], Iterable[Box]]) -> None:
        wishes = {
            box: fmean([centres[other] for other in neighbours(box)] or [centres[box]])
            for box in row
        }
        row.sort(key=wishes.__getitem__)
        places = _spread([wishes[box] for box in row], [*map(width, row)])
        centres.update(zip(row, places, strict=True))

    for row in rows:
        centres.update(zip(row, _spread([0.0] * len(row), [*map(width, row)]), strict=True))
    for _ in range(_SWEEPS):
        for row in rows:
            settle(row, lambda box: links.pred[box] or links.succ[box])
        for row in reversed(rows):
            settle(row, lambda box: links.succ[box] or links.pred[box])
    for row in rows:  # which leaves chains straight
        settle(row, links.pred.__getitem__)

    # Rows drift sideways as they follow one another, so each region is centred again.
    for _, region_rows in groupby(rows, lambda row: row[0].region):
        boxes = [box for row in region_rows for box in row]
        sides = [centres[box] + side * width(box) for box in boxes for side in (-0.5, 0.5)]
        middle = (min(sides) + max(sides)) / 2
        centres |= {box: centres[box] - middle for box in boxes}
    return centres


def _spread(wishes: list[float], widths: list[float]) -> list[float]:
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
    shifts = (total / count for total, count in runs for _ in range(count))
    return [place + shift for place, shift in zip(packed, shifts, strict=True)]
