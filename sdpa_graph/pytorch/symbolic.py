"""Questions about numbers that `torch.compile` or `torch.export` may have made symbols.

A plain `if` on a symbol ties the traced program to the answer, and fails if the symbol was read
from a tensor. Torch's module for symbols takes long to import, so only a symbol imports it.
"""

import torch
from torch.compiler import is_dynamo_compiling  # to which a symbol looks like a plain number


def certainly(condition: bool) -> bool:
    """Whether it holds for all values of its symbols. The program is not tied to anything."""
    if type(condition) is bool and not is_dynamo_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def possibly(condition: bool) -> bool:
    """Whether it may hold for some values of its symbols. The program is not tied to anything."""
    if type(condition) is bool and not is_dynamo_compiling():
        return condition
    return not certainly(condition == False)  # noqa: E712 (`not` would ask for the value)


def presently(condition: bool) -> bool:
    """Whether it holds in the traced example, to which the program is then tied. False if unknown.

    This suits a choice of layout, and a mistake that an op could not see.
    """
    if type(condition) is bool and not is_dynamo_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def choice(condition: bool, if_true: int, if_false: int) -> int:
    if certainly(condition):
        return if_true
    return torch.sym_ite(condition, if_true, if_false) if possibly(condition) else if_false


def minimum(first: int, second: int) -> int:
    if certainly(first <= second):
        return first
    return second if certainly(second < first) else torch.sym_min(first, second)
