"""Whole-tensor primitives: with `Pointwise`, all that is left of a graph after `expand`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from sdpa_graph.nodes.dtypes import FLOAT, INT32, DataType
from sdpa_graph.nodes.ops import ReduceKind
from sdpa_graph.nodes.tensor import Shape, Tensor
from sdpa_graph.nodes.values import Value, broadcast_shapes, cast, walk


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@dataclass(frozen=True, eq=False)
class Input(Value):
    """The graph's tensor at `position`."""

    position: int
    dim: Shape
    type: DataType

    @cached_property
    def dtype(self) -> DataType:
        return self.type

    @cached_property
    def shape(self) -> Shape:
        return self.dim


@dataclass(frozen=True, eq=False)
class Index(Value):
    """0, 1, 2 and so on along `axis`. Every other axis has size 1."""

    rank: int
    axis: int
    size: int

    @cached_property
    def dtype(self) -> DataType:
        return INT32

    @cached_property
    def shape(self) -> Shape:
        return with_size((1,) * self.rank, self.axis, self.size)


@dataclass(frozen=True, eq=False)
class Matmul(Value):
    """Sums in fp32. The operands have one rank, and batch axes of size 1 broadcast."""

    left: Value
    right: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.left, self.right

    @cached_property
    def dtype(self) -> DataType:
        return FLOAT

    @cached_property
    def shape(self) -> Shape:
        batch = broadcast_shapes(self.left.shape[:-2], self.right.shape[:-2])
        return (*batch, self.left.shape[-2], self.right.shape[-1])

    @property
    def depth(self) -> int:
        return self.left.shape[-1]


@dataclass(frozen=True, eq=False)
class Unary(Value):
    x: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.x,)


@dataclass(frozen=True, eq=False)
class Reduce(Unary):
    """Shrinks `axis` to `size` by combining groups of neighbouring elements."""

    kind: ReduceKind
    axis: int
    size: int

    @cached_property
    def shape(self) -> Shape:
        return with_size(self.x.shape, self.axis, self.size)

    @property
    def group(self) -> int:
        return self.x.shape[self.axis] // self.size


@dataclass(frozen=True, eq=False)
class Amax(Unary):
    """The largest magnitude in a whole tensor, or NaN if it holds one."""

    @cached_property
    def shape(self) -> Shape:
        return (1,) * len(self.x.shape)


@dataclass(frozen=True, eq=False)
class Transpose(Unary):
    permutation: tuple[int, ...]

    @cached_property
    def shape(self) -> Shape:
        return tuple(self.x.shape[axis] for axis in self.permutation)


@dataclass(frozen=True, eq=False)
class Reshape(Unary):
    dim: Shape

    @cached_property
    def shape(self) -> Shape:
        return self.dim


@dataclass(frozen=True, eq=False)
class Broadcast(Unary):
    dim: Shape

    @cached_property
    def shape(self) -> Shape:
        return self.dim


@dataclass(frozen=True, eq=False)
class Slice(Unary):
    ranges: tuple[range, ...]

    @cached_property
    def shape(self) -> Shape:
        return tuple(map(len, self.ranges))


@dataclass(frozen=True, eq=False)
class Repeat(Unary):
    """Each element `times` over along `axis`: how a group of heads shares one."""

    axis: int
    times: int

    @cached_property
    def shape(self) -> Shape:
        return with_size(self.x.shape, self.axis, self.x.shape[self.axis] * self.times)


@dataclass(frozen=True, eq=False)
class Program:
    """What `expand` makes of a graph. `origins` holds node names, for `explain` alone."""

    tensors: tuple[Tensor, ...]
    outputs: Mapping[int, Value]
    origins: Mapping[Value, str]

    @cached_property
    def values(self) -> list[Value]:
        """The live values, operands first."""
        return walk(self.outputs.values())


def last_two_swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def transposed(x: Value) -> Value:
    return Transpose(x, last_two_swapped(len(x.shape)))


def broadcast_to(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else Broadcast(x, shape)


def reduce_axis(kind: ReduceKind, x: Value, axis: int, size: int = 1) -> Value:
    return Reduce(cast(x, FLOAT), kind, axis % len(x.shape), size)


def amax(x: Value) -> Value:
    return Amax(cast(x, FLOAT))


def matmul(left: Value, right: Value) -> Value:
    """Aligns ranks, shares heads in groups, and widens operands of unlike types to fp32."""
    if left.dtype is not right.dtype or not left.dtype.is_float:
        left, right = cast(left, FLOAT), cast(right, FLOAT)
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])

    def aligned(x: Value) -> Value:
        if len(x.shape) < len(batch) + 2:
            x = Broadcast(x, (1,) * (len(batch) + 2 - len(x.shape)) + x.shape)
        for axis, size in enumerate(batch):
            if x.shape[axis] not in (1, size):
                x = Repeat(x, axis, size // x.shape[axis])
        return x

    return Matmul(aligned(left), aligned(right))
