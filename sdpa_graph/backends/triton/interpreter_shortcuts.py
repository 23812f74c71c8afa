"""Spares Triton's interpreter the work that it repeats. No result changes.

It sends every operation through the compiler's front end, which derives the same few types again
and again. Here Triton derives and checks each once. Types are not hashable, so names stand in.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from sdpa_graph.backends.triton.kernels import lib

_shipped_numpy_type = interpreter._get_np_dtype
_shipped_block_type = tl.block_type.__init__
_shipped_tensor = tl.tensor.__init__
_shipped_operands = TritonSemantic.binary_op_type_checking_impl
_shipped_reduce = interpreter.ReduceOps.apply_impl

_numpy_types: dict[str, Any] = {}
_block_type_fields: dict[tuple[object, ...], dict[str, Any]] = {}
_tensor_fields: dict[str, dict[str, Any]] = {}
_operand_models: dict[tuple[object, ...], list[Any]] = {}
_MAX_OPERAND_MODELS = 4096  # any number can be an operand


def _numpy_type(dtype: Any) -> Any:
    name = dtype.scalar.name
    if name not in _numpy_types:
        _numpy_types[name] = _shipped_numpy_type(dtype)
    return _numpy_types[name]


def _init_block_type(block: Any, element_ty: Any, shape: Any) -> None:
    key = element_ty.name, *shape
    if key not in _block_type_fields:
        _shipped_block_type(block, element_ty, shape)
        _block_type_fields[key] = vars(block).copy()
    block.__dict__ = _block_type_fields[key].copy()


def _init_tensor(tensor: Any, handle: Any, dtype: Any) -> None:
    if dtype.name not in _tensor_fields:
        _shipped_tensor(tensor, None, dtype)
        _tensor_fields[dtype.name] = vars(tensor).copy()
    tensor.__dict__ = _tensor_fields[dtype.name].copy()
    tensor.handle = handle


def _typed_operands(semantic: Any, left: Any, right: Any, *rules: bool, **named: bool) -> Any:
    """The operands in their common type. NumPy broadcasts their data when it combines them."""
    key = _signature(left), _signature(right), *rules, *named.items()
    if key not in _operand_models:
        if len(_operand_models) == _MAX_OPERAND_MODELS:
            _operand_models.clear()
        typed = _shipped_operands(semantic, left, right, *rules, **named)
        _operand_models[key] = [
            _model(semantic, *x) for x in zip((left, right), typed, strict=True)
        ]
    left_model, right_model = _operand_models[key]
    return _like(semantic, left, left_model), _like(semantic, right, right_model)


def _signature(operand: Any) -> object:
    return operand.type.name if isinstance(operand, tl.tensor) else repr(operand)


def _model(semantic: Any, operand: Any, typed: Any) -> Any:
    """`typed` without a tensor's data, and with one copy of a number's."""
    if isinstance(operand, tl.tensor):
        return tl.tensor(None, typed.type)
    return tl.tensor(semantic.scalar_constant(operand, typed.dtype).handle, typed.type)


def _like(semantic: Any, operand: Any, model: Any) -> Any:
    if model.handle is not None:
        return model
    if operand.type is model.type:
        return operand
    if operand.dtype.name != model.dtype.name:
        operand = semantic.cast(operand, model.dtype)
    return tl.tensor(operand.handle, model.type)


def _reduce(ops: Any, inputs: Any) -> Any:
    """As shipped, a combining function that it does not know is called for each element."""
    if ops.combine_fn is not lib.larger:
        return _shipped_reduce(ops, inputs)
    (tile,) = inputs
    return ops.to_tensor(np.max(tile.handle.data, ops.axis, keepdims=ops.keep_dims), tile.dtype)


_builder = interpreter.interpreter_builder
SHORTCUTS: tuple[tuple[object, str, object], ...] = (
    # The interpreter tests each integer operation for overflow, and then discards the outcome.
    (_builder, "options", replace(_builder.options, sanitize_overflow=False)),
    (interpreter, "_get_np_dtype", _numpy_type),
    (interpreter.ReduceOps, "apply_impl", _reduce),
    (tl.block_type, "__init__", _init_block_type),
    (tl.tensor, "__init__", _init_tensor),
    (TritonSemantic, "binary_op_type_checking_impl", _typed_operands),
)
