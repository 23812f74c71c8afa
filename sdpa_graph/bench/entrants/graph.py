"""sdpa_graph through its graph API, and the launching that cuDNN shares with it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import sdpa_graph
from sdpa_graph.bench.data.inputs import Inputs
from sdpa_graph.bench.entrants.adapter import Launch, Setting, Tensors
from sdpa_graph.bench.entrants.declaration import Declaration, needs_stats
from sdpa_graph.bench.rows.problem import Pass, Problem, Row
from sdpa_graph.bench.rows.storage import TOKEN_PORTS, storage_of


@dataclass(frozen=True)
class BuiltGraph:
    api: ModuleType
    handle: Any
    declaration: Declaration
    plan: int = 0


class Execution:
    """A built graph with outputs and workspace of its own."""

    def __init__(self, built: BuiltGraph, inputs: Inputs, given: Tensors) -> None:
        self._built, declaration = built, built.declaration
        self.graph, self.handle = declaration.graph, built.handle
        self.outputs = {port: inputs.allocate(port) for port in declaration.outputs}
        self.pack = {x: self.outputs[port] for port, x in declaration.outputs.items()}
        self.pack |= {x: operand(inputs, given, port) for port, x in declaration.inputs.items()}
        size = self.graph.get_workspace_size_plan_at_index(built.plan)
        self.workspace = torch.empty(size or 1, dtype=torch.uint8, device=inputs.device)

    def __call__(self) -> Tensors:
        if self.workspace.is_cuda:
            self._built.api.set_stream(self.handle, torch.cuda.current_stream().cuda_stream)
        self.graph.execute_plan_at_index(self.pack, self.workspace, self._built.plan, self.handle)
        return self.outputs


def operand(inputs: Inputs, given: Tensors, port: str) -> Tensor:
    """What a graph takes at `port`. Only for a backward graph does `given` have O and Stats."""
    if port in TOKEN_PORTS:
        return given[port]
    kind, _, owner = port.partition("_")
    if kind == "offsets":
        _, heads, _, features = storage_of(inputs.problem, owner).dims
        x = given["starts_kv" if owner in ("k", "v") else "starts_q"] * (heads * features)
    elif kind in ("scale", "descale"):
        # A one-pass softmax rounds its weights before dividing by their sum, so they reach 1.
        scale = 256.0 if owner == "s" and "stats" not in given else inputs.scales[owner.lower()]
        x = inputs.allocate(port).fill_(scale if kind == "scale" else 1 / scale)
    elif kind in ("seed", "offset"):
        x = inputs.allocate(port).fill_(1)
    else:
        x = given["page_table" if owner == "table" else port]
    return x.view(storage_of(inputs.problem, port).dims)


def launch_of(build: Callable[[bool], BuiltGraph], inputs: Inputs, timed: Pass) -> Launch:
    """`build` is told whether to give the backward graph."""
    given = {port: x for port, x in inputs.tensors.items() if port not in ("o", "stats")}
    forward = Execution(build(False), inputs, given)
    if timed == Pass.FORWARD:
        return Launch(forward, [forward.graph])
    # Backward reads its own library's O and Stats, unless the inputs bring theirs.
    saved = {port: x for port, x in forward().items() if port in ("o", "stats")}
    backward = Execution(build(True), inputs, saved | inputs.tensors)
    if timed == Pass.BACKWARD:
        return Launch(backward, [backward.graph])
    return Launch(lambda: {**forward(), **backward()}, [forward.graph, backward.graph])


def settings(row: Row) -> list[Setting]:
    return [{"heuristics": "FALLBACK"} if row.ours == "portable" else {}]


def bind(inputs: Inputs, timed: Pass, heuristics: str = "A") -> Launch:
    p = inputs.problem
    graphs = partial(build, p, inputs.backend, heuristics, needs_stats(p, timed))
    return launch_of(graphs, inputs, timed)


@lru_cache(maxsize=2)
def build(
    problem: Problem, backend: str, heuristics: str, stats: bool, is_backward: bool
) -> BuiltGraph:
    handle = sdpa_graph.create_handle()
    declaration = Declaration(
        sdpa_graph, problem, is_backward, stats, handle=handle, backend=backend
    )
    declaration.graph.build([getattr(sdpa_graph.heur_mode, heuristics)])
    return BuiltGraph(sdpa_graph, handle, declaration)
