"""Finds, in the graph that Dynamo is writing, what a mod did unseen.

Dynamo does a few things without asking a mode: in torch 2.13, Python's `abs` is one. What it
makes of a stand-in holds no data, and to capture it would give wrong results with no error.
"""

import operator
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from sdpa_graph.backends.torch_private import comptime

Origin: TypeAlias = int | str | None

# `comptime` returns nothing, so its answer passes through here. Dynamo traces one frame at a time.
_answer: Origin = None


def origin(tensor: torch.Tensor, stand_ins: list[torch.Tensor]) -> Origin:
    """The position of the stand-in that `tensor` is the `abs` of.

    Or else the name of another op that made it from a stand-in, or None if none did.
    """
    comptime(_look_up)
    return _last_answer()  # type: ignore[no-any-return]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _last_answer() -> Origin:
    return _answer


def _look_up(context: Any) -> None:
    global _answer
    tensor, stand_ins = (context.get_local(name).as_proxy() for name in ("tensor", "stand_ins"))
    _answer = _origin(tensor.node, [proxy.node for proxy in stand_ins])


def assignments_since(stand_in: torch.Tensor) -> int:
    """How many `t[...] = x` the graph has after `stand_in`. Torch 2.16 tells no mode of them."""
    comptime(_count_assignments)
    return _last_answer()  # type: ignore[no-any-return]


def _count_assignments(context: Any) -> None:
    global _answer
    first = context.get_local("stand_in").as_proxy().node
    _answer = sum(node.target is operator.setitem and node > first for node in first.graph.nodes)


def _origin(node: Node, stand_ins: list[Node]) -> Origin:
    while node.target is operator.abs and isinstance(source := node.args[0], Node):
        if source in stand_ins:
            # A stand-in that is changed in place leaves its old value in a new one, its user.
            older = [user for user in source.users if user in stand_ins and user > node]
            return stand_ins.index(min(older, default=source))
        node = source

    first, pending, seen = stand_ins[0], [node], {node}
    while pending:
        node = pending.pop()
        if any(operand in stand_ins for operand in node.all_input_nodes):
            return str(getattr(node.target, "__name__", node.target))
        if node.graph is first.graph and node > first:
            pending += set(node.all_input_nodes) - seen
            seen.update(node.all_input_nodes)
    return None
