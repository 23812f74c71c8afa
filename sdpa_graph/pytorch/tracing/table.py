"""Every op that can be traced, under each name that torch has for it."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from sdpa_graph.backends.torch_private import OP_TYPES
from sdpa_graph.pytorch.tracing import (
    arithmetic,
    conversions,
    functions,
    indexing,
    reductions,
    searching,
)
from sdpa_graph.pytorch.tracing.dtypes import kind
from sdpa_graph.pytorch.tracing.errors import UntraceableError, misfit
from sdpa_graph.pytorch.tracing.program import COMPARISONS
from sdpa_graph.pytorch.tracing.tape import Row, Tape, Value

# It takes the tape, and then torch's arguments.
Op: TypeAlias = Callable[..., Any]

_FLOATING = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan sinh cosh tanh"
_CASTS = {
    "bool": "bool",
    "byte": "uint8",
    "char": "int8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "half": "float16",
    "bfloat16": "bfloat16",
    "float": "float32",
    "double": "float64",
}

OPS: dict[str, Op] = {
    "add": arithmetic.add,
    "sub": arithmetic.sub,
    "rsub": arithmetic.rsub,
    "mul": arithmetic.mul,
    "div": arithmetic.div,
    "pow": arithmetic.power,
    "addcmul": arithmetic.addcmul,
    "addcdiv": arithmetic.addcdiv,
    "lerp": arithmetic.lerp,
    **{name: arithmetic.division(name) for name in ("floor_divide", "remainder", "fmod")},
    **{name: arithmetic.comparison(name) for name in COMPARISONS},
    **{name: arithmetic.extreme(name) for name in ("maximum", "minimum")},
    **{f"logical_{name}": arithmetic.logical(name) for name in ("and", "or", "xor")},
    **{
        f"bitwise_{name}": arithmetic.bitwise(name)
        for name in ("and", "or", "xor", "left_shift", "right_shift")
    },
    "logical_not": arithmetic.logical_not,
    "bitwise_not": arithmetic.bitwise_not,
    "where": arithmetic.where_method,
    "torch.where": arithmetic.where,
    "masked_fill": arithmetic.masked_fill,
    "clamp": arithmetic.clamp,
    "clamp_min": arithmetic.clamp_min,
    "clamp_max": arithmetic.clamp_max,
    **{name: functions.floating(name) for name in (*_FLOATING.split(), "erf", "sigmoid", "silu")},
    **{name: functions.keeping_type(name) for name in ("neg", "abs", "sign", "relu")},
    **{name: functions.rounding(name) for name in ("floor", "ceil", "trunc")},
    "round": functions.rounded,
    "frac": functions.frac,
    "square": functions.square,
    "isnan": functions.isnan,
    "isinf": functions.isinf,
    "isfinite": functions.isfinite,
    "logaddexp": functions.logaddexp,
    "leaky_relu": functions.leaky_relu,
    "elu": functions.elu,
    "hardtanh": functions.hardtanh,
    "gelu": functions.gelu,
    "softplus": functions.softplus,
    "logsigmoid": functions.logsigmoid,
    **{name: conversions.cast_to(dtype) for name, dtype in _CASTS.items()},
    **dict.fromkeys(("contiguous", "positive"), conversions.same),
    "clone": conversions.clone,
    "to": conversions.to,
    "type_as": conversions.type_as,
    "detach": conversions.detach,
    "zeros_like": conversions.filled_like(0),
    "ones_like": conversions.filled_like(1),
    "full_like": conversions.full_like,
    "new_zeros": conversions.new_filled(0),
    "new_ones": conversions.new_filled(1),
    "new_full": conversions.new_full,
    "new_tensor": conversions.new_tensor,
    "embedding": indexing.embedding,
    "__getitem__": indexing.getitem,
    "unsqueeze": indexing.unsqueeze,
    "bucketize": searching.bucketize,
    "searchsorted": searching.searchsorted,
    "sum": reductions.accumulation("sum", "add"),
    "prod": reductions.accumulation("prod", "mul"),
    "any": reductions.quantifier("any", "or"),
    "all": reductions.quantifier("all", "and"),
    **{name: reductions.extreme_of_any_form(name) for name in ("max", "min")},
    **{f"a{name}": reductions.extreme(name) for name in ("max", "min")},
    **{f"arg{name}": reductions.place_of_extreme(name) for name in ("max", "min")},
    "mean": reductions.mean,
    "count_nonzero": reductions.count_nonzero,
    "norm": reductions.norm,
    "dot": reductions.dot,
    "matmul": reductions.matmul,
}

ALIASES = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "absolute": "abs",
    "sgn": "sign",
    "fix": "trunc",
    "clip": "clamp",
    "type": "to",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "vdot": "dot",
    "inner": "dot",
    "linalg_norm": "norm",
    "linalg_vector_norm": "norm",
    "log_sigmoid": "logsigmoid",
    "special_expit": "sigmoid",
    **{f"special_{name}": name for name in ("exp2", "expm1", "log1p", "erf", "round")},
    "__matmul__": "matmul",
    "__neg__": "neg",
    "__pos__": "positive",
    "__abs__": "abs",
    "__invert__": "bitwise_not",
    **{f"__{name}__": name for name in COMPARISONS},
}

# Each of these has a reflected form and one that works in place.
OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "div": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}


def _reflected(op: Op) -> Op:
    def record(tape: Tape, input: Any, other: Any) -> Any:
        return op(tape, other, input)

    return record


OPS |= {alias: OPS[name] for alias, name in ALIASES.items()}
OPS |= {f"__{symbol}__": OPS[name] for symbol, name in OPERATORS.items()}
OPS |= {f"__r{symbol}__": _reflected(OPS[name]) for symbol, name in OPERATORS.items()}
OPS["__rmatmul__"] = _reflected(OPS["matmul"])

IN_PLACE = {f"{name}_": name for name in OPS if hasattr(torch.Tensor, f"{name}_")}
IN_PLACE |= {f"__i{symbol}__": name for symbol, name in OPERATORS.items()}


def name_of(function: Any) -> str:
    if function is torch.where:  # the method has another order of arguments
        return "torch.where"
    if isinstance(function, OP_TYPES):  # its own name could be any op's
        return f"torch.ops.{function}"
    return str(function.__name__)


def may_write(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether an op on real tensors may change one."""
    if name.startswith("__"):
        return name in IN_PLACE or name in ("__setitem__", "__set__")
    is_asked = kwargs.get("out") is not None or bool(kwargs.get("inplace"))
    return is_asked or name.endswith("_") or name.startswith("torch.ops.")


def unknown(name: str) -> UntraceableError:
    return UntraceableError(
        f"{name} cannot be traced; a mod sees one score at a time, "
        "and may use the ops that docs/mods.md lists"
    )


def record(tape: Tape, name: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """An op's result, and whether it takes the place of the first argument."""
    is_in_place = kwargs.pop("inplace", False) or name in IN_PLACE
    op = OPS.get(IN_PLACE.get(name, name))
    if op is None:
        raise unknown(name)
    if kwargs and kwargs.pop("out", None) is not None:
        raise UntraceableError(f"{name} cannot be traced with out=; use its result")
    try:
        result = op(tape, *args, **kwargs)
    except TypeError:
        if reason := misfit(op, tape, *args, **kwargs):
            raise UntraceableError(f"{name} cannot be traced as it is called: {reason}") from None
        raise
    return (_stored(tape, name, result, args[0]), True) if is_in_place else (result, False)


def _stored(tape: Tape, name: str, result: Value, target: Any) -> Value:
    if not isinstance(target, (Value, Row)):
        raise UntraceableError(
            f"{name} would write to a captured tensor; write x = x + y for x += y"
        )
    if tuple(result.shape) != tuple(target.shape) and (target.shape or math.prod(result.shape) > 1):
        raise UntraceableError(f"{name} cannot store shape {result.shape} in {tuple(target.shape)}")
    if result is not target:
        tape.overwrite(target)
    if result.dtype == target.dtype:
        return result
    if kind(result.dtype) > kind(target.dtype):
        raise UntraceableError(f"{name} cannot store {result.dtype} in a {target.dtype} value")
    return tape.unary("cast", result, target.dtype)
