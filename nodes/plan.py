"""What `schedule` makes of fused work: stages that a back end compiles and launches in order."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from sdpa_graph.nodes.elements import Buffer, Load, Store
from sdpa_graph.nodes.specs.feeds import TensorMap
from sdpa_graph.nodes.specs.spec import PORTABLE, AnyHook, Hook, KernelSpec, Skeleton
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import walk

WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class Stage:
    """One launch."""

    name: str
    spec: KernelSpec
    programs: int
    warps: int = 4
    pipeline_depth: int = 1
    registers: int | None = None  # that a thread may have. By itself, ptxas aims for fewer.
    flop: int = 0
    loads_first: bool = False  # Triton moves no load above a store, and so would wait for each
    releases_next: bool = False  # it is so short that the next stage may be launched meanwhile
    holds_fp8_as_bytes: bool = False  # on a target where Triton has no such types
    has_ptx: bool = False  # whether its hooks may use inline PTX
    # Which piece of fused work it belongs to, and the nodes of that piece.
    work_number: int | None = None
    node_names: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()

    @property
    def skeleton(self) -> Skeleton:
        return self.spec.skeleton

    @cached_property
    def hooks(self) -> dict[str, AnyHook]:
        return self.spec.find(Hook)

    @cached_property
    def tensor_maps(self) -> dict[str, TensorMap]:
        return self.spec.find(TensorMap)

    @cached_property
    def accesses(self) -> list[Load | Store]:
        values = walk(root for hook in self.hooks.values() for root in hook.roots)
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
        """Every plan may have portable stages, so any other family names it."""
        families = (stage.skeleton.family for stage in self.stages)
        return next((family for family in families if family != PORTABLE), PORTABLE)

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
