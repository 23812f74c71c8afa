"""Checks on single arguments. Each error names the argument.

Here and in the modules that check shapes, a mistake is raised only once it is certain. So a trace
is tied to no size, and `deferred_checks` finds what is left when the op runs.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from sdpa_graph.frontend.arguments import wrong_type
from sdpa_graph.passes.validate.tensors import FLOAT_MAX
from sdpa_graph.pytorch.symbolic import certainly, possibly

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)
BACKENDS = ("auto", "triton", "interpreter", "reference")

_NUMBERS = (float, int, torch.SymFloat, torch.SymInt)


def is_dtensor(argument: object) -> bool:
    """By its marks, since importing the class would take half a second."""
    return hasattr(argument, "placements") and hasattr(argument, "device_mesh")


def is_causal_bias(argument: object) -> bool:
    """By its mark, since its module takes seconds to import."""
    return hasattr(argument, "seq_len_kv")


def check_tensor(
    name: str, tensor: object, dtypes: Collection[torch.dtype], device: torch.device | None = None
) -> None:
    """`device` is the query's."""
    if not isinstance(tensor, torch.Tensor):
        raise wrong_type(name, "a torch tensor", tensor)
    if tensor.dtype not in dtypes:
        allowed = " or ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{name} has dtype {tensor.dtype}, but must have {allowed}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but query is on {device}")
    if is_dtensor(tensor):
        raise TypeError(f"{name} is a DTensor, but must be a local tensor, such as its to_local()")
    if tensor.is_nested:
        raise TypeError(
            f"{name} is nested, but must be dense: only query, key and value may be torch.jagged"
        )
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}, but must be dense")


def checked_flag(name: str, flag: object, expected: str = "True or False") -> bool:
    if type(flag) is not bool and not isinstance(flag := _plain(flag), (bool, torch.SymBool)):
        raise wrong_type(name, expected, flag)
    return flag  # type: ignore[return-value]


def checked_number(name: str, number: Any) -> float:
    if type(number) is not float:
        number = _plain(number)
        if isinstance(number, bool) or not isinstance(number, _NUMBERS):
            raise wrong_type(name, "a number", number)
    if not possibly(abs(number) <= FLOAT_MAX):
        raise ValueError(f"{name} is {number}, but must be finite in fp32")
    return number * 1.0  # type: ignore[no-any-return]  # `float` would ask for a symbol's value


def checked_count(name: str, count: Any) -> int:
    if type(count) is not int:
        count = _plain(count)
        if isinstance(count, bool) or not isinstance(count, (int, torch.SymInt)):
            raise wrong_type(name, "an int or None", count)
    if certainly(count < 0):
        raise ValueError(f"{name} is {count}, but must be 0 or more, or None for no bound")
    return count  # type: ignore[no-any-return]


def _plain(scalar: object) -> object:
    """Dynamo takes NumPy's scalars for arrays with no axes."""
    is_numpy = isinstance(scalar, (np.generic, np.ndarray)) and scalar.ndim == 0
    return scalar.item() if is_numpy else scalar  # type: ignore[attr-defined]


def check_backend(backend: str, device: torch.device) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    home = {"triton": "cuda", "interpreter": "cpu"}.get(backend)
    if home is not None and device.type not in (home, "meta"):
        raise ValueError(f"backend {backend!r} runs on {home}, but the tensors are on {device}")


def wrong_shape(name: str, tensor: torch.Tensor, expected: str) -> ValueError:
    return ValueError(f"{name} has shape {tuple(tensor.shape)}, but {expected}")
