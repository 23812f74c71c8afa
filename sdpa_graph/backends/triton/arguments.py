"""A kernel's arguments, and the offsets that its loads and stores make of them."""

from dataclasses import dataclass

from sdpa_graph.nodes.dtypes import FP8, INT32, INT64, DataType
from sdpa_graph.nodes.elements import Axis, Buffer, Load, Store, is_per_head
from sdpa_graph.nodes.sizes import gcd
from sdpa_graph.nodes.tensor import VECTOR_BYTES
from sdpa_graph.nodes.values import Parameter, Value, cast, constant, is_constant
from sdpa_graph.passes.simplify.identities import simplify


@dataclass(frozen=True)
class Argument:
    """An entry of `args`: a buffer's address, a host scalar's value, or a parameter."""

    source: Buffer | Parameter
    dtype: DataType
    multiple_of: int = 1

    @property
    def is_pointer(self) -> bool:
        return isinstance(self.source, Buffer) and not self.source.on_host

    @property
    def type(self) -> str:
        return "*" * self.is_pointer + self.dtype.triton_name


class ArgumentTable:
    def __init__(self, holds_fp8_as_bytes: bool) -> None:
        self._byte_types = FP8 if holds_fp8_as_bytes else ()
        self._positions: dict[Buffer | Parameter, int] = {}
        self._multiples: dict[Buffer | Parameter, int] = {}

    def held_as(self, dtype: DataType) -> DataType:
        """The type that Triton sees, in memory and in registers."""
        return DataType.UINT8 if dtype in self._byte_types else dtype

    def position(self, source: Buffer | Parameter) -> int:
        return self._positions.setdefault(source, len(self._positions))

    def offsets(self, access: Load | Store) -> list[Value]:
        """In elements, and 64-bit if the buffer is large enough to need it.

        Those that vary along fewer axes come first. Added to the pointer in turn, they share most
        of the work, and a thread's neighbouring elements differ by a constant in the instruction.
        """
        buffer = access.buffer
        is_large = buffer.is_ragged or buffer.span_bytes // buffer.dtype.itemsize >= 2**31
        dtype = INT64 if is_large else INT32
        if not buffer.on_host:
            self._multiples[buffer] = min(buffer.alignment, VECTOR_BYTES)
        is_tile = not all(map(is_per_head, access.indices))
        lanes = min(buffer.alignment, VECTOR_BYTES) // buffer.dtype.itemsize
        is_matrix = sum(not is_per_head(x) for x in access.indices[-2:]) == 2
        offsets: dict[frozenset[Value], Value] = {}
        for axis, (index, step) in enumerate(zip(access.indices, buffer.strides, strict=True)):
            stride: Value = constant(1, dtype)
            if step != 1:
                stride = Parameter(f"{buffer.name}_stride_{axis}", step, dtype)
                # Only rows of features are read as vectors. Other strides change with the length.
                if 1 in buffer.strides and buffer.shape[-1] > 1 and is_tile:
                    self._multiples[stride] = int(gcd(step, lanes))
            elif is_matrix and isinstance(index, Axis) and isinstance(index.extent, Parameter):
                # A bias whose rows end with a whole vector is guarded a vector at a time.
                if lanes > self._multiples.get(index.extent, 1) and index.size % lanes == 0:
                    self._multiples[index.extent] = lanes
            axes = frozenset(x for x in index.axes if not is_per_head(x))
            offsets[axes] = offsets.get(axes, constant(0, dtype)) + cast(index, dtype) * stride
        ordered = (simplify(offsets[axes]) for axes in sorted(offsets, key=len))
        return [offset for offset in ordered if not is_constant(offset, 0)]

    def arguments(self) -> tuple[Argument, ...]:
        return tuple(
            Argument(source, self.held_as(source.dtype), self._multiples.get(source, 1))
            for source in self._positions
        )
