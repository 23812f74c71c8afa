"""Checks on single arguments. Each error names the argument."""

from collections.abc import Collection

import numpy as np
import torch

from sdpa_graph.frontend.arguments import wrong_type
from sdpa_graph.passes.validate.tensors import FLOAT_MAX

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)
BACKENDS = ("auto", "triton", "interpreter", "reference")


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


def check_flag(name: str, flag: object) -> None:
    if flag is not True and flag is not False:
        raise wrong_type(name, "True or False", flag)


def checked_number(name: str, number: object) -> float:
    if isinstance(number, np.generic):
        number = number.item()
    if isinstance(number, bool) or not isinstance(number, (float, int, torch.SymFloat)):
        raise wrong_type(name, "a number", number)
    if not -FLOAT_MAX <= number <= FLOAT_MAX:
        raise ValueError(f"{name} is {number}, but must be finite in fp32")
    return float(number)


def checked_count(name: str, count: object) -> int:
    if isinstance(count, np.generic):
        count = count.item()
    if isinstance(count, bool) or not isinstance(count, (int, torch.SymInt)):
        raise wrong_type(name, "an int or None", count)
    if count < 0:
        raise ValueError(f"{name} is {count}, but must be 0 or more, or None for no bound")
    return count  # type: ignore[return-value]


def check_backend(backend: str, device: torch.device) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    home = {"triton": "cuda", "interpreter": "cpu"}.get(backend)
    if home is not None and device.type not in (home, "meta"):
        raise ValueError(f"backend {backend!r} runs on {home}, but the tensors are on {device}")


def wrong_shape(name: str, tensor: torch.Tensor, expected: str) -> ValueError:
    return ValueError(f"{name} has shape {tuple(tensor.shape)}, but {expected}")
