"""Gluon is experimental, and renames things. Every difference between its releases is here."""

import atexit
from typing import Any

from triton._C.libtriton import gluon_ir, ir
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

__all__ = ["GluonASTSource", "async_load", "reinterpret", "tma_add", "tma_load", "tma_store"]


@builtin
def _reduce_add(tensor_map: Any, at: Any, source: Any, _semantic: Any = None) -> None:
    """Triton 3.6 has the instruction, but no name for it in Gluon."""
    coordinates = _semantic._convert_to_ir_values(at, require_i64=False)
    _semantic.builder.create_async_tma_reduce(
        ir.DESCRIPTOR_REDUCE_KIND.ADD, tensor_map.handle, coordinates, source.handle
    )


@builtin
def reinterpret(memory: Any, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    method = getattr(memory, "reinterpret", None) or memory._reinterpret
    return method(dtype, shape, layout, _semantic=_semantic)


@atexit.register
def _release_builder() -> None:
    """Triton 3.9 never frees this class, and would report its methods' defaults as leaked."""
    for name in [*vars(gluon_ir.GluonOpBuilder)]:
        if not name.startswith("_"):
            delattr(gluon_ir.GluonOpBuilder, name)


async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_add = getattr(tma, "async_atomic_add", _reduce_add)
