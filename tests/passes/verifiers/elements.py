"""Element expressions, as regions and hooks hold them."""

from sdpa_graph.nodes.dtypes import BOOLEAN, INTEGERS
from sdpa_graph.nodes.elements import Axis, Fold, Load, Scan, Slot, Store, Update
from sdpa_graph.nodes.op_table import Op, TypeRule
from sdpa_graph.nodes.values import Constant, Parameter, Pointwise

ELEMENTS = Constant, Parameter, Pointwise, Axis, Slot, Load, Store, Fold, Scan


def ill_formed(values):
    for value in values:
        if not isinstance(value, ELEMENTS):
            yield f"{type(value).__name__} is no element expression"
        elif isinstance(value, Load | Store):
            yield from _ill_formed_access(value)
        elif isinstance(value, Pointwise) and not _has_one_type(value):
            yield f"the operands of {value.op.name} are not converted to one type"


def _has_one_type(value):
    if value.op.rule in (TypeRule.CONVERSION, TypeRule.FIXED):
        return True
    result = [] if value.op.rule is TypeRule.COMPARISON else [value]
    return len({x.dtype for x in (*value.args[value.op is Op.SELECT :], *result)}) == 1


def _ill_formed_access(access):
    buffer = access.buffer
    if len(access.indices) != len(buffer.shape):
        yield f"{buffer.name!r} has {len(buffer.shape)} axes, and {len(access.indices)} indices"
    if any(index.dtype not in INTEGERS for index in access.indices):
        yield f"an index into {buffer.name!r} is no integer"
    if access.mask.dtype is not BOOLEAN:
        yield f"a mask on {buffer.name!r} is not boolean"
    if isinstance(access, Store) and access.update is not Update.AMAX:
        if (given := access.value.dtype) is not buffer.dtype:
            yield f"{buffer.name!r} holds {buffer.dtype.name}, and is given {given.name}"
