"""Conditions on what tensors hold, which are checked with no wait for the GPU."""

from functools import lru_cache

import torch

from sdpa_graph.backends.torch_interop import allocator, made_current
from sdpa_graph.frontend.planning.plans import ExecutionPlan
from sdpa_graph.frontend.planning.targeting import Backend, Targeting
from sdpa_graph.nodes.checks import Check, Rule, Scope
from sdpa_graph.nodes.dtypes import BOOLEAN, FLOAT
from sdpa_graph.nodes.primitives import Input, Program
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.pytorch.runtime.cache import run
from sdpa_graph.pytorch.runtime.planning import Launch

_ONE = (1, 1, 1, 1)


@torch.library.custom_op("sdpa_graph::require", mutates_args=())
def require(holds: torch.Tensor, message: str) -> torch.Tensor:
    """An fp32 factor for the results: 1 if all of `holds` is true, and else NaN.

    On the CPU a failure raises `ValueError` at once. On a GPU a later call does.
    """
    holds, factor = holds.all(), holds.new_empty((), dtype=torch.float32)
    if holds.is_cuda:
        gpu = holds.get_device()
        run(_launch(message, gpu), [holds.data_ptr(), factor.data_ptr()], gpu, allocator(gpu))
        return factor
    if not holds:
        raise ValueError(message)
    return factor.fill_(1.0)


@require.register_fake
def _(holds: torch.Tensor, message: str) -> torch.Tensor:
    return holds.new_empty((), dtype=torch.float32)


def program(message: str) -> Program:
    holds = Tensor("holds", _ONE, _ONE, BOOLEAN, alignment=1)
    factor = Tensor("factor", _ONE, _ONE, FLOAT, alignment=FLOAT.itemsize)
    check = Check((Rule(Scope.OWN, message),), (~Input(0, _ONE, BOOLEAN),))
    return Program((holds, factor), {1: check}, {check: "require"}, {}, {})


@lru_cache(maxsize=256)
def _launch(message: str, gpu: int) -> Launch:
    with made_current(gpu):
        target = Targeting.from_arguments(backend="triton").target()
        plan = ExecutionPlan(program(message), target, Backend.TRITON, portable=True)
        plan.build(gpu)
    return Launch(plan.executables[gpu], (0, 1))
