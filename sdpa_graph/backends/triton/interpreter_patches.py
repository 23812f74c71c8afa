"""Makes Triton's interpreter compute as a GPU does, in a process that also compiles.

As shipped, it does bf16 arithmetic on raw bits, rounds wrongly to bf16 and FP8, and rounds twice
in an FMA. Everything here rests on Triton's private names, and is undone on the way out.
"""

import ast
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from sdpa_graph.backends.triton.interpreter_shortcuts import SHORTCUTS

_NARROW_TYPES = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}
_shipped_cast = InterpreterBuilder.cast_impl
_shipped_binary = InterpreterBuilder.binary_op
_TERMS_A_STEP = 32
_MAX_RECENT_FUNCTIONS = 2048
_HELPERS = {"interpreter_semantic", "_InterpreterComparison"}  # which rewritten code calls


def _widened(handle: Any) -> Any:
    narrow = _NARROW_TYPES.get(handle.dtype.scalar.name)
    if narrow is None:
        return handle
    bits = torch.from_numpy(np.array(handle.data, order="C"))
    return TensorHandle(bits.view(narrow).float().numpy(), tl.float32)


def _cast(builder: Any, handle: Any, to: Any, *_: object) -> Any:
    narrow = _NARROW_TYPES.get(to.scalar.name)
    if narrow is None:
        return _shipped_cast(builder, _widened(handle), to)
    wide = torch.from_numpy(np.array(_widened(handle).data, np.float32, order="C"))
    if narrow.itemsize == 1:
        wide = wide.clamp(-torch.finfo(narrow).max, torch.finfo(narrow).max)
    bits = wide.to(narrow).view(torch.uint8 if narrow.itemsize == 1 else torch.uint16)
    return TensorHandle(bits.numpy(), to.scalar)


def _dot(_builder: Any, left: Any, right: Any, acc: Any, *_: object) -> Any:
    """As on a GPU, no sum depends on a tile's shape, and only fp32's on how a head is sliced."""
    rows, columns = (_widened(x).data.astype(np.float64) for x in (left, right))
    total = acc.data
    step = rows.shape[-1] if left.data.dtype == np.float32 else _TERMS_A_STEP
    for start in range(0, rows.shape[-1], step):
        terms = slice(start, start + step)
        total = (total + rows[..., terms] @ columns[..., terms, :]).astype(total.dtype)
    return TensorHandle(total, acc.dtype.scalar)


def _binary(builder: Any, left: Any, right: Any, op: Any) -> Any:
    """As shipped, a comparison's result claims the type of its operands."""
    result = _shipped_binary(builder, left, right, op)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    exact = x.data.astype(np.float64) * y.data + z.data
    return TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)


@lru_cache(_MAX_RECENT_FUNCTIONS)
def _rewritten_code(source: str) -> types.CodeType:
    """Most hooks recur from graph to graph, word for word."""
    tree = ast.fix_missing_locations(interpreter.ASTTransformer().visit(ast.parse(source)))
    constants = compile(tree, "<interpreted>", "exec").co_consts
    return next(each for each in constants if isinstance(each, types.CodeType))


def _rewritten(function: Any) -> types.FunctionType:
    plain = function.fn
    first_line = function.starting_line_number + len(function.raw_src) - function.src.count("\n")
    code = _rewritten_code(function.src).replace(
        co_filename=plain.__code__.co_filename, co_firstlineno=first_line
    )
    for name in _HELPERS.intersection(code.co_names):
        plain.__globals__[name] = getattr(interpreter, name)
    return types.FunctionType(code, plain.__globals__, argdefs=plain.__defaults__)


def _call(function: Any, *args: object, **kwargs: object) -> Any:
    # Kept on the function, since Triton's own table would keep every hook for good.
    if "_rewritten" not in vars(function):
        function._rewritten = _rewritten(function)
    return function._rewritten(*args, **kwargs)


def _bind(function: Any, instance: object, _: object = None) -> Any:
    return function if instance is None else types.MethodType(function, instance)


@contextmanager
def interpreted() -> Iterator[None]:
    """Within this, calling a `triton.jit` function interprets it."""
    replacements = (
        (InterpreterBuilder, "cast_impl", _cast),
        (InterpreterBuilder, "create_fp_to_fp", _cast),
        (InterpreterBuilder, "create_dot", _dot),
        (InterpreterBuilder, "binary_op", _binary),
        (InterpreterBuilder, "create_fma", _fma),
        (JITFunction, "__call__", _call),
        (JITFunction, "__get__", _bind),
        *SHORTCUTS,
    )
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement, create=True))
        # Triton patches the language modules that a function's globals name.
        scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"a": tl, "b": tl.core}))
        stack.callback(scope.restore)
        # A function of single elements is pointwise, so it can take whole tiles.
        scope.set_attr(tl, "map_elementwise", lambda function, *tiles: function(*tiles))
        scope.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
        stack.enter_context(np.errstate(all="ignore"))
        yield


def run_grid(kernel: Any, programs: int, *args: object) -> None:
    builder = interpreter.interpreter_builder
    builder.set_grid_dim(programs, 1, 1)
    for program in range(programs):
        builder.set_grid_idx(program, 0, 0)
        kernel(*args)
