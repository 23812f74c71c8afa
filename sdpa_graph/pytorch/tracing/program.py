"""The text that a trace leaves: one step a line, as an op, the type it works in, and operands.

    sub int32 q_idx kv_idx
    le int32 %0 n0
    mask_mod bool %1

An operand is a mod's argument, the result of a line (%0), a run-time integer (n0), a captured
tensor (t0, which only `read` takes) or a number. A step named after a mod gives its result.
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

    @property
    def result_dtype(self) -> str:
        return "bool" if self.op in COMPARISONS else self.dtype


def steps_of(program: str, role: str) -> dict[str, Step]:
    """The steps that a mod's result depends on, in order and by name. Empty without that mod."""
    lines = [line.split() for line in program.splitlines()]
    needed: set[str] = set()
    steps = {}
    for number, (op, dtype, *operands) in reversed(list(enumerate(lines))):
        if op == role or f"%{number}" in needed:
            steps[f"%{number}"] = Step(op, dtype, tuple(operands))
            needed.update(operands)
    return dict(reversed(steps.items()))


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
