"""Which region computes each anchor, and whether one more region could still be launched."""

from collections.abc import Iterable

from sdpa_graph.nodes.values import Value
from sdpa_graph.passes.fuse.cluster import Cluster
from sdpa_graph.passes.fuse.dataflow import Dataflow


class Claims:
    def __init__(self, flow: Dataflow, regions: Iterable[Cluster] = ()) -> None:
        self._needs = flow.anchors
        self._positions = {anchor: position for position, anchor in enumerate(flow.anchors)}
        self._members: dict[Value, tuple[Value, ...]] = {}
        # For each anchor, where the earliest region that spans it starts.
        self._starts = list(range(len(flow.anchors)))
        for region in regions:
            self.add(region)

    def __contains__(self, value: Value) -> bool:
        return value in self._members

    def add(self, region: Cluster) -> None:
        """`region` is new, or has grown."""
        members = region.members
        self._members |= dict.fromkeys(members, members)
        positions = [self._positions[member] for member in members]
        span = slice(min(positions), max(positions) + 1)
        self._starts[span] = [min(start, span.start) for start in self._starts[span]]

    def would_wait_for_itself(self, region: Cluster) -> bool:
        """Whether `region` needs a kernel that needs `region`."""
        members = set(region.members)
        # Nothing before this reaches a member, even by way of another region.
        first = min(self._positions[member] for member in members)
        while self._starts[first] < first:
            first = self._starts[first]
        pending = [need for member in members for need in self._needs[member] - members]
        seen: set[Value] = set()
        while pending:
            anchor = pending.pop()
            if anchor in members:
                return True
            if anchor not in seen and self._positions[anchor] >= first:
                together = self._members.get(anchor, (anchor,))
                seen.update(together)
                pending += (need for member in together for need in self._needs[member])
        return False
