"""How cuDNN frontend spells floats and embedded scalars."""

import ctypes
import re
import struct

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.serialization.codecs import (
    FLOAT,
    INTEGER,
    STRING,
    UNREAD,
    Codec,
    named,
    read_record,
    unexpected,
)

# A scalar's type and number.
Scalar = tuple[DataType, int | float]

# In the order of the index that stands for each.
_LAYOUTS = {
    DataType.INT64: ">q",
    DataType.INT32: ">i",
    DataType.HALF: ">e",
    DataType.FLOAT: ">f",
    DataType.DOUBLE: ">d",
    DataType.BFLOAT16: ">f",  # its first two bytes
}
_TYPES = list(_LAYOUTS)
_FLOAT_DIGITS = 9


def _from_bits(dtype: DataType, value: object, path: str) -> int | float:
    digits, layout = 2 * dtype.itemsize, _LAYOUTS[dtype]
    if not isinstance(value, str) or not re.fullmatch(f"[0-9A-Fa-f]{{{digits}}}", value):
        raise unexpected(path, f"the {digits} hexadecimal digits of a {dtype.name}", value)
    number: int | float
    [number] = struct.unpack(layout, bytes.fromhex(value).ljust(struct.calcsize(layout), b"\0"))
    return _shortest(number) if dtype is DataType.FLOAT else number


def _to_bits(dtype: DataType, number: float) -> str:
    rounded = ctypes.c_float(number).value if dtype is DataType.FLOAT else int(number)
    return struct.pack(_LAYOUTS[dtype], rounded).hex().upper()


def _shortest(number: float) -> float:
    """The shortest decimal that rounds to this fp32: 0.1, as the graph's author wrote it."""
    decimals = (float(f"{number:.{digits}g}") for digits in range(1, _FLOAT_DIGITS + 1))
    return next((x for x in decimals if ctypes.c_float(x).value == number), number)


FLOAT_BITS = Codec(
    lambda value, path: _from_bits(DataType.FLOAT, value, path),
    lambda number: _to_bits(DataType.FLOAT, number),
)


def _read_runtime_scalar(value: object, path: str) -> Scalar:
    record = read_record(value, path, {"index": INTEGER, "value": UNREAD})
    if record["index"] not in range(len(_TYPES)):
        raise unexpected(f"{path}.index", f"0 to {len(_TYPES) - 1}", record["index"])
    dtype = _TYPES[record["index"]]
    return dtype, _number_codec(dtype).read(record["value"], f"{path}.value")


def _number_codec(dtype: DataType) -> Codec:
    if dtype is DataType.DOUBLE:
        return FLOAT
    return FLOAT_BITS if dtype.is_float else Codec(INTEGER.read, int)


def _read_constant(value: object, path: str) -> Scalar:
    types = named({dtype.name: dtype for dtype in _TYPES})
    record = read_record(value, path, {"type": types, "raw": STRING})
    return record["type"], _from_bits(record["type"], record["raw"], f"{path}.raw")


def _write_runtime_scalar(scalar: Scalar) -> dict[str, object]:
    dtype, number = scalar
    return {"index": _TYPES.index(dtype), "value": _number_codec(dtype).write(number)}


def _write_constant(scalar: Scalar) -> dict[str, object]:
    return {"type": scalar[0].name, "raw": _to_bits(*scalar)}


RUNTIME_SCALAR = Codec(_read_runtime_scalar, _write_runtime_scalar)
CONSTANT = Codec(_read_constant, _write_constant)
