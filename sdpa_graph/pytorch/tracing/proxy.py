"""The light objects that a mod is given in eager mode, in the place of tensors."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from sdpa_graph.backends.torch_private import without_torch_function
from sdpa_graph.pytorch.tracing.dtypes import FLOATS, TORCH_DTYPES
from sdpa_graph.pytorch.tracing.errors import NO_NUMBER, NO_TRUTH, UntraceableError
from sdpa_graph.pytorch.tracing.reductions import Extreme
from sdpa_graph.pytorch.tracing.table import IN_PLACE, OPS, Op, may_write, name_of, record, unknown
from sdpa_graph.pytorch.tracing.tape import GRADIENT, Row, Tape, Value

_GETITEM = torch.Tensor.__getitem__
_PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter


class Proxy:
    __slots__ = ("traced",)

    # Makes `numpy_scalar * proxy` call `__rmul__`.
    __array_ufunc__ = None

    def __init__(self, traced: Value | Row) -> None:
        self.traced = traced

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _call(name_of(function), args, kwargs or {})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if self.traced.depends & GRADIENT:
            self.traced.tape.own_backward.ask()
        return Proxy

    @property
    def dtype(self) -> torch.dtype:
        return TORCH_DTYPES[self.traced.dtype]

    @property
    def device(self) -> torch.device:
        return self.traced.tape.state.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.traced.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def is_floating_point(self) -> bool:
        return self.traced.dtype in FLOATS

    def __getitem__(self, key: Any) -> Any:
        return _call("__getitem__", (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise unknown("__setitem__")

    def __bool__(self) -> NoReturn:
        raise UntraceableError(NO_TRUTH)

    def item(self) -> NoReturn:
        raise UntraceableError(NO_NUMBER)

    __index__ = __int__ = __float__ = item

    def __len__(self) -> int:
        if not self.shape:
            raise UntraceableError(
                "a traced value has no length, and cannot go to torch.tensor or torch.as_tensor; "
                "it is a tensor already"
            )
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise unknown("iteration")
        return map(self.__getitem__, range(len(self)))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        raise unknown(name)

    def __repr__(self) -> str:
        return f"traced({self.traced.dtype})"


class Watch(TorchFunctionMode):
    """Sees the ops on real tensors too, since one may change a tensor that the mod has read."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._tape.own_backward.resolve()
        if Proxy in types:
            if function is _GETITEM and (element := _element(*args)) is not None:
                return element
            return _call(name_of(function), args, kwargs or {})
        kwargs = kwargs or {}
        if may_write(name_of(function), kwargs):
            self._tape.state.before_a_write()
        return function(*args, **kwargs)


def _element(tensor: torch.Tensor, key: Any) -> Proxy | None:
    """A short way for the usual indexing, with a traced integer for each axis."""
    indices: list[Value] = []
    for entry in key if type(key) is tuple else (key,):
        index = entry.traced if type(entry) is Proxy else None
        if type(index) is not Value or index.dtype not in ("int32", "int64"):
            return None
        if indices and index.tape is not indices[0].tape:
            return None
        indices.append(index)
    return Proxy(indices[0].tape.read(tensor, indices)) if len(indices) == tensor.ndim else None


def _call(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    tapes: list[Tape] = []
    operands = [_unwrapped(arg, tapes) for arg in args]
    options = {key: _unwrapped(arg, tapes) for key, arg in kwargs.items()} if kwargs else {}
    if not tapes:  # the proxies are in a list, as for stack
        raise unknown(name)
    result, is_in_place = record(tapes[0], name, operands, options)
    if is_in_place or (operands and result is operands[0] and type(args[0]) is Proxy):
        args[0].traced = result
        return args[0]
    if type(result) is Extreme:
        return Extreme(*map(Proxy, result))
    return Proxy(result) if isinstance(result, (Value, Row)) else result


def _unwrapped(arg: Any, tapes: list[Tape]) -> Any:
    if type(arg) is Proxy:
        tapes.append(arg.traced.tape)
        return arg.traced
    return tuple([_unwrapped(entry, tapes) for entry in arg]) if type(arg) is tuple else arg


def _method(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: _call(name, args, kwargs)


def _operator(op: Op) -> Callable[[Proxy, Any], Proxy]:
    """Operators are most of a mod, and have no keywords to sort out."""

    def apply(self: Proxy, other: Any) -> Proxy:
        x = self.traced
        if type(other) is Proxy:
            return Proxy(op(x.tape, x, other.traced))
        if type(other) not in _PLAIN_TENSORS:
            return Proxy(op(x.tape, x, other))
        x.tape.own_backward.resolve()
        with without_torch_function():  # or `Watch` would be asked about each attribute
            return Proxy(op(x.tape, x, other))

    return apply


_UNARY = "__neg__", "__pos__", "__abs__", "__invert__"

for _name in (*OPS, *IN_PLACE):
    if hasattr(torch.Tensor, _name) and _name not in vars(Proxy):
        _is_binary = _name in OPS and _name.startswith("__") and _name not in _UNARY
        setattr(Proxy, _name, _operator(OPS[_name]) if _is_binary else _method(_name))
