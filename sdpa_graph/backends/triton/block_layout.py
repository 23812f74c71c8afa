"""Where each parameter of a plan's kernels lies, in the one block of memory that holds them all."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from sdpa_graph.backends import KernelCompileError
from sdpa_graph.backends.driver import TENSOR_MAP_BYTES
from sdpa_graph.backends.store import Binary
from sdpa_graph.backends.triton.emit import HookSource
from sdpa_graph.nodes.checks import Capacity
from sdpa_graph.nodes.elements import Buffer
from sdpa_graph.nodes.plan import Plan, Stage
from sdpa_graph.nodes.reports import MAILBOX
from sdpa_graph.nodes.specs.feeds import TensorMap

WORD = 8
_FORMATS = {"fp32": "f4x", "i32": "i4x", "i64": "q"}
# Triton appends two pointers to every kernel, for scratch memory that these kernels do not use.
_TRAILING_POINTERS = 2


@dataclass(frozen=True)
class Kernel:
    binary: Binary
    programs: int
    parameters: list[int]  # where each lies in the block


@dataclass(frozen=True)
class MapPlace:
    view: TensorMap
    box: list[int]
    word: int  # of its buffer's address
    at: int


class BlockLayout:
    """The block has a word for each buffer's address, then the tensor maps, then other numbers."""

    def __init__(
        self, plan: Plan, sources: Sequence[HookSource], binaries: Sequence[Binary], mailbox: int
    ) -> None:
        self._mailbox = mailbox
        tensors = {x: x.position for x in plan.buffers if x.position is not None and not x.on_host}
        tensors.pop(MAILBOX, None)
        offsets = plan.workspace_offsets
        self._words = {x: word for word, x in enumerate((*tensors, *offsets))}
        self.tensor_words = [(self._words[x], position) for x, position in tensors.items()]
        self.workspace_words = [(self._words[x], offset) for x, offset in offsets.items()]
        self.workspace_bytes = plan.workspace_bytes
        addresses_end = len(self._words) * WORD
        self._maps_at = addresses_end + -addresses_end % TENSOR_MAP_BYTES
        map_count = sum(len(stage.tensor_maps) for stage in plan.stages)
        self.numbers_at = self._maps_at + map_count * TENSOR_MAP_BYTES

        self.maps: list[MapPlace] = []
        self.scalars: list[tuple[int, int, int]] = []  # (place, position, bytes)
        self.values: list[float] = []
        self._formats: list[str] = []
        self.kernels = [
            Kernel(binary, stage.programs, self._parameters(stage, hooks, binary, plan))
            for stage, hooks, binary in zip(plan.stages, sources, binaries, strict=True)
        ]
        self.numbers = struct.Struct("=" + "".join(self._formats))
        self.size = self.numbers_at + self.numbers.size

    def _parameters(self, stage: Stage, hooks: HookSource, binary: Binary, plan: Plan) -> list[int]:
        places = []
        for argument in hooks.arguments:
            source = argument.source
            if isinstance(source, Capacity):
                places.append(self._number("i64", 0))
                self.tensor_words.append((places[-1] // WORD, ~source.position))
            elif source is MAILBOX:
                places.append(self._number("i64", self._mailbox))
            elif not isinstance(source, Buffer):
                places.append(self._number(source.dtype.triton_name, source.number))
            elif source.on_host:
                places.append(self._number("i64", 0))
                assert source.position is not None
                self.scalars.append((places[-1], source.position, source.dtype.itemsize))
            else:
                places.append(self._words[source] * WORD)
        for view, box in zip(stage.tensor_maps.values(), binary.boxes, strict=True):
            places.append(self._maps_at + len(self.maps) * TENSOR_MAP_BYTES)
            self.maps.append(MapPlace(view, box, self._words[view.buffer], places[-1]))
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
        return self.numbers_at + (len(self.values) - 1) * WORD
