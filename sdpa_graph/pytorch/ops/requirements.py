"""Conditions on what tensors hold, which are checked with no wait for the GPU."""

import torch

from sdpa_graph.nodes.checks import Check, Rule, Scope
from sdpa_graph.nodes.dtypes import BOOLEAN
from sdpa_graph.nodes.expanded import ExpandedNode, Step
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.primitives import Input
from sdpa_graph.nodes.values import Pointwise
from sdpa_graph.pytorch.graphs.declarations import Declarations
from sdpa_graph.pytorch.graphs.ports import Ports
from sdpa_graph.pytorch.ops.interception import define_op
from sdpa_graph.pytorch.runtime.cache import CachedGraph


def _build(declarations: Declarations, message: str) -> None:
    """No composite node is a bare check, so this one is spelled in primitives."""
    ports = Ports(declarations)
    steps = (
        Step(Input, (), {"port": "holds"}),
        Step(Pointwise, (0,), {"op": Op.NOT, "type": BOOLEAN}, "require"),
        Step(Check, (1,), {"rules": (Rule(Scope.OWN, message),)}, "require"),
    )
    inputs = {"holds": ports.number("holds")}
    results = declarations.builder.add_node(
        ExpandedNode, inputs, name="require", steps=steps, results={"output": 2}, lengths={}
    )
    ports.number("factor", results["output"])


_CHECK = CachedGraph("require", _build)


def _empty_factor(holds: torch.Tensor, _message: str) -> torch.Tensor:
    return holds.new_empty((), dtype=torch.float32)


def _require(holds: torch.Tensor, message: str) -> torch.Tensor:
    holds, factor = holds.all(), _empty_factor(holds, message)
    if not holds.is_cpu:
        _CHECK(message, {"holds": holds, "factor": factor})
        return factor
    if not holds:
        raise ValueError(message)
    return factor.fill_(1.0)


# Of (holds, message). It gives an fp32 factor for the results: 1 if all of `holds` is true, and
# else NaN. On the CPU a failure raises `ValueError` at once. On a GPU a later call does.
require = define_op("sdpa_graph::require", _require, _empty_factor)
