"""A run's inputs and outputs as tables."""

from collections.abc import Collection, Mapping

from rich.table import Table

from sdpa_graph.explain.text import type_and_shape
from sdpa_graph.harness.comparison import Difference
from sdpa_graph.harness.memory import Memory, shaped, widened
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.terminal import ABSENT, add_row, new_table, verdict


def inputs_table(
    graph: Graph, inputs: Memory, names: Mapping[int, str], drawn: Collection[int]
) -> Table:
    table = new_table(("input", "holds"), ("least", "greatest", "from"))
    for at in graph.inputs:
        add_row(table, names[at], *_summary(graph, at, inputs), "seed" if at in drawn else "file")
    return table


def outputs_table(
    graph: Graph, outputs: Memory, names: Mapping[int, str], differences: Mapping[int, Difference]
) -> Table:
    checked = ("error", "worst element", "limit", "check") if differences else ()
    table = new_table(("output", "holds"), ("least", "greatest", *checked))
    for at in graph.outputs:
        cells: list[object] = [names[at], *_summary(graph, at, outputs)]
        if gap := differences.get(at):
            cells += [f"{number:.2g}" for number in (gap.error, gap.worst, gap.limit)]
            cells.append(verdict("ok" if gap.ok else "FAILED", gap.ok))
        add_row(table, *cells)
    return table


def _summary(graph: Graph, position: int, memory: Memory) -> list[str]:
    tensor = graph.tensors[position]
    values = widened(shaped(memory[position], tensor), tensor)
    shape = tuple(values.shape) if tensor.is_ragged else tensor.dim
    holds = type_and_shape(tensor.data_type, shape) + ", ragged" * tensor.is_ragged
    if not values.numel():
        return [holds, ABSENT, ABSENT]
    if values.is_floating_point():
        return [holds, *(f"{x.item():.4g}" for x in values.float().aminmax())]
    return [holds, *(str(x.item()) for x in values.long().aminmax())]
