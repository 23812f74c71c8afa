"""Runs a graph on buffers from the CPU, and brings its outputs back."""

import math
import os
from dataclasses import dataclass

import torch

from sdpa_graph.backends.torch_interop import torch_dtype
from sdpa_graph.explain.text import quantity
from sdpa_graph.frontend.planning.targeting import Targeting
from sdpa_graph.frontend.pygraph import pygraph_of
from sdpa_graph.harness.memory import Memory
from sdpa_graph.harness.ragged import buffer_size
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.primitives import Matmul
from sdpa_graph.nodes.values import walk
from sdpa_graph.passes.expand import expand

# At least: a product in float64 and in fp32, and one more fp32 tensor of its size.
_BYTES_A_SCORE = 16


@dataclass(frozen=True)
class Engine:
    backend: str
    device: str

    @classmethod
    def named(cls, backend: str) -> "Engine":
        return cls(backend, "cuda" if backend == "triton" else "cpu")

    @property
    def is_timed(self) -> bool:
        return self.backend == "triton"

    def __str__(self) -> str:
        place = "the CPU" if self.device == "cpu" else torch.cuda.get_device_name()
        return f"the {self.backend} back end on {place}"

    def check_room(self, graph: Graph) -> None:
        """Linux grants more memory than it has, and then kills the process with no message."""
        if (self.backend, self.device) != ("reference", "cpu"):
            return
        products = (x for x in walk(expand(graph).outputs.values()) if isinstance(x, Matmul))
        needed = _BYTES_A_SCORE * max((math.prod(x.shape) for x in products), default=0)
        if needed > (present := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            raise RuntimeError(
                f"the reference back end needs over {quantity(needed, 'B')} for the scores, and "
                f"this machine has {quantity(present, 'B')}: use smaller sizes"
            )

    def run(self, graph: Graph, inputs: Memory) -> Memory:
        """`graph` must be inferred. What lies between an output's elements comes back as zeros."""
        self.check_room(graph)
        runnable = pygraph_of(graph, Targeting.from_arguments(backend=self.backend))
        runnable.build()
        buffers = {
            at: inputs[at].to("cpu" if graph.tensors[at].is_pass_by_value else self.device)
            for at in graph.inputs
        }
        for at in graph.outputs:
            dtype = torch_dtype(graph.tensors[at].in_bytes.data_type)
            buffers[at] = torch.zeros(
                buffer_size(graph, at, inputs), dtype=dtype, device=self.device
            )
        size = max(runnable.get_workspace_size(), 1)
        workspace = torch.empty(size, dtype=torch.uint8, device=self.device)
        runnable.execute({graph.tensors[at].uid: x for at, x in buffers.items()}, workspace)
        return {at: buffers[at].cpu() for at in graph.outputs}
