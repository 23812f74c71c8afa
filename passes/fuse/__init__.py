"""Groups a program's primitives into kernels, and decides which values reach memory."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from sdpa_graph.nodes import provenance
from sdpa_graph.nodes.checks import Check
from sdpa_graph.nodes.elements import Buffer, Store, load, scratch, store
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.primitives import Amax, Input, Matmul, Program, Reduce, indices_of
from sdpa_graph.nodes.regions import ForwardRegion, FusedProgram, Screening, Work
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import TRUE, ZERO, Pointwise, Value, all_of, is_constant, walk
from sdpa_graph.passes.fuse.backward import Backward
from sdpa_graph.passes.fuse.checks import Filler, Screen
from sdpa_graph.passes.fuse.cluster import Cluster, Result
from sdpa_graph.passes.fuse.dataflow import Dataflow
from sdpa_graph.passes.fuse.epilogues import place
from sdpa_graph.passes.fuse.folding import foldings
from sdpa_graph.passes.fuse.forward import Forward
from sdpa_graph.passes.fuse.generic import Copy, Single, amax_result
from sdpa_graph.passes.fuse.indexing import Coordinates, Indexer
from sdpa_graph.passes.fuse.regions import RegionFinder
from sdpa_graph.passes.fuse.sharing import shared_launches
from sdpa_graph.passes.fuse.spills import warn_of_scores
from sdpa_graph.passes.fuse.sweep import Recomputed
from sdpa_graph.passes.fuse.two_passes import PrefersTwoPasses, row_sums_first


def fuse(program: Program, target: Target, prefers_two: PrefersTwoPasses) -> FusedProgram:
    return _Fusion(program, target, prefers_two).run()


class _Fusion:
    """Kernels are lowered last to first, so each one knows what its successors will load."""

    def __init__(self, program: Program, target: Target, prefers_two: PrefersTwoPasses) -> None:
        self._program = program
        self._flow = Dataflow(program)
        self._finder = RegionFinder(self._flow, target, prefers_two)
        self._clusters = self._launch_order()
        self._tiles = self._finder.interior()
        self._placements = place(self._flow, self._clusters, self._tiles, self._folded())
        self._homes: dict[Value, Buffer] = {}
        self._stored: dict[Cluster, list[tuple[Value, Buffer]]] = defaultdict(list)
        self._readers: dict[Cluster, set[Cluster]] = defaultdict(set)
        self._tensor_buffer = cache(self._make_tensor_buffer)

    def run(self) -> FusedProgram:
        outputs = self._program.outputs
        plain = [x for x in outputs.values() if not self._sweep_for(x)]
        found = foldings(self._flow, self._placements, plain)
        shared = {value: folding for folding in found for value in folding.outputs}
        self._clusters += dict.fromkeys(shared.values())
        for position, value in outputs.items():
            if value in shared:
                self._stored[shared[value]].append((value, self._tensor_buffer(position)))
            else:
                self._write_out(value, self._tensor_buffer(position))
        if fills := self._program.fills:
            filler = Filler({self._as_rows(at, fill.rows): fill for at, fill in fills.items()})
            screens = [n for n, each in enumerate(self._clusters) if isinstance(each, Screen)]
            self._clusters.insert(max(screens, default=-1) + 1, filler)
            self._stored[filler] = []

        lowered: dict[Cluster, Work] = {}
        node_names: dict[Work, tuple[str, ...]] = {}
        notes: list[str] = []
        origins = self._program.origins
        ranks = {value: rank for rank, value in enumerate(origins) if origins[value]}
        for cluster in reversed(self._clusters):
            if cluster in self._stored:
                work, values = self._lower(cluster)
                lowered[cluster] = work
                named = sorted(filter(ranks.__contains__, values), key=ranks.__getitem__)
                node_names[work] = tuple(dict.fromkeys(origins[value] for value in named))
                notes += self._notes(cluster)
        warn_of_scores(self._flow.values, self._homes)
        launches = {
            work: tuple(dict.fromkeys(name for part in parts for name in node_names[part]))
            for work, parts in shared_launches(reversed(node_names))
        }
        return FusedProgram(
            tuple(launches),
            self._hosts(lowered),
            launches,
            tuple(dict.fromkeys(reversed(notes))),
        )

    def _hosts(self, lowered: Mapping[Cluster, Work]) -> dict[Work, Screening]:
        hosts: dict[Work, Screening] = {}
        for cluster, work in lowered.items():
            match work, [lowered[reader] for reader in self._readers[cluster]]:
                case Screening() as screening, [ForwardRegion() as region]:
                    if region.domain.b is screening.b:
                        hosts[region] = screening
        return hosts

    def _sweep_for(self, output: Value) -> Recomputed | None:
        return self._finder.recomputed(output) if output.dtype.is_float else None

    def _write_out(self, value: Value, buffer: Buffer) -> None:
        placement, sweep = self._placements.get(value), self._sweep_for(value)
        if not sweep and placement and self._holds_all(buffer, value) and value not in self._homes:
            self._keep(value, buffer)
        elif not sweep and placement and placement.at is not None:
            # A ragged tensor lacks its padding rows, so no later kernel reads the value there.
            self._stored[placement.cluster].append((value, buffer))
        elif not sweep and (host := self._amax_beside(value)):
            host.riders.append(value)
            self._stored[host].append((value, buffer))
        else:
            self._clusters.append(sweep or Copy(value))
            self._stored[self._clusters[-1]].append((value, buffer))

    def _holds_all(self, buffer: Buffer, value: Value) -> bool:
        """A ragged tensor's padding reads as zeros, which the value must then be there."""
        if buffer.position is None or not buffer.is_ragged:
            return True
        indices, lengths = indices_of(value.shape), self._program.ragged[buffer.position].lengths
        is_live = all_of(indices[axis] < length for axis, length in lengths.items())
        match value:
            case Pointwise(op=Op.SELECT, args=(condition, _, otherwise)):
                return condition is is_live and is_constant(otherwise, 0)
        return False

    def _amax_beside(self, value: Value) -> Single | None:
        """A kernel that takes the amax of an input from which `value` follows, as a cast does."""
        sources = walk([value])
        if any(source in self._flow.anchors for source in sources):
            return None
        inputs = {x for x in sources if isinstance(x, Input) and x.shape == value.shape}
        for cluster in self._clusters:
            if isinstance(cluster, Single) and isinstance(amax := cluster.value, Amax):
                runs = self._placements[amax].cluster is cluster
                if runs and amax.x.shape == value.shape and not inputs.isdisjoint(walk([amax])):
                    return cluster
        return None

    def _launch_order(self) -> list[Cluster]:
        found: list[Cluster] = [*self._finder.regions, *self._finder.sweeps]
        regions = {each.members[-1]: each for each in found}
        backward = [each for each in self._finder.regions if isinstance(each, Backward)]
        accumulations = {member for each in backward for member in each.members}
        accumulations -= {each.row_sum.value for each in backward if each.row_sum}
        clusters: list[Cluster] = []
        for value in self._flow.in_order(regions.values()):
            sums_heads = isinstance(value, Reduce) and value.x in accumulations
            single = Single(value, "bwd_reduce_dkv" if sums_heads else "reduce")
            if not isinstance(value, Check):
                clusters.append(regions.get(value, single))
            elif self._flow.anchors[value]:
                clusters.append(Screen(value, tabled=()))
            else:  # ahead of all that may read a ragged tensor, and so needs its lengths
                clusters.insert(0, Screen(value, value.tabled))
        return row_sums_first(clusters, self._flow)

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
        strides = [
            0 if size == 1 else step for size, step in zip(tensor.dim, tensor.stride, strict=True)
        ]
        dim, alignment = tensor.dim, tensor.alignment
        if tensor.is_ragged:
            # Even the only sequence of a batch has a start.
            dim, strides[0] = (max(dim[0], 2), *dim[1:]), 1
            alignment = tensor.offset_unit * tensor.data_type.itemsize
        return Buffer(
            tensor.name,
            tensor.data_type,
            dim,
            tuple(strides),
            position,
            alignment,
            tensor.is_pass_by_value,
            self._program.ragged[position].capacity if tensor.is_ragged else None,
        )

    def _as_rows(self, position: int, rows: int) -> Buffer:
        """A packed tensor, as one sequence."""
        buffer, (_, _, step, _) = (
            self._tensor_buffer(position),
            self._program.tensors[position].stride,
        )
        (_, heads, _, features), (_, head_step, _, feature_step) = buffer.shape, buffer.strides
        shape, strides = (1, heads, rows, features), (0, head_step, step, feature_step)
        return replace(buffer, shape=shape, strides=strides, capacity=None)

    def _address(
        self, buffer: Buffer, at: Coordinates, indexer: Indexer
    ) -> tuple[Coordinates, Value]:
        """An element's indices in its buffer, and whether it is there at all."""
        if buffer.position is None or not buffer.is_ragged:
            return at, TRUE
        ragged, sequence = self._program.ragged[buffer.position], (at[0], ZERO, ZERO, ZERO)
        unit = buffer.alignment // buffer.dtype.itemsize
        start = indexer.read(ragged.start, sequence) // unit * unit  # tells Triton the alignment
        tests = (
            (at[axis] if buffer.shape[axis] > 1 else ZERO) < indexer.read(length, sequence)
            for axis, length in ragged.lengths.items()
        )
        return (start, *at[1:]), all_of(tests)

    def _keep(self, value: Value, buffer: Buffer) -> None:
        self._homes[value] = buffer
        self._stored[self._placements[value].cluster].append((value, buffer))

    def _lower(self, cluster: Cluster) -> tuple[Work, set[Value]]:
        def from_memory(value: Value, at: Coordinates) -> Value | None:
            if isinstance(value, Input):
                buffer = self._tensor_buffer(value.position)
                return load(buffer, *self._address(buffer, at, indexer))
            if value not in self._placements or self._placements[value].cluster is cluster:
                return None
            if value in self._tiles and isinstance(cluster, Forward | Backward):
                return None
            source = self._placements[value].cluster
            if (
                isinstance(source, Screen)
                and isinstance(cluster, Screen)
                and value in source.tabled
            ):
                return None
            self._readers[source].add(cluster)
            if value not in self._homes:
                name = self._program.origins.get(value, "value")
                if isinstance(source, Screen):
                    name = "sequences" if value in source.tabled else "verdicts"
                self._keep(value, scratch(name, value.dtype, value.shape))
            return load(self._homes[value], *self._address(self._homes[value], at, indexer))

        indexer: Indexer = Indexer(from_memory)
        draft = cluster.draft(indexer)
        results = draft.results
        epilogue = indexer.inside(
            lambda value, _: results[value].element if value in results else None
        )

        stores: dict[str, tuple[Store, ...]] = {}
        for value, buffer in self._stored[cluster]:
            result = results.get(value) or self._continued(value, epilogue)
            if part := result.contribution:
                write = store(buffer, part.at, result.element, part.update, part.mask)
            else:
                assert result.at is not None
                at, exists = self._address(buffer, result.at, indexer)
                write = store(buffer, at, result.element, mask=exists)
            stores[result.part] = (*stores.get(result.part, ()), write)
        stored = (value for value, _ in self._stored[cluster])
        work = draft.finish(stores)
        if record := provenance.current():
            contents = cluster.members, indexer.visited, self._stored[cluster]
            record.contents[work] = provenance.Contents(*contents)
        return work, {*indexer.visited, *cluster.members, *stored}

    def _continued(self, value: Value, epilogue: Indexer) -> Result:
        """A value that follows its kernel's own results."""
        placement = self._placements[value]
        source = value if placement.at is not None else value.operands[0]
        at = self._placements[source].at
        assert at is not None
        if isinstance(value, Amax):
            return amax_result(value, epilogue.read(source, at), at, placement.part)
        return Result(epilogue.read(source, at), at, placement.part)

    def _notes(self, cluster: Cluster) -> list[str]:
        if not isinstance(cluster, Single | Recomputed) or not (reason := self._why_alone(cluster)):
            return []
        kind, name = type(cluster.value).__name__.lower(), self._program.origins[cluster.value]
        return [f"a {kind} of node {name!r} is outside every region: {reason}"]

    def _why_alone(self, cluster: Single | Recomputed) -> str:
        value = cluster.value
        if value in self._finder.reasons:
            return self._finder.reasons[value]
        if not isinstance(value, Matmul) or isinstance(cluster, Recomputed):
            return ""
        if value in self._finder.products:
            return "a region recomputes it, but it is also needed whole"
        return "no later matmul uses it up tile by tile"
