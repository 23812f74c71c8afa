"""Loads compiled stages onto a GPU and launches them, with no allocation and no synchronising."""

import copy
import ctypes
import threading
from collections.abc import Callable, Mapping, MutableMapping
from typing import Self

from sdpa_graph.backends import mailbox
from sdpa_graph.backends.driver import TENSOR_MAP_BYTES, driver
from sdpa_graph.backends.store import Binary
from sdpa_graph.backends.triton.block_layout import WORD, BlockLayout, MapPlace
from sdpa_graph.backends.triton.compiler import compile_sources
from sdpa_graph.backends.triton.emit import emit
from sdpa_graph.backends.triton.residence import Queue, residence_of
from sdpa_graph.nodes.plan import Plan
from sdpa_graph.nodes.sizes import Valuation, as_traced


class GpuExecutable:
    """All the stages' parameters lie in one block of memory. A call fills in only the addresses."""

    def __init__(
        self, plan: Plan, device_ordinal: int, known: MutableMapping[str, Binary] | None = None
    ) -> None:
        sources = [emit(stage) for stage in plan.stages]
        binaries = compile_sources(plan, sources, {} if known is None else known)
        self._driver, self._ordinal = driver(), device_ordinal
        self._residence = residence_of(device_ordinal)
        with self._driver.current(device_ordinal):
            self._loaded = [self._residence.load(x.image, x.name, x.shared_bytes) for x in binaries]
        self._queues: set[Queue] = set()  # those of this GPU that the residence has been told of
        self._overlaps_launches = plan.target.overlaps_launches
        mailbox.expect(plan.messages)
        reports_to = mailbox.gpu_address(self._driver, device_ordinal) if plan.messages else 0
        self._layout = BlockLayout(plan, sources, binaries, reports_to)
        self._fill(as_traced)

    def resized(self, value_of: Valuation) -> Self:
        other = copy.copy(self)
        other._fill(value_of)
        return other

    def _fill(self, value_of: Valuation) -> None:
        layout = self._layout
        self.workspace_bytes: int = value_of(layout.workspace_bytes)
        self._lock = threading.Lock()
        self._read_context, self._context = self._driver.context_reader()
        self._read_capture, self._asked_stream, self._is_capturing = self._driver.capture_reader()
        block = ctypes.create_string_buffer(layout.size + TENSOR_MAP_BYTES)
        start = -ctypes.addressof(block) % TENSOR_MAP_BYTES
        base = ctypes.addressof(block) + start
        layout.numbers.pack_into(block, start + layout.numbers_at, *map(value_of, layout.values))
        self._words = memoryview(block).cast("B")[start : start + layout.size].cast("Q")

        # The words that take a tensor's address, and those that take one in the workspace.
        self._tensor_words = [*layout.tensor_words]
        self._workspace_words = [(word, value_of(at)) for word, at in layout.workspace_words]
        self._host_scalars = [(base + at, position, size) for at, position, size in layout.scalars]
        self._maps = [(each, _encoder(each, base + each.at, value_of)) for each in layout.maps]
        self._launches = [
            self._driver.prepared_launch(
                loaded.function,
                value_of(kernel.programs),
                kernel.binary.threads,
                kernel.binary.shared_bytes,
                [base + at for at in kernel.parameters],
                may_start_early=self._overlaps_launches,
            )
            for loaded, kernel in zip(self._loaded, layout.kernels, strict=True)
        ]

    def run(self, addresses: Mapping[int, int], workspace: int, stream: int) -> None:
        mailbox.raise_pending()
        # The driver copies a launch's parameters, so they are free again once it returns.
        with self._lock:
            is_routine = not self._read_context() and (self._context.value, stream) in self._queues
            if stream and is_routine:  # the default stream cannot capture
                self._asked_stream.value = stream
                is_routine = not (self._read_capture() or self._is_capturing.value)
            if is_routine:
                self._launch(addresses, workspace, stream)
            else:
                with self._driver.current(self._ordinal):
                    self._note_launch(stream)
                    self._launch(addresses, workspace, stream)

    def _note_launch(self, stream: int) -> None:
        self._driver.check("CtxGetCurrent", self._read_context())
        queue = self._context.value, stream
        self._residence.note_launch(self._loaded, queue)
        self._queues.add(queue)

    def _launch(self, addresses: Mapping[int, int], workspace: int, stream: int) -> None:
        words = self._words
        for word, position in self._tensor_words:
            words[word] = addresses[position]
        for word, offset in self._workspace_words:
            words[word] = workspace + offset
        for location, position, size in self._host_scalars:
            ctypes.memmove(location, addresses[position], size)
        if self._maps:
            self._encode_maps(workspace)
        for launch, launch_stream in self._launches:
            launch_stream.value = stream
            if status := launch():
                self._driver.check("LaunchKernel", status)

    def _encode_maps(self, workspace: int) -> None:
        """A map whose first word turns out to be its address is from then on only given that.

        No other field depends on the address: PTX's tensormap.replace changes it alone too.
        """
        remaining = []
        for place, encode in self._maps:
            address, first = self._words[place.word], place.at // WORD
            encode(address)
            if self._words[first] != address:
                remaining.append((place, encode))
            elif (position := place.view.buffer.position) is not None:
                self._tensor_words.append((first, position))
            else:
                self._workspace_words.append((first, address - workspace))
        self._maps = remaining


def _encoder(place: MapPlace, location: int, value_of: Valuation) -> Callable[[int], None]:
    """Writes the tensor map of a buffer at a given address."""
    view, dtype = place.view, place.view.buffer.dtype
    shape = [*map(value_of, view.shape)]
    strides = [value_of(stride) * dtype.itemsize for stride in view.strides]
    return lambda address: driver().encode_tensor_map(
        location, address, dtype.triton_name, shape, strides, place.box, view.swizzle_bytes
    )
