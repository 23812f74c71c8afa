"""Gives each pointwise value to the kernel that finishes the last thing it needs."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from sdpa_graph.nodes.elements import is_per_head
from sdpa_graph.nodes.primitives import Amax, Reshape, Transpose
from sdpa_graph.nodes.values import ZERO, Pointwise, Value
from sdpa_graph.passes.fuse.cluster import Cluster
from sdpa_graph.passes.fuse.dataflow import Dataflow
from sdpa_graph.passes.fuse.generic import Single, amax_place
from sdpa_graph.passes.fuse.indexing import Coordinates


@dataclass(frozen=True)
class Placement:
    """Where a value is computed. Nothing can follow one that has no coordinates."""

    cluster: Cluster
    part: str
    at: Coordinates | None


def place(
    flow: Dataflow, clusters: Sequence[Cluster], tiles: Container[Value], folded: Container[Value]
) -> dict[Value, Placement]:
    """`clusters` are in launch order.

    Regions compute their own `tiles`, and recompute the `folded` reductions and what follows those.
    """
    placements: dict[Value, Placement] = {}
    ready_after: dict[Value, int] = {}
    for position, cluster in enumerate(clusters):
        ready_after |= dict.fromkeys(cluster.members, position)
        for value, result in cluster.draft(flow.trial_indexer()[0]).results.items():
            placements[value] = Placement(cluster, result.part, result.at)

    def extensible(value: Value) -> Placement | None:
        placement = placements.get(value)
        return None if value in folded or not placement or placement.at is None else placement

    # Such as a row's sum times a vector of features, which joins an epilogue by what it meets next.
    widened: dict[Value, Placement] = {}
    for value in flow.values:
        if value not in flow.anchors:
            ready_after[value] = max(map(ready_after.__getitem__, value.operands), default=-1)
            latest = [x for x in value.operands if ready_after[x] == ready_after[value]]
            placement = _follow(value, {x: extensible(x) or widened.get(x) for x in latest})
            if placement and (value not in tiles or isinstance(placement.cluster, Single)):
                (placements if _covers(placement, value) else widened)[value] = placement
        elif isinstance(value, Amax) and isinstance(placements[value].cluster, Single):
            source = extensible(value.x)
            if source and source.at and all(map(is_per_head, amax_place(value, source.at))):
                placements[value] = Placement(source.cluster, source.part, None)
    return _pruned(flow, placements)


def _follow(value: Value, operands: Mapping[Value, Placement | None]) -> Placement | None:
    """The placement of `operands`, if they agree on one."""
    rank = len(value.shape)
    drops_leading_ones = isinstance(value, Reshape) and value.x.shape[-rank:] == value.shape
    if not isinstance(value, Pointwise | Transpose) and not drops_leading_ones:
        return None
    at: list[Value] = [ZERO] * rank
    owners = set()
    for operand, placement in operands.items():
        if placement is None or placement.at is None:
            return None
        owners.add((placement.cluster, placement.part))
        if isinstance(value, Transpose):
            at = [placement.at[axis] for axis in value.permutation]
            continue
        for axis, (size, index) in enumerate(
            zip(operand.shape, placement.at, strict=True), rank - len(operand.shape)
        ):
            if axis >= 0 and size == value.shape[axis] and index is not ZERO:
                if size > 1 and at[axis] not in (ZERO, index):
                    return None
                at[axis] = index

    # One index on two axes, as in a column plus its own transpose, reaches only the diagonal.
    indices = [x for size, x in zip(value.shape, at, strict=True) if size > 1 and x is not ZERO]
    is_diagonal = len(set(indices)) < len(indices)
    return Placement(*owners.pop(), tuple(at)) if len(owners) == 1 and not is_diagonal else None


def _covers(placement: Placement, value: Value) -> bool:
    """Whether it reaches every element of `value`."""
    assert placement.at is not None
    return all(
        size <= 1 or x is not ZERO for size, x in zip(value.shape, placement.at, strict=True)
    )


def _pruned(flow: Dataflow, placements: dict[Value, Placement]) -> dict[Value, Placement]:
    """Past an output, which is stored anyway, an epilogue goes on only to reach another result."""

    def neighbours(value: Value, candidates: Sequence[Value | None]) -> list[Value]:
        cluster = placements[value].cluster
        return [x for x in candidates if x in placements and placements[x].cluster is cluster]

    placed = [value for value in flow.values if value in placements]
    past_output: set[Value] = set()
    for value in placed:
        sources = [] if value in flow.anchors else neighbours(value, value.operands)
        if sources and all(x in past_output or None in flow.users(x) for x in sources):
            past_output.add(value)
    kept: set[Value] = set()
    for value in reversed(placed):
        users = flow.users(value)
        if value not in past_output or None in users or kept.intersection(neighbours(value, users)):
            kept.add(value)
    return {value: placement for value, placement in placements.items() if value in kept}
