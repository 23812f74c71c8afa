"""Groups a program's primitives into kernels, and decides which values reach memory."""

from collections import defaultdict
from functools import cache

import networkx as nx

from sdpa_graph.nodes.elements import Buffer, Store, Update, load, scratch, store
from sdpa_graph.nodes.primitives import Input, Matmul, Program, Reduce
from sdpa_graph.nodes.regions import FusedProgram, Work
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import ZERO, Value
from sdpa_graph.passes.fuse.backward import Backward
from sdpa_graph.passes.fuse.cluster import Cluster, Result
from sdpa_graph.passes.fuse.dataflow import Dataflow
from sdpa_graph.passes.fuse.epilogues import place
from sdpa_graph.passes.fuse.generic import Copy, Single
from sdpa_graph.passes.fuse.indexing import Coordinates, Indexer
from sdpa_graph.passes.fuse.regions import RegionFinder


def fuse(program: Program, target: Target) -> FusedProgram:
    return _Fusion(program, target).run()


class _Fusion:
    """Kernels are lowered last to first, so each one knows what its successors will load."""

    def __init__(self, program: Program, target: Target) -> None:
        self._program = program
        self._flow = Dataflow(program)
        self._finder = RegionFinder(self._flow, target)
        self._clusters = self._launch_order()
        self._tiles = self._finder.interior()
        self._placements = place(self._flow, self._clusters, self._tiles, self._folded())
        self._homes: dict[Value, Buffer] = {}
        self._stored: dict[Cluster, dict[Value, Buffer]] = defaultdict(dict)
        self._tensor_buffer = cache(self._make_tensor_buffer)

    def run(self) -> FusedProgram:
        for position, value in self._program.outputs.items():
            if value in self._placements and value not in self._homes:
                self._keep(value, self._tensor_buffer(position))
            else:
                self._clusters.append(Copy(value))
                self._stored[self._clusters[-1]][value] = self._tensor_buffer(position)

        node_names: dict[Work, tuple[str, ...]] = {}
        notes: list[str] = []
        for cluster in reversed(self._clusters):
            if cluster in self._stored:
                work, values = self._lower(cluster)
                origins = self._program.origins
                names = (name for value, name in origins.items() if value in values)
                node_names[work] = tuple(dict.fromkeys(names))
                if isinstance(cluster, Single) and (reason := self._why_alone(cluster.value)):
                    kind, name = type(cluster.value).__name__.lower(), origins[cluster.value]
                    notes.append(f"a {kind} of node {name!r} is outside every region: {reason}")
        return FusedProgram(
            tuple(reversed(node_names)), node_names, tuple(dict.fromkeys(reversed(notes)))
        )

    def _launch_order(self) -> list[Cluster]:
        regions: dict[Value, Cluster] = {each.members[-1]: each for each in self._finder.regions}
        drains = {
            m for each in self._finder.regions if isinstance(each, Backward) for m in each.members
        }
        positions = {value: position for position, value in enumerate(self._flow.values)}
        graph = self._flow.contracted(regions.values())
        clusters: list[Cluster] = []
        for value in nx.lexicographical_topological_sort(graph, positions.__getitem__):
            sums_heads = isinstance(value, Reduce) and value.x in drains
            single = Single(value, "bwd_reduce_dkv" if sums_heads else "reduce")
            clusters.append(regions.get(value, single))
        return clusters

    def _folded(self) -> set[Value]:
        """The small reductions that regions recompute."""
        values: set[Value] = set()
        for region in self._finder.regions:
            indexer, _ = self._flow.trial_indexer()
            region.draft(indexer)
            values.update(value for value in indexer.visited if isinstance(value, Reduce))
        return values

    def _make_tensor_buffer(self, position: int) -> Buffer:
        tensor = self._program.tensors[position]
        # A size-1 axis may carry any stride, and none of them should make another kernel.
        strides = (
            0 if size == 1 else step for size, step in zip(tensor.dim, tensor.stride, strict=True)
        )
        return Buffer(
            tensor.name,
            tensor.data_type,
            tensor.dim,
            tuple(strides),
            position,
            tensor.alignment,
            tensor.is_pass_by_value,
        )

    def _keep(self, value: Value, buffer: Buffer) -> None:
        self._homes[value] = buffer
        self._stored[self._placements[value].cluster][value] = buffer

    def _lower(self, cluster: Cluster) -> tuple[Work, set[Value]]:
        def from_memory(value: Value, at: Coordinates) -> Value | None:
            if isinstance(value, Input):
                return load(self._tensor_buffer(value.position), at)
            if value not in self._placements or self._placements[value].cluster is cluster:
                return None
            if value in self._tiles and cluster in self._finder.regions:
                return None
            if value not in self._homes:
                name = self._program.origins.get(value, "value")
                self._keep(value, scratch(name, value.dtype, value.shape))
            return load(self._homes[value], at)

        indexer = Indexer(from_memory)
        draft = cluster.draft(indexer)
        results = draft.results
        epilogue = indexer.inside(
            lambda value, _: results[value].element if value in results else None
        )

        stores: dict[str, tuple[Store, ...]] = {}
        for value, buffer in self._stored[cluster].items():
            result = results.get(value) or self._continued(value, epilogue)
            if result.at is None:
                write = store(buffer, [ZERO] * len(buffer.shape), result.element, Update.AMAX)
            else:
                write = store(buffer, result.at, result.element)
            stores[result.part] = (*stores.get(result.part, ()), write)
        return draft.finish(stores), {*indexer.visited, *cluster.members, *self._stored[cluster]}

    def _continued(self, value: Value, epilogue: Indexer) -> Result:
        """A value that follows its kernel's own results."""
        placement = self._placements[value]
        source = value if placement.at is not None else value.operands[0]
        at = self._placements[source].at
        assert at is not None
        return Result(epilogue.read(source, at), placement.at, placement.part)

    def _why_alone(self, value: Value) -> str:
        if value in self._finder.reasons:
            return self._finder.reasons[value]
        if not isinstance(value, Matmul):
            return ""
        if value in self._finder.products():
            return "a region recomputes it, but it is also needed whole"
        return "no later matmul uses it up tile by tile"
