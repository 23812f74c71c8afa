"""Turns what callers pass into plain Python values, or says why it cannot."""

import numbers
import operator
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from sdpa_graph.frontend.source import user_line
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.enums import PublicEnum
from sdpa_graph.nodes.errors import Code, Subject, cudnnGraphNotSupportedError
from sdpa_graph.nodes.sizes import Size

if TYPE_CHECKING:
    import torch

AnyDataType: TypeAlias = "DataType | torch.dtype"
Member = TypeVar("Member", bound=PublicEnum)

NOT_SET = DataType.NOT_SET

_ONLY_INTS = frozenset([int])
_TORCH_TYPES = {f"torch.{dtype.torch_name}": dtype for dtype in DataType if dtype.torch_name}
# gfx942's own FP8 types, whose bits mean half as much.
_STANDARD_FP8 = {
    "torch.float8_e4m3fnuz": "torch.float8_e4m3fn",
    "torch.float8_e5m2fnuz": "torch.float8_e5m2",
}


def wrong_type(argument: str, expected: str, value: object) -> TypeError:
    is_short = value is None or isinstance(value, str | numbers.Number | PublicEnum)
    given = repr(value) if is_short else f"a {type(value).__module__}.{type(value).__qualname__}"
    return TypeError(f"{argument} must be {expected}, not {given.replace('builtins.', '')}")


def as_int(value: Any, argument: str) -> int:
    if isinstance(value, Size):
        return cast(int, value)
    if not isinstance(value, bool):
        with suppress(TypeError):
            return int(operator.index(value))
    raise wrong_type(argument, "an integer", value)


def as_ints(values: Iterable[int], argument: str) -> tuple[int, ...]:
    if isinstance(values, (list, tuple)) and _ONLY_INTS.issuperset(map(type, values)):
        return tuple(values)  # as a call's overrides are, which must be quick to read
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise wrong_type(argument, "a sequence of integers", values)
    return tuple(as_int(value, f"each entry of {argument}") for value in values)


def as_float(value: object, argument: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type(argument, "a number", value)
    return float(value)


def as_flag(value: object, argument: str) -> bool:
    if getattr(value, "ndim", 0) or value not in (None, False, True):
        raise wrong_type(argument, "True or False", value)
    return bool(value)


def as_name(value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type("name", "a string", value)
    return value


def as_member(value: object, enum: type[Member], argument: str) -> Member:
    if not isinstance(value, enum):
        raise wrong_type(argument, f"one of {', '.join(map(str, enum))}", value)
    return value


def as_data_type(value: object, argument: str) -> DataType:
    """Torch's dtypes are known by name, so that torch need not be imported."""
    if isinstance(value, DataType):
        return value
    if value is None:
        return DataType.NOT_SET
    if type(value).__module__ != "torch":
        raise wrong_type(argument, "a data_type or a torch dtype", value)
    if str(value) not in _TORCH_TYPES:
        message = f"{argument} is {value}, which has no data_type"
        if str(value) in _STANDARD_FP8:
            message += (
                f"; FP8 is OCP's on every target, so convert it to {_STANDARD_FP8[str(value)]}"
            )
        raise cudnnGraphNotSupportedError(message)
    return _TORCH_TYPES[str(value)]


def refusal(method: str, argument: str) -> cudnnGraphNotSupportedError:
    error = cudnnGraphNotSupportedError(
        f"{method} does not support {argument} in this version of sdpa_graph"
    )
    call = Subject(method, user_line())
    error.problems = (call.unsupported(Code.OPTION_VALUE, f"{argument} is given", "leave it out"),)
    return error
