"""What `schedule` makes of fused work: stages that a back end compiles and launches in order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import TypeAlias

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.elements import Buffer, Load, Store
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import Value, walk

WORKSPACE_ALIGNMENT = 256

Setting: TypeAlias = int | DataType
Results: TypeAlias = "Value | tuple[Results, ...]"


class Skeleton(Enum):
    """(kernel family, module, function) of a hand-written kernel that hooks complete."""

    MAP = "portable", "generic", "map_kernel"
    REDUCE_ROWS = "portable", "generic", "reduce_rows_kernel"
    REDUCE_TILES = "portable", "generic", "reduce_tiles_kernel"
    MATMUL = "portable", "generic", "matmul_kernel"
    CHECK = "portable", "checks", "check_kernel"
    CLASSIFY_TILES = "portable", "block_map", "classify_kernel"
    LIST_TILES = "portable", "block_map", "list_kernel"
    SWEEP = "portable", "sweep", "sweep_kernel"
    COMBINE = "portable", "combine", "combine_kernel"
    FORWARD = "portable", "forward", "forward_kernel"
    BACKWARD = "portable", "backward", "backward_kernel"
    HOPPER_FORWARD = "hopper", "forward", "forward_kernel"
    HOPPER_BACKWARD = "hopper", "backward", "backward_kernel"
    HOPPER_WIDE_BACKWARD = "hopper", "wide_backward", "wide_backward_kernel"

    def __init__(self, family: str, module: str, function: str) -> None:
        self.family = family
        self.module = module
        self.function = function


def flatten(results: Results) -> Iterator[Value]:
    if isinstance(results, Value):
        yield results
    else:
        for result in results:
            yield from flatten(result)


@dataclass(frozen=True, eq=False)
class Hook:
    """A straight-line function that a skeleton calls.

    With `interior`, it also takes EDGE, and returns those results on tiles that need no mask.
    """

    name: str
    parameters: tuple[str, ...]
    results: Results = ()
    stores: tuple[Store, ...] = ()
    interior: "Results | None" = None

    @property
    def roots(self) -> list[Value]:
        interior = () if self.interior is None else self.interior
        return [*self.stores, *flatten((self.results, interior))]


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A view of a buffer that Hopper's copy engine moves in blocks. Strides count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    block: Shape
    swizzle_bytes: int


@dataclass(frozen=True, eq=False)
class Stage:
    """One launch. `settings` are compiled in, and `sizes` are passed at launch."""

    name: str
    skeleton: Skeleton
    programs: int
    hooks: tuple[Hook, ...]
    settings: Mapping[str, Setting]
    sizes: Mapping[str, int]
    tensor_maps: Mapping[str, TensorMap] = field(default_factory=dict)
    warps: int = 4
    pipeline_depth: int = 1
    registers: int | None = None  # that a thread may have. By itself, ptxas aims for fewer.
    flop: int = 0
    releases_next: bool = False  # it is so short that the next stage may be launched meanwhile
    # Which piece of fused work it belongs to, and the nodes of that piece.
    work_number: int | None = None
    node_names: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()

    @cached_property
    def accesses(self) -> list[Load | Store]:
        values = walk(root for hook in self.hooks for root in hook.roots)
        return [value for value in values if isinstance(value, Load | Store)]

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        users = (*self.accesses, *self.tensor_maps.values())
        return tuple(dict.fromkeys(user.buffer for user in users))


@dataclass(frozen=True, eq=False)
class Plan:
    """`messages` has what each ticket says, of those that its kernels may report."""

    target: Target
    stages: tuple[Stage, ...]
    notes: tuple[str, ...]
    messages: Mapping[int, str]

    @property
    def family(self) -> str:
        tuned = any(stage.skeleton.family == "hopper" for stage in self.stages)
        return "hopper" if tuned else "portable"

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(buffer for stage in self.stages for buffer in stage.buffers))

    @cached_property
    def workspace_offsets(self) -> dict[Buffer, int]:
        offsets: dict[Buffer, int] = {}
        end = 0
        for buffer in self.buffers:
            if buffer.position is None:
                offsets[buffer] = end + -end % WORKSPACE_ALIGNMENT
                end = offsets[buffer] + buffer.span_bytes
        return offsets

    @cached_property
    def workspace_bytes(self) -> int:
        ends = (offset + buffer.span_bytes for buffer, offset in self.workspace_offsets.items())
        return max(ends, default=0)


def map_results(transform: Callable[[Value], Value], results: Results) -> Results:
    if isinstance(results, Value):
        return transform(results)
    return tuple(map_results(transform, result) for result in results)
