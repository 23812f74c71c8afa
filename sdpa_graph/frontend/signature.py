"""The buffers that a graph needs, and the checks on what a caller binds to them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from sdpa_graph.frontend.arguments import as_ints, wrong_type
from sdpa_graph.frontend.dlpack import CPU
from sdpa_graph.frontend.memory import locate
from sdpa_graph.frontend.plans import device_name
from sdpa_graph.frontend.tensor import GraphTensor
from sdpa_graph.nodes.attention import AttentionNode
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.tensor import Tensor

Pack: TypeAlias = Mapping[Any, Any] | Sequence[Any]


def as_pack(buffers: Pack, uids: Iterable[int] | None) -> Mapping[Any, Any]:
    if uids is None:
        if not isinstance(buffers, Mapping):
            expected = "a dict from tensors to buffers, or a list of them with tensor_uids"
            raise wrong_type("the first argument", expected, buffers)
        return buffers
    if not isinstance(buffers, list | tuple):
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
    span_bytes: int
    alignment: int


class Signature:
    """Works out once, from an inferred graph, all that each launch would otherwise repeat."""

    def __init__(self, graph: Graph, views: Sequence[GraphTensor]) -> None:
        names = _names(graph)
        self.slots = tuple(
            _slot(graph, position, views[position], names.get(position, ""))
            for position in (*graph.inputs, *graph.outputs)
        )
        uses = Counter(slot.name for slot in self.slots)
        # Slots that a name cannot single out.
        self.nameless = tuple(s for s in self.slots if not s.name or uses[s.name] > 1)
        self.by_name = {s.name: s for s in self.slots if s.name and uses[s.name] == 1}

    def bind(self, pack: Mapping[Any, Any]) -> tuple[dict[int, int], int | None]:
        """Each tensor's address by position, and their device if any buffer tells it."""
        addresses: dict[int, int] = {}
        device, device_witness = None, ""
        for slot in self.slots:
            buffer = self._lookup(pack, slot)
            if buffer is None:
                raise ValueError(self._missing(pack))
            address, home, size = locate(buffer, slot.span_bytes, slot.label)
            is_short = size is not None and size < slot.span_bytes
            if is_short or address <= 0 or address % slot.alignment:
                raise ValueError(_unfit(slot, address, size))
            addresses[slot.position] = address
            if slot.tensor.is_pass_by_value:
                if home not in (None, CPU):
                    raise ValueError(f"{slot.label} is passed by value, so it must be on the CPU")
            elif device is None:
                device, device_witness = home, slot.label
            elif home is not None and home != device:
                raise ValueError(
                    f"{slot.label} is on {device_name(home)}, "
                    f"but {device_witness} is on {device_name(device)}"
                )
        if len(set(addresses.values())) < len(addresses):
            self._refuse_shared_outputs(addresses)
        return addresses, device

    def _refuse_shared_outputs(self, addresses: Mapping[int, int]) -> None:
        """Only starts are compared, because tensors packed into one buffer may interleave.

        Ragged tensors with offsets of their own may even share a start.
        """
        owners: dict[int, Slot] = {}
        for slot in self.slots:  # inputs come first
            owner = owners.setdefault(addresses[slot.position], slot)
            if owner is slot or not slot.is_output:
                continue
            offsets = {owner.tensor.ragged_offset, slot.tensor.ragged_offset}
            if len(offsets) == 1 or None in offsets:
                raise ValueError(
                    f"{slot.label} is an output, and would overwrite {owner.label}, "
                    "which is bound to the same address: give it a buffer of its own"
                )

    def _lookup(self, pack: Mapping[Any, Any], slot: Slot) -> Any:
        buffer = pack.get(slot.view)
        if buffer is None:
            buffer = pack.get(slot.tensor.uid)
        if buffer is None and slot.name in self.by_name:
            buffer = pack.get(slot.name)
        if buffer is None:
            buffer = next((pack[key] for key in pack if _is_twin(key, slot)), None)
        return buffer

    def _missing(self, pack: Mapping[Any, Any]) -> str:
        missing = [slot for slot in self.slots if self._lookup(pack, slot) is None]
        listed = ", ".join(f"{slot.label} (uid {slot.tensor.uid})" for slot in missing)
        message = f"there is no buffer for {listed}"
        if any(slot.name in pack for slot in missing if slot in self.nameless):
            message += "; tensors that share a name must be bound by tensor or by uid"
        return message


def _is_twin(key: object, slot: Slot) -> bool:
    """Whether it is the same tensor in another copy of the graph, as before `deserialize`."""
    if not isinstance(key, GraphTensor):
        return False
    twin, own = key._inferred, slot.tensor
    return (twin.uid, twin.name, twin.data_type) == (own.uid, own.name, own.data_type)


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


def _slot(graph: Graph, position: int, view: GraphTensor, name: str) -> Slot:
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
        # How far a ragged tensor reaches is known only on the device.
        span_bytes=0 if tensor.is_ragged else tensor.span_bytes,
        alignment=tensor.data_type.itemsize if is_scalar else tensor.alignment,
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
