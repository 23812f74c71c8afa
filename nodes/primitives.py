"""Whole-tensor primitives: with `Pointwise`, all that is left of a graph after `expand`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from sdpa_graph.nodes.dtypes import FLOAT, FP8, INT8, INT32, DataType
from sdpa_graph.nodes.op_table import Op, ReduceKind
from sdpa_graph.nodes.sizes import length_of
from sdpa_graph.nodes.tensor import Shape, Tensor
from sdpa_graph.nodes.values import (
    Constant,
    Parameter,
    Pointwise,
    Value,
    broadcast_shapes,
    cast,
    is_constant,
    walk,
)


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


MAX_PARTS = 2**16


@dataclass(frozen=True)
class Summation:
    """What is asked of the order of a matmul's sum. Whatever is unset is left to the scheduler."""

    is_repeatable: bool = False
    parts: int | None = None
    part_size: int | None = None


ANY_ORDER = Summation()


@dataclass(frozen=True, eq=False)
class Matmul(Value):
    """Sums in fp32. The operands have one rank, and batch axes of size 1 broadcast."""

    left: Value
    right: Value
    summation: Summation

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
    """The largest magnitude in each group of whole matrices, or NaN if the group holds one."""

    dim: Shape

    @cached_property
    def shape(self) -> Shape:
        return self.dim


@dataclass(frozen=True, eq=False)
class Indexed(Value):
    """`indices` has an integer tensor for each axis of a table. They broadcast together."""

    x: Value
    indices: tuple[Value, ...]

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.x, *self.indices)


@dataclass(frozen=True, eq=False)
class Gather(Indexed):
    """`x[indices]`, or zero where an index is out of range."""

    @cached_property
    def shape(self) -> Shape:
        return broadcast_shapes(*(index.shape for index in self.indices))


@dataclass(frozen=True, eq=False)
class Scatter(Indexed):
    """Adds each element of `x` into zeros at `indices`, in no fixed order, if they are in range."""

    dim: Shape

    @cached_property
    def shape(self) -> Shape:
        return self.dim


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
        return tuple(map(length_of, self.ranges))


@dataclass(frozen=True, eq=False)
class Repeat(Unary):
    """Each element `times` over along `axis`: how a group of heads shares one."""

    axis: int
    times: int

    @cached_property
    def shape(self) -> Shape:
        return with_size(self.x.shape, self.axis, self.x.shape[self.axis] * self.times)


@dataclass(frozen=True, eq=False)
class Ragged:
    """Where each sequence of a tensor starts, and how far it reaches along some axes.

    Those have one number for each sequence. Past a length, nothing is read or written.
    """

    start: Value
    lengths: Mapping[int, Value]
    capacity: Parameter  # the buffer's bytes


@dataclass(frozen=True, eq=False)
class Fill:
    """What a packed output's `rows` hold where no sequence writes: `number` times `check`.

    Its sequences leave no gap in `covered`, if that is given and the check holds.
    """

    rows: int
    number: float
    check: Value
    covered: tuple[Value, Value] | None


@dataclass(frozen=True, eq=False)
class Program:
    """What `expand` makes of a graph. `origins` holds node names, for `explain` alone."""

    tensors: tuple[Tensor, ...]
    outputs: Mapping[int, Value]
    origins: Mapping[Value, str]
    ragged: Mapping[int, Ragged]
    fills: Mapping[int, Fill]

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


def amax(x: Value, shape: Shape = ()) -> Value:
    return Amax(cast(x, FLOAT), (1,) * (len(x.shape) - len(shape)) + shape)


def block_amax(x: Value, axis: int, block: int) -> Value:
    """A gather pads the last block with zeros. It always does, so that one plan serves any size."""
    blocks = -(-x.shape[axis] // block)
    padded = Gather(cast(x, FLOAT), indices_of(with_size(x.shape, axis, blocks * block)))
    return reduce_axis(ReduceKind.MAX, abs(padded), axis, blocks)


def without_padding(value: Reduce) -> Value:
    """What a reduction combines, less any zeros that only fill a block amax's last block."""
    match value.x:
        case Pointwise(op=Op.ABS, args=(Gather(x=x),)) if len(x.shape) == len(value.shape):
            if block_amax(x, value.axis, value.group) is value:
                return abs(x)
    return value.x


def reshaped(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else Reshape(x, shape)


def repeated(x: Value, axis: int, size: int) -> Value:
    """`x`, with each element serving a group of neighbours on an axis of `size`."""
    return x if x.shape[axis] in (1, size) else Repeat(x, axis, size // x.shape[axis])


def with_rank(x: Value, rank: int) -> Value:
    return broadcast_to(x, (1,) * (rank - len(x.shape)) + x.shape)


def indices_of(shape: Sequence[int]) -> tuple[Value, ...]:
    return tuple(Index(len(shape), axis, size) for axis, size in enumerate(shape))


def unbroadcast(x: Value) -> Value:
    return x.x if isinstance(x, Broadcast) else x


def is_within(index: Value, size: int) -> bool:
    """Whether `index` is sure to lie in range(size)."""
    match index:
        case Constant(number=number):
            return 0 <= number < size
        case Index():
            return index.size <= size
        case Broadcast(x=x):
            return is_within(x, size)
        case Pointwise(op=Op.FLOORDIV, args=(x, by)):
            match unbroadcast(x), unbroadcast(by):
                case Index(size=count), Constant(number=divisor):
                    return count <= size * divisor
        case Pointwise(op=Op.MUL, args=(Pointwise(op=Op.FLOORDIV, args=(x, step)), factor)):
            return step is factor and isinstance(step, Constant) and is_within(x, size)
        case Pointwise(op=Op.FLOORMOD, args=(Index(), Constant(number=divisor))):
            return 0 < divisor <= size
        case Pointwise(op=Op.MIN, args=(Pointwise(op=Op.MAX, args=(_, low)), Parameter() as high)):
            return not index.dtype.is_float and is_constant(low, 0) and 0 <= high.number < size
    return False


def are_multiplied(left: DataType, right: DataType) -> bool:
    """Whether a matmul takes these types as they are."""
    return {left, right} <= set(FP8) or (left is right and (left.is_float or left is INT8))


def matmul(left: Value, right: Value, summation: Summation = ANY_ORDER) -> Value:
    """Aligns ranks, shares heads in groups, and widens other types to fp32."""
    if not are_multiplied(left.dtype, right.dtype):
        left, right = cast(left, FLOAT), cast(right, FLOAT)
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])

    def aligned(x: Value) -> Value:
        x = with_rank(x, len(batch) + 2)
        for axis, size in enumerate(batch):
            x = repeated(x, axis, size)
        return x

    return Matmul(aligned(left), aligned(right), summation)
