"""How an operand reaches shared memory. What is said here is what a kernel allocates."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.elements import Buffer
from sdpa_graph.nodes.specs import parameters as p
from sdpa_graph.nodes.specs.spec import Hook, Spec
from sdpa_graph.nodes.tensor import Shape

# The size of a tensor's row axis in its map. `passes/schedule/feeds/windows.py` explains it.
WRAP = 2**30


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A view of a buffer that TMA moves in boxes. Strides count elements.

    A skeleton sees it as its position among the kernel's `maps`.
    """

    buffer: Buffer
    shape: Shape
    strides: Shape
    box: Shape
    swizzle_bytes: int


class SharedBlocks(Spec):
    """An array of blocks in shared memory: `shape` is their count, then the shape of each."""

    dtype: DataType
    shape: Shape
    swizzle_bytes: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def with_count(self, count: int) -> Self:
        return replace(self, shape=(count, *self.shape[1:]))


def shared_bytes(spec: Spec) -> int:
    return sum(blocks.nbytes for blocks in spec.find(SharedBlocks).values())


class Windowed(Spec):
    """TMA copies the live rows, and zeros for the others. `window` gives the kernels' `Window`."""

    map: TensorMap
    window: Hook[p.Batch, p.Head]
    has_start: bool  # whether the first rows may be dead too


class Dense(Windowed):
    """Evenly spaced rows."""

    kind: Literal["dense"] = "dense"


class Paged(Windowed):
    """Evenly spaced rows within each page. A row's `box` adds to the head coordinate.

    A block is so many `boxes` down, and so many `strips` of one swizzle's width across. A copy
    fills one run of shared memory, so a box takes one for each strip. If the block `is_banded`, the
    strips take turns there, a band of 8 rows at a time, and a box takes a single copy.
    """

    kind: Literal["paged"] = "paged"
    box: Hook[p.Batch, p.Head, p.Column]
    box_rows: int
    boxes: int
    strips: int
    is_banded: bool
    # For boxes whose rows are all live: (head, row, column), or (head, band, strip, row, column).
    whole_map: TensorMap
    # The producers that share a tile's boxes.
    first_producer: int = 0
    producers: int = 1


class Listed(Spec):
    """Rows that lie anywhere, by cp.async from a whole warpgroup.

    `offset` counts 16 bytes from `base`, and is negative for a row of zeros.
    """

    kind: Literal["listed"] = "listed"
    features: int
    base: Hook[()]
    offset: Hook[p.Batch, p.Head, p.Column]


class Staged(Spec):
    """Whole blocks in workspace, by TMA. `at` gives the coordinates of one."""

    kind: Literal["staged"] = "staged"
    map: TensorMap
    at: Hook[p.Batch, p.Head, p.First, p.Block]


class Transposed(Spec):
    """The producer's warpgroup transposes each tile of 8-bit rows that another feed has brought."""

    kind: Literal["transposed"] = "transposed"


class Feed(Spec):
    """A ring of slots, each of which takes a tile of the source.

    A tensor's sides are powers of two, so a slot has several `blocks`. They lie side by side,
    unless they are `stacked`.
    """

    source: Dense | Paged | Listed | Staged | Transposed
    memory: SharedBlocks
    blocks: int
    stacked: bool = False
    slot_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "slot_bytes", self.memory.with_count(self.blocks).nbytes)

    @property
    def depth(self) -> int:
        return self.memory.shape[0] // self.blocks

    def with_depth(self, depth: int) -> Self:
        return replace(self, memory=self.memory.with_count(depth * self.blocks))
