"""Loads compiled stages onto a GPU and launches them, with no allocation and no synchronising."""

import ctypes
import re
import struct
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from sdpa_graph.backends import KernelCompileError
from sdpa_graph.backends.driver import TENSOR_MAP_BYTES, driver
from sdpa_graph.backends.store import Binary
from sdpa_graph.backends.triton.compiler import compile_plan
from sdpa_graph.backends.triton.emit import emit
from sdpa_graph.nodes.elements import Buffer
from sdpa_graph.nodes.plan import Plan, Stage, TensorMap

_FORMATS = {"fp32": "f", "i32": "i", "i64": "q"}
_WORD = 8
# Triton appends two pointers to every kernel, for scratch memory that these kernels do not use.
_TRAILING_POINTERS = 2


class GpuExecutable:
    def __init__(
        self, plan: Plan, device_ordinal: int, known: dict[str, Binary] | None = None
    ) -> None:
        self._plan = plan
        self._ordinal = device_ordinal
        self._lock = threading.Lock()
        binaries = compile_plan(plan, known)
        with driver().current(device_ordinal):
            self._launches = [
                _Launch(stage, binary, plan, device_ordinal)
                for stage, binary in zip(plan.stages, binaries, strict=True)
            ]

    @property
    def workspace_bytes(self) -> int:
        return self._plan.workspace_bytes

    def run(self, addresses: Mapping[int, int], workspace: int, stream: int) -> None:
        located = self._plan.locate(addresses, workspace)
        # The driver copies a launch's parameters, so they are free again once it returns.
        with self._lock, driver().current(self._ordinal):
            for launch in self._launches:
                launch(located, stream)


@cache
def _function(_ordinal: int, image: bytes, name: str, shared_bytes: int) -> int:
    """Each GPU loads a kernel once, however many graphs and shapes use it."""
    return driver().load(image, name, shared_bytes)


@dataclass
class _MapParameter:
    tensor_map: TensorMap
    box: list[int]
    location: int
    encoded_for: int | None = None

    def point_at(self, address: int) -> None:
        if address != self.encoded_for:
            view, dtype = self.tensor_map, self.tensor_map.buffer.dtype
            strides = [stride * dtype.itemsize for stride in view.strides]
            driver().encode_tensor_map(
                self.location,
                address,
                dtype.triton_name,
                view.shape,
                strides,
                self.box,
                view.swizzle_bytes,
            )
            self.encoded_for = address


class _Launch:
    """A stage's parameters, laid out once. A call fills in only the addresses."""

    def __init__(self, stage: Stage, binary: Binary, plan: Plan, ordinal: int) -> None:
        self._stage = stage
        self._binary = binary
        self._function = _function(ordinal, binary.image, binary.name, binary.shared_bytes)
        self._storage: list[ctypes.Array[ctypes.c_char]] = []
        self._pointers: list[tuple[Buffer, ctypes.c_uint64]] = []
        self._host_scalars: list[tuple[Buffer, int]] = []
        self._maps: list[_MapParameter] = []
        self._locations: list[int] = []

        for argument in emit(stage, plan.target).arguments:
            source = argument.source
            if not isinstance(source, Buffer):
                self._append(_FORMATS[source.dtype.triton_name], source.number)
            elif source.on_host:
                self._host_scalars.append((source, self._append("q", 0)))
            else:
                self._pointers.append((source, ctypes.c_uint64.from_address(self._append("q", 0))))
        for size in stage.sizes.values():
            self._append("i", size)
        for tensor_map, box in zip(stage.tensor_maps.values(), binary.boxes, strict=True):
            self._maps.append(_MapParameter(tensor_map, box, self._reserve(TENSOR_MAP_BYTES)))
            for size in tensor_map.shape:
                self._append("i", size)
            for stride in tensor_map.strides:
                self._append("q", stride)
        for _ in range(_TRAILING_POINTERS):
            self._append("q", 0)
        self._parameters = (ctypes.c_void_p * len(self._locations))(*self._locations)

        declared = set(re.findall(rf"\b{binary.name}_param_\d+", binary.assembly))
        if plan.target.is_nvidia and len(declared) != len(self._locations):
            raise KernelCompileError(
                f"this Triton gives stage {stage.name} {len(declared)} parameters, "
                f"where the launcher expects {len(self._locations)}"
            )

    def _reserve(self, size: int) -> int:
        """Room for the next parameter, aligned to its size."""
        self._storage.append(ctypes.create_string_buffer(2 * size))
        start = ctypes.addressof(self._storage[-1])
        self._locations.append(start + -start % size)
        return self._locations[-1]

    def _append(self, code: str, number: float) -> int:
        packed = struct.pack(code, number if code == "f" else int(number))
        location = self._reserve(_WORD)
        ctypes.memmove(location, packed, len(packed))
        return location

    def __call__(self, located: Mapping[Buffer, int], stream: int) -> None:
        for buffer, pointer in self._pointers:
            pointer.value = located[buffer]
        for buffer, location in self._host_scalars:
            ctypes.memmove(location, located[buffer], buffer.dtype.itemsize)
        for parameter in self._maps:
            parameter.point_at(located[parameter.tensor_map.buffer])
        binary, programs = self._binary, self._stage.programs
        driver().launch(
            self._function, programs, binary.threads, binary.shared_bytes, stream, self._parameters
        )
