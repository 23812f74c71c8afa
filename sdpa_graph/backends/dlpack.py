"""Reads the address and layout of any array that speaks DLPack."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from sdpa_graph.backends.devices import CPU
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.tensor import Shape, row_major

_HOST_DEVICE_TYPES = (1, 3, 11)  # CPU, and pinned for CUDA or ROCm
_GPU_DEVICE_TYPES = (2, 10, 13)  # CUDA, ROCm, CUDA managed
_NO_SYNCHRONISATION = -1
# Where the DLTensor starts in each kind of capsule.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
# In the versioned kind.
_FLAGS_OFFSET, _READ_ONLY = 24, 1
_DATA_TYPES = {
    (0, 8): DataType.INT8,
    (0, 32): DataType.INT32,
    (0, 64): DataType.INT64,
    (1, 8): DataType.UINT8,
    (2, 16): DataType.HALF,
    (2, 32): DataType.FLOAT,
    (2, 64): DataType.DOUBLE,
    (4, 16): DataType.BFLOAT16,
    (6, 8): DataType.BOOLEAN,
    (10, 8): DataType.FP8_E4M3,
    (12, 8): DataType.FP8_E5M2,
}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("type_code", c_uint8),
        ("type_bits", c_uint8),
        ("type_lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


@dataclass(frozen=True)
class Array:
    address: int
    device: int
    dim: Shape
    stride: Shape
    itemsize: int
    data_type: DataType | None  # None for a type that has no name here
    is_read_only: bool


def read_dlpack(array: Any) -> Array:
    """The address stays valid for as long as `array` lives."""
    device_type, device_id = array.__dlpack_device__()
    if device_type not in (*_HOST_DEVICE_TYPES, *_GPU_DEVICE_TYPES):
        raise ValueError(f"DLPack device type {int(device_type)} is neither a CPU nor a GPU")
    on_host = device_type in _HOST_DEVICE_TYPES
    stream = None if on_host else _NO_SYNCHRONISATION
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # an exporter from before DLPack 1.0
        capsule = array.__dlpack__(stream=stream)

    name = _capsule_name(capsule)
    start = _capsule_pointer(capsule, name)
    tensor = _DLTensor.from_address(start + _TENSOR_OFFSETS[name])
    flags = c_uint64.from_address(start + _FLAGS_OFFSET).value if _TENSOR_OFFSETS[name] else 0
    dim = tuple(tensor.shape[: tensor.ndim])
    return Array(
        address=(tensor.data or 0) + tensor.byte_offset,
        device=CPU if on_host else device_id,
        dim=dim,
        stride=tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major(dim),
        itemsize=tensor.type_bits * tensor.type_lanes // 8,
        data_type=_DATA_TYPES.get((tensor.type_code, tensor.type_bits)),
        is_read_only=bool(flags & _READ_ONLY),
    )
