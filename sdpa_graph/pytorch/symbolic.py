"""Questions about numbers that `torch.compile` or `torch.export` may have made symbols.

A plain `if` on a symbol ties the traced program to the answer, and fails if the symbol was read
from a tensor. Torch's module for symbols takes long to import, so only a symbol imports it.
"""

import torch
from torch.compiler import is_dynamo_compiling  # to which a symbol looks like a plain number


def _is_known(condition: bool) -> bool:
    """Under `torch.jit.trace` a size is a tensor, and the trace takes its present value."""
    return not is_dynamo_compiling() and type(condition) in (bool, torch.Tensor)


def certainly(condition: bool) -> bool:
    """Whether it holds for all values of its symbols. The program is not tied to anything."""
    if _is_known(condition):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def possibly(condition: bool) -> bool:
    """Whether it may hold for some values of its symbols. The program is not tied to anything."""
    if _is_known(condition):
        return bool(condition)
    return not certainly(condition == False)  # noqa: E712 (`not` would ask for the value)


def presently(condition: bool) -> bool:
    """Whether it holds in the traced example, to which the program is then tied. False if unknown.

    This suits a choice of layout, and a mistake that an op could not see.
    """
    if _is_known(condition):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def holds(condition: bool) -> bool:
    """`presently`, but `certainly` under export, whose program cannot be traced again."""
    return certainly(condition) if torch.compiler.is_exporting() else presently(condition)


# Export reasons as if a dynamic size were at least 2, and its program then takes 0 and 1 too. So
# those below, on which results depend, leave a symbol that they can see as it is.


def is_fixed(number: int) -> bool:
    if not is_dynamo_compiling():
        return type(number) is int
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(number)


def choice(condition: bool, if_true: int, if_false: int) -> int:
    if not isinstance(condition, torch.SymBool):
        if certainly(condition):
            return if_true
        if not possibly(condition):
            return if_false
    return torch.sym_ite(condition, if_true, if_false)  # type: ignore[no-any-return]


def minimum(first: int, second: int) -> int:
    """Dynamo makes `min` symbolic by itself, and cannot take `sym_min` of plain numbers."""
    if is_dynamo_compiling() or (type(first) is int and type(second) is int):
        return min(first, second)
    return torch.sym_min(first, second)  # type: ignore[no-any-return]
