"""Loads compiled stages onto a GPU and launches them, with no allocation and no synchronising."""

import copy
import ctypes
import struct
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

from sdpa_graph.backends import KernelCompileError
from sdpa_graph.backends.driver import TENSOR_MAP_BYTES, driver
from sdpa_graph.backends.store import Binary
from sdpa_graph.backends.triton.compiler import compile_sources
from sdpa_graph.backends.triton.emit import HookSource, emit
from sdpa_graph.nodes.elements import Buffer
from sdpa_graph.nodes.plan import Plan, Stage, TensorMap
from sdpa_graph.nodes.sizes import Valuation, as_traced

_WORD = 8
_FORMATS = {"fp32": "f4x", "i32": "i4x", "i64": "q"}
# Triton appends two pointers to every kernel, for scratch memory that these kernels do not use.
_TRAILING_POINTERS = 2


class GpuExecutable:
    """All the stages' parameters lie in one block of memory. A call fills in only the addresses."""

    def __init__(
        self, plan: Plan, device_ordinal: int, known: dict[str, Binary] | None = None
    ) -> None:
        sources = [emit(stage, plan.target) for stage in plan.stages]
        binaries = compile_sources(plan, sources, {} if known is None else known)
        self._driver, self._ordinal = driver(), device_ordinal
        with self._driver.current(device_ordinal):
            self._layout = _Layout(plan, sources, binaries, device_ordinal)
        self._fill(as_traced)

    def resized(self, value_of: Valuation) -> Self:
        other = copy.copy(self)
        other._fill(value_of)
        return other

    def _fill(self, value_of: Valuation) -> None:
        layout = self._layout
        self.workspace_bytes: int = value_of(layout.workspace_bytes)
        self._offsets: list[int] = [*map(value_of, layout.workspace_offsets)]
        self._lock = threading.Lock()
        self._block = ctypes.create_string_buffer(layout.size + TENSOR_MAP_BYTES)
        self._start = -ctypes.addressof(self._block) % TENSOR_MAP_BYTES
        layout.numbers.pack_into(
            self._block, self._start + layout.numbers_at, *map(value_of, layout.values)
        )
        base = ctypes.addressof(self._block) + self._start
        self._host_scalars = [(base + at, position, size) for at, position, size in layout.scalars]
        self._maps = [_Map(each, base + each.at, value_of) for each in layout.maps]
        self._launches = [
            self._driver.prepared_launch(
                kernel.function,
                value_of(kernel.programs),
                kernel.binary.threads,
                kernel.binary.shared_bytes,
                [base + at for at in kernel.parameters],
                may_start_early=layout.overlaps_launches and kernel is not layout.kernels[0],
            )
            for kernel in layout.kernels
        ]

    def run(self, addresses: Mapping[int, int], workspace: int, stream: int) -> None:
        if self._driver.is_current(self._ordinal):
            self._launch(addresses, workspace, stream)
        else:
            with self._driver.current(self._ordinal):
                self._launch(addresses, workspace, stream)

    def _launch(self, addresses: Mapping[int, int], workspace: int, stream: int) -> None:
        layout = self._layout
        located = [addresses[position] for position in layout.positions]
        for offset in self._offsets:
            located.append(workspace + offset)
        # The driver copies a launch's parameters, so they are free again once it returns.
        with self._lock:
            layout.pointers.pack_into(self._block, self._start, *located)
            for location, position, size in self._host_scalars:
                ctypes.memmove(location, addresses[position], size)
            for each in self._maps:
                if each.address is None:
                    each.encode(located[each.word])
                else:
                    each.address.value = located[each.word]
            for launch, launch_stream in self._launches:
                launch_stream.value = stream
                if status := launch():
                    self._driver.check("LaunchKernel", status)


@cache
def _function(_ordinal: int, image: bytes, name: str, shared_bytes: int) -> int:
    """Each GPU loads a kernel once, however many graphs and shapes use it."""
    return driver().load(image, name, shared_bytes)


@dataclass(frozen=True)
class _Kernel:
    function: int
    binary: Binary
    programs: int
    parameters: list[int]  # where each lies in the block


@dataclass(frozen=True)
class _MapPlace:
    view: TensorMap
    box: list[int]
    word: int  # of its buffer's address
    at: int


class _Layout:
    """The block has a word for each buffer's address, then the tensor maps, then other numbers."""

    def __init__(
        self, plan: Plan, sources: Sequence[HookSource], binaries: Sequence[Binary], ordinal: int
    ) -> None:
        self.overlaps_launches = plan.target.overlaps_launches
        tensors = {x: x.position for x in plan.buffers if x.position is not None and not x.on_host}
        self.positions = [*tensors.values()]
        self.workspace_offsets = [*plan.workspace_offsets.values()]
        self.workspace_bytes = plan.workspace_bytes
        self._words = {x: word for word, x in enumerate((*tensors, *plan.workspace_offsets))}
        self.pointers = struct.Struct(f"={len(self._words)}Q")
        self._maps_at = self.pointers.size + -self.pointers.size % TENSOR_MAP_BYTES
        map_count = sum(len(stage.tensor_maps) for stage in plan.stages)
        self.numbers_at = self._maps_at + map_count * TENSOR_MAP_BYTES

        self.maps: list[_MapPlace] = []
        self.scalars: list[tuple[int, int, int]] = []  # (place, position, bytes)
        self.values: list[float] = []
        self._formats: list[str] = []
        self.kernels = [
            _Kernel(
                _function(ordinal, binary.image, binary.name, binary.shared_bytes),
                binary,
                stage.programs,
                self._parameters(stage, hooks, binary, plan),
            )
            for stage, hooks, binary in zip(plan.stages, sources, binaries, strict=True)
        ]
        self.numbers = struct.Struct("=" + "".join(self._formats))
        self.size = self.numbers_at + self.numbers.size

    def _parameters(self, stage: Stage, hooks: HookSource, binary: Binary, plan: Plan) -> list[int]:
        places = []
        for argument in hooks.arguments:
            source = argument.source
            if not isinstance(source, Buffer):
                places.append(self._number(source.dtype.triton_name, source.number))
            elif source.on_host:
                places.append(self._number("i64", 0))
                assert source.position is not None
                self.scalars.append((places[-1], source.position, source.dtype.itemsize))
            else:
                places.append(self._words[source] * _WORD)
        places += [self._number("i32", size) for size in stage.sizes.values()]
        for view, box in zip(stage.tensor_maps.values(), binary.boxes, strict=True):
            places.append(self._maps_at + len(self.maps) * TENSOR_MAP_BYTES)
            self.maps.append(_MapPlace(view, box, self._words[view.buffer], places[-1]))
            places += [self._number("i32", size) for size in view.shape]
            places += [self._number("i64", stride) for stride in view.strides]
        places += [self._number("i64", 0) for _ in range(_TRAILING_POINTERS)]

        declared = binary.assembly.partition(".entry")[2].partition(")")[0].count(".param")
        if plan.target.is_nvidia and declared != len(places):
            raise KernelCompileError(
                f"this Triton gives stage {stage.name} {declared} parameters, "
                f"where the launcher expects {len(places)}"
            )
        return places

    def _number(self, type_name: str, number: float) -> int:
        is_rounded = type_name != "fp32" and isinstance(number, float)
        self._formats.append(_FORMATS[type_name])
        self.values.append(int(number) if is_rounded else number)
        return self.numbers_at + (len(self.values) - 1) * _WORD


class _Map:
    """A tensor map in the block. It is encoded when its buffer's address is first known."""

    def __init__(self, place: _MapPlace, location: int, value_of: Valuation) -> None:
        self.word = place.word
        # The field that holds the address, once it is known to be the first.
        self.address: ctypes.c_uint64 | None = None
        self._place, self._location = place, location
        self._shape = [*map(value_of, place.view.shape)]
        self._strides = [*map(value_of, place.view.strides)]

    def encode(self, address: int) -> None:
        view, dtype = self._place.view, self._place.view.buffer.dtype
        driver().encode_tensor_map(
            self._location,
            address,
            dtype.triton_name,
            self._shape,
            [stride * dtype.itemsize for stride in self._strides],
            self._place.box,
            view.swizzle_bytes,
        )
        # No other field depends on the address: PTX's tensormap.replace changes it alone too.
        first = ctypes.c_uint64.from_address(self._location)
        self.address = first if first.value == address else None
