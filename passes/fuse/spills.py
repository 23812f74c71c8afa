"""Warns of a plan that keeps scores in workspace, since that grows with queries times keys."""

import warnings
from collections.abc import Mapping, Sequence

from sdpa_graph.nodes.elements import Buffer
from sdpa_graph.nodes.op_table import EXPONENTIALS
from sdpa_graph.nodes.primitives import Matmul
from sdpa_graph.nodes.values import Pointwise, Value
from sdpa_graph.passes.fuse.tiles import cone, find_tiles


def warn_of_scores(values: Sequence[Value], homes: Mapping[Value, Buffer]) -> None:
    scores = _scores(values)
    kept = [home for value, home in homes.items() if value in scores and home.position is None]
    if kept:
        warnings.warn(
            f"the scores of node {kept[0].name!r} do not fit one kernel, so they are kept in "
            "workspace, which then grows with queries times keys; explain() says why",
            RuntimeWarning,
            stacklevel=1,
        )


def _scores(values: Sequence[Value]) -> set[Value]:
    """The products, and what follows them, on the way through an exponential to a matmul."""
    tiles, scores = find_tiles(values, ()), set[Value]()
    for operand in (x for value in values if isinstance(value, Matmul) for x in value.operands):
        between = cone(operand, tiles)
        if any(isinstance(x, Pointwise) and x.op in EXPONENTIALS for x in between):
            scores.update(between, tiles[operand])
    return scores
