"""cuDNN, through its front end."""

from contextlib import suppress
from functools import cache, lru_cache, partial

import cudnn

from sdpa_graph.bench.data.inputs import Inputs
from sdpa_graph.bench.entrants.adapter import Launch, Setting
from sdpa_graph.bench.entrants.declaration import Declaration, needs_stats
from sdpa_graph.bench.entrants.graph import BuiltGraph, launch_of
from sdpa_graph.bench.rows.problem import Pass, Problem, Row

_handle = cache(cudnn.create_handle)


def settings(row: Row) -> list[Setting]:
    """The first plan of its heuristics, and the second where that can come close."""
    is_close = row.problem.is_decoding or (row.problem.fp8 and row.timed == Pass.FORWARD)
    # Like sdpa_graph's, its forward pass saves Stats as a graph, and not beside `attention`.
    stats = {"stats": False} if row.ours == "attention" and row.timed == Pass.FORWARD else {}
    return [{"plan": plan, **stats} for plan in range(1 + is_close)]


def bind(inputs: Inputs, timed: Pass, plan: int = 0, stats: bool = True) -> Launch:
    stats &= needs_stats(inputs.problem, timed)
    run = launch_of(partial(build, inputs.problem, plan, stats), inputs, timed).run
    # A peer is not held to its amaxes.
    return Launch(lambda: {port: x for port, x in run().items() if not port.startswith("amax")})


@lru_cache(maxsize=4)
def build(problem: Problem, plan: int, stats: bool, is_backward: bool) -> BuiltGraph:
    """`plan` counts only those that build."""
    declaration = Declaration(cudnn, problem, is_backward, stats, handle=_handle())
    graph = declaration.graph
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()
    built = []
    for index in range(graph.get_execution_plan_count()):
        with suppress(cudnn.cudnnGraphNotSupportedError, RuntimeError):
            graph.build_plan_at_index(index)
            built.append(index)
        if len(built) > plan:
            return BuiltGraph(cudnn, _handle(), declaration, index)
    raise RuntimeError(f"only {len(built)} of its plans build")
