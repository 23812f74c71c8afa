"""The buffers that a graph needs, and the checks on what a caller binds to them."""

import copy
import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

from sdpa_graph.backends.devices import CPU, device_name
from sdpa_graph.frontend.arguments import as_ints, wrong_type
from sdpa_graph.frontend.building.tensor import GraphTensor, inferred_declaration
from sdpa_graph.frontend.launching.locations import locate
from sdpa_graph.frontend.launching.overlap import Footprint, ragged_limits, workspace_footprint
from sdpa_graph.nodes.attention import AttentionNode
from sdpa_graph.nodes.checks import UNKNOWN_BYTES
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.sizes import Valuation
from sdpa_graph.nodes.tensor import Tensor

Pack: TypeAlias = Mapping[Any, Any] | Sequence[Any]

_MAX_PLACEMENTS = 1024


def as_pack(buffers: Pack, uids: Iterable[int] | None) -> Mapping[Any, Any]:
    if uids is None:
        if not isinstance(buffers, Mapping):
            expected = "a dict from tensors to buffers, or a list of them with tensor_uids"
            raise wrong_type("the first argument", expected, buffers)
        return buffers
    if not isinstance(buffers, (list, tuple)):
        raise wrong_type("with tensor_uids, the first argument", "a list of buffers", buffers)
    keys = as_ints(uids, "tensor_uids")
    if not len(set(keys)) == len(keys) == len(buffers):
        raise ValueError(
            f"tensor_uids is {list(keys)}, but each of {len(buffers)} buffers needs its own uid"
        )
    return dict(zip(keys, buffers, strict=True))


@dataclass(frozen=True, slots=True)
class Slot:
    position: int
    tensor: Tensor
    view: GraphTensor
    name: str
    label: str
    is_output: bool
    is_ragged: bool
    is_by_value: bool
    span_bytes: int
    alignment: int
    uid: int | None
    has_own_name: bool

    def resized(self, value_of: Valuation) -> Self:
        dim, stride = (tuple(map(value_of, x)) for x in (self.tensor.dim, self.tensor.stride))
        tensor = replace(self.tensor, dim=dim, stride=stride)
        return replace(self, tensor=tensor, span_bytes=value_of(self.span_bytes))


class Signature:
    """Works out once, from an inferred graph, all that each launch would otherwise repeat."""

    def __init__(self, graph: Graph, views: Sequence[GraphTensor]) -> None:
        names = _names(graph)
        positions = (*graph.inputs, *graph.outputs)
        uses = Counter(names.get(position, "") for position in positions)
        self.slots = tuple(
            _slot(graph, position, views[position], names.get(position, ""), uses)
            for position in positions
        )
        self._torch_dtypes: dict[int, object] = {}  # by position, of the tensors that have passed
        self._placements: dict[tuple[int, ...], dict[int, int]] = {}  # that have passed

    @property
    def by_name(self) -> dict[str, Slot]:
        return {slot.name: slot for slot in self.slots if slot.has_own_name}

    def named(self, graph: Graph) -> Graph:
        """The graph, with each buffer's tensor under the name that it is bound by."""
        tensors = list(graph.tensors)
        for slot in self.slots:
            tensors[slot.position] = replace(slot.tensor, name=slot.name)
        return replace(graph, tensors=tuple(tensors))

    def resized(self, value_of: Valuation) -> Self:
        """For other values of the graph's traced sizes."""
        other = copy.copy(self)
        other.slots = tuple(slot.resized(value_of) for slot in self.slots)
        other._placements = {}  # noqa: SLF001
        vars(other).pop("_footprints", None)
        return other

    def bind(self, pack: Mapping[Any, Any]) -> tuple[dict[int, int], int | None]:
        """Each tensor's address by position, and their device if any buffer tells it.

        Under `~position` are the bytes that a ragged tensor has: to the end of its buffer, or to
        the first one that it must not overlap.
        """
        addresses: dict[int, int] = {}
        device = witness = None
        torch_tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        dtypes = self._torch_dtypes
        for slot in self.slots:
            if (buffer := pack.get(slot.view)) is None and (buffer := pack.get(slot.uid)) is None:
                if not slot.has_own_name or (buffer := pack.get(slot.name)) is None:
                    return self.bind(self._with_twins(pack))
            # The usual cases of `locate`, written out because the calls would take 1.5 us.
            if (
                type(buffer) is torch_tensor
                and buffer.dtype is dtypes.get(slot.position)
                and (buffer.is_cuda or buffer.is_cpu)
                and (address := buffer.data_ptr())
            ):
                storage, home = buffer.untyped_storage(), buffer.get_device()
                size = storage.data_ptr() + storage.nbytes() - address
            elif type(buffer) is int:
                address, home, size = buffer, None, None
            else:
                address, home, size = locate(
                    buffer, slot.label, slot.tensor.data_type, slot.is_output
                )
                if type(buffer) is torch_tensor:
                    dtypes[slot.position] = buffer.dtype
            if (
                (size is not None and size < slot.span_bytes)
                or address <= 0
                or address % slot.alignment
            ):
                raise ValueError(_unfit(slot, address, size))
            addresses[slot.position] = address
            if slot.is_ragged:
                addresses[~slot.position] = UNKNOWN_BYTES if size is None else size
            if slot.is_by_value:
                if home not in (None, CPU):
                    raise ValueError(f"{slot.label} is passed by value, so it must be on the CPU")
            elif home != device and home is not None:
                if device is not None:
                    raise ValueError(
                        f"{slot.label} is on {device_name(home)}, "
                        f"but {witness} is on {device_name(device)}"
                    )
                device, witness = home, slot.label
        self.keep_apart(addresses)
        return addresses, device

    def keep_apart(self, addresses: dict[int, int], workspace: int = 0, size: int = 0) -> None:
        """Refuses an overlap with an output, or with a workspace of `size` bytes.

        It may lower the bytes that ragged tensors have, in `addresses`.
        """
        key = workspace, size, *addresses.values()
        if (limits := self._placements.get(key)) is None:
            placed = [(addresses[x.position], x) for x in self._footprints]
            if size:
                placed.append((workspace, workspace_footprint(size)))
            limits = {~at: min(n, addresses[~at]) for at, n in ragged_limits(placed).items()}
            if len(self._placements) >= _MAX_PLACEMENTS:
                self._placements = {}
            self._placements[key] = limits
        if limits:
            addresses.update(limits)

    @cached_property
    def _footprints(self) -> list[Footprint]:
        return [
            Footprint(x.tensor.in_bytes, x.position, x.label, "an output" if x.is_output else None)
            for x in self.slots
        ]

    def _with_twins(self, pack: Mapping[Any, Any]) -> dict[GraphTensor, Any]:
        """A key may be the same tensor in another copy of the graph, as before `deserialize`."""
        twins: dict[object, Any] = {}
        for key, buffer in pack.items():
            if isinstance(key, GraphTensor):
                twins.setdefault(_marks(inferred_declaration(key)), buffer)
        found, missing = {}, []
        for slot in self.slots:
            for key in (slot.view, slot.uid, slot.name)[: 2 + slot.has_own_name]:
                if (buffer := pack.get(key)) is not None:
                    break
            else:
                if (buffer := twins.get(_marks(slot.tensor))) is None:
                    missing.append(slot)
            found[slot.view] = buffer
        if missing:
            raise ValueError(_missing(missing, pack))
        return found


def _marks(tensor: Tensor) -> tuple[object, ...]:
    return tensor.uid, tensor.name, tensor.data_type


def _missing(slots: Sequence[Slot], pack: Mapping[Any, Any]) -> str:
    message = f"there is no buffer for {listed(slots)}"
    if any(slot.name in pack for slot in slots if not slot.has_own_name):
        message += "; tensors that share a name must be bound by tensor or by uid"
    return message


def listed(slots: Iterable[Slot]) -> str:
    return ", ".join(f"{slot.label} (uid {slot.tensor.uid})" for slot in slots)


def _names(graph: Graph) -> dict[int, str]:
    """An unnamed input goes by the first attention port it feeds, a result by `node::port`."""
    names = {at: tensor.name for at, tensor in enumerate(graph.tensors) if tensor.name}
    for node in graph.nodes:
        for port, position in node.outputs.items():
            names.setdefault(position, f"{node.name}::{port}")
    for node in graph.nodes:
        if isinstance(node, AttentionNode):
            for port in (*node.INPUTS, *node.OPTIONAL_INPUTS):
                if port in node.inputs:
                    names.setdefault(node.inputs[port], port)
    for position, tensor in enumerate(graph.tensors):
        if tensor.ragged_offset is not None and position in names:
            names.setdefault(tensor.ragged_offset, f"{names[position]}_ragged_offset")
    return names


def _slot(graph: Graph, position: int, view: GraphTensor, name: str, uses: Counter[str]) -> Slot:
    tensor = graph.tensors[position]
    # One element is never part of a wider access, and scales are often slices of one tensor.
    is_scalar = math.prod(tensor.dim) == 1
    return Slot(
        position=position,
        tensor=tensor,
        view=view,
        name=name,
        label=f"tensor {name!r}" if name else graph.label(position),
        is_output=position in graph.producers,
        is_ragged=tensor.is_ragged,
        is_by_value=tensor.is_pass_by_value,
        # How far a ragged tensor reaches is known only on the device.
        span_bytes=0 if tensor.is_ragged else tensor.span_bytes,
        alignment=tensor.data_type.itemsize if is_scalar else tensor.alignment,
        uid=tensor.uid,
        has_own_name=bool(name) and uses[name] == 1,
    )


def _unfit(slot: Slot, address: int, size: int | None) -> str:
    tensor = slot.tensor
    if size is not None and size < slot.span_bytes:
        return (
            f"the buffer of {slot.label} has {size} bytes, but dim {tensor.dim} with stride "
            f"{tensor.stride} in {tensor.data_type.name} spans {slot.span_bytes}"
        )
    if address <= 0:
        return f"{slot.label} is bound to {address}, which is no address"
    return (
        f"{slot.label} starts at {address:#x}, which is not aligned to {slot.alignment} bytes: "
        f"copy it, or declare set_alignment({address & -address})"
    )
