"""The types of traced values, by torch's names, and torch's promotion among them.

Names are quicker to look up and to write than dtypes. Python's numbers have the types "int" and
"float", which give way to a tensor's type of the same kind.
"""

import torch

INTEGER_BITS = {"uint8": 8, "int8": 8, "int16": 16, "int32": 32, "int64": 64}
FP8 = frozenset({"float8_e4m3fn", "float8_e5m2"})
NARROW_FLOATS = frozenset({"float16", "bfloat16", *FP8})
FLOATS = frozenset({"float32", "float64", "float", *NARROW_FLOATS})

TORCH_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in ("bool", *INTEGER_BITS, *sorted(FLOATS - {"float"}))
}
NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}

# Graphs lack these types, so a tensor that has one is converted when it is captured.
CARRIERS = {"int8": torch.int32, "int16": torch.int32, "float64": torch.float32}

_OF_NUMBERS = {"int": "int64", "float": "float32"}


def kind(dtype: str) -> int:
    """0 for booleans, 1 for integers and 2 for floats."""
    return 2 if dtype in FLOATS else int(dtype != "bool")


def wrapped(number: int, dtype: str) -> int:
    """What torch makes of a Python int that it combines with integers of `dtype`."""
    count = 1 << INTEGER_BITS[dtype]
    lowest = 0 if dtype == "uint8" else -count // 2
    return (number - lowest) % count + lowest


def _promoted(first: str, second: str) -> str:
    if kind(first) != kind(second):
        higher = max(first, second, key=kind)
        return _OF_NUMBERS.get(higher, higher)
    of_tensors = {first, second} - _OF_NUMBERS.keys()
    if len(of_tensors) < 2:
        return of_tensors.pop() if of_tensors else _OF_NUMBERS[first]
    if of_tensors & FP8:
        return "float32"
    return NAMES[torch.promote_types(TORCH_DTYPES[first], TORCH_DTYPES[second])]


_ALL = (*TORCH_DTYPES, *_OF_NUMBERS)
PROMOTED = {first: {second: _promoted(first, second) for second in _ALL} for first in _ALL}
