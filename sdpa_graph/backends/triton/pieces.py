"""Finds the long runs of pointwise ops in a hook. Each becomes a function of single elements.

Inline, a run is copied for each element that a thread holds, and some of Triton's passes take the
square of its length. Called, it is compiled once, and they see one op.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sdpa_graph.nodes.dtypes import FP8
from sdpa_graph.nodes.elements import Axis
from sdpa_graph.nodes.op_table import TypeRule
from sdpa_graph.nodes.values import Constant, Pointwise, Value, walk
from sdpa_graph.passes.schedule.loops.hook_length import MAX_INSTRUCTIONS, instructions


@dataclass(frozen=True, eq=False)
class Piece:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


def long_pieces(roots: Sequence[Value]) -> dict[Value, Piece]:
    """By each of their outputs."""
    values = walk(roots)
    # Leaving a run and entering one both raise the level, so no run waits for its own result.
    levels: dict[Value, int] = {}
    runs: dict[tuple[int, frozenset[Value]], list[Value]] = defaultdict(list)
    for value in values:
        steps = (levels[x] + (not _are_alike(x, value)) for x in value.operands)
        levels[value] = max(steps, default=0)
        if _can_join(value):
            runs[levels[value], value.axes].append(value)

    pieces: dict[Value, Piece] = {}
    for run in runs.values():
        if sum(map(instructions, run)) > MAX_INSTRUCTIONS:
            members = set(run)
            needed = {*roots, *(x for user in values if user not in members for x in user.operands)}
            given = (x for value in run for x in value.operands if x not in members)
            inputs = tuple(dict.fromkeys(x for x in given if not isinstance(x, Constant)))
            piece = Piece(inputs, tuple(filter(needed.__contains__, run)))
            pieces |= dict.fromkeys(piece.outputs, piece)
    return pieces


def _can_join(value: Value) -> bool:
    """Random bits and FP8 conversions are made several at a time."""
    return (
        isinstance(value, Pointwise)
        and value.op.rule is not TypeRule.FIXED
        and all(x.dtype not in FP8 for x in (value, *value.args))
        and any(isinstance(axis, Axis) and axis.name in ("i", "j") for axis in value.axes)
    )


def _are_alike(operand: Value, user: Value) -> bool:
    return operand.axes == user.axes and _can_join(operand) and _can_join(user)
