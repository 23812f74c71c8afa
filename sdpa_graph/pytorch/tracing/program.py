"""The text that a trace leaves: one step a line, as an op, the type it works in, and operands.

    sub int32 q_idx kv_idx
    le int32 %0 n0
    mask_mod bool %1

An operand is a mod's argument, the result of a line (%0), a run-time integer (n0), a captured
tensor (t0, which only `read` takes) or a number. A step named after a mod gives its result.

A step whose result has axes ends with its shape, as in [4,2], and its operands broadcast to that.
`lanes` counts along its first axis from a start, by a step. `pick` indexes a value as `read` does a
tensor, and `fold_add` and its like reduce one along the axes that follow it.
"""

from functools import lru_cache
from typing import NamedTuple

from sdpa_graph.pytorch.tracing.dtypes import FLOATS

INDICES = "b", "h", "q_idx", "kv_idx"
ARGUMENTS = {"score_mod": ("score", *INDICES), "mask_mod": INDICES}
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


class Step(NamedTuple):
    op: str
    dtype: str
    operands: tuple[str, ...]
    shape: tuple[int, ...] = ()

    @property
    def result_dtype(self) -> str:
        return "bool" if self.op in COMPARISONS else self.dtype


def steps_of(program: str, role: str) -> dict[str, Step]:
    """The steps that a mod's result depends on, in order and by name. Empty without that mod."""
    steps = {}
    for number, line in enumerate(program.splitlines()):
        text, _, sizes = line.partition(" [")
        op, dtype, *operands = text.split()
        shape = tuple(map(int, sizes[:-1].split(","))) if sizes else ()
        steps[f"%{number}"] = Step(op, dtype, tuple(operands), shape)
        if op == role:
            return needed_for_last(steps)
    return {}


def needed_for_last(steps: dict[str, Step]) -> dict[str, Step]:
    needed: set[str] = set()
    for name, step in reversed(steps.items()):
        if not needed or name in needed:
            needed.update((name, *step.operands))
    return {name: step for name, step in steps.items() if name in needed}


def number_in(operand: str) -> float:
    return int(operand) if operand.lstrip("-").isdigit() else float(operand)


@lru_cache(maxsize=1024)
def differentiable(program: str) -> frozenset[int]:
    """The positions of the captured tensors that reach the score through floats alone."""
    reached: set[str] = set()
    for name, step in reversed(steps_of(program, "score_mod").items()):
        if step.op == "score_mod" or (name in reached and step.result_dtype in FLOATS):
            reached.update(step.operands)
    return frozenset(int(operand[1:]) for operand in reached if operand.startswith("t"))


@lru_cache(maxsize=1024)
def indices_of_mask(program: str) -> tuple[bool, ...]:
    """For each of the INDICES, whether the mask_mod reads it."""
    used = {operand for step in steps_of(program, "mask_mod").values() for operand in step.operands}
    return tuple(index in used for index in INDICES)


def has_score_mod(program: str) -> bool:
    return "score_mod " in program


def without_score_mod(program: str) -> str:
    """Its steps stay, unused, so that the others keep their names."""
    return program.replace("score_mod ", "copy ")
