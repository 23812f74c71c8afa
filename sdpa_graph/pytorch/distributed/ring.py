"""How tensors move between the ranks of a process group."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from sdpa_graph.pytorch.runtime.storage import has_memory


@dataclass(frozen=True)
class Transfer:
    """Tensors on their way here. It keeps the outgoing ones alive until they have left."""

    requests: Sequence[dist.Work]
    outgoing: Sequence[Tensor]
    incoming: Sequence[Tensor]
    device: torch.device

    def wait(self) -> list[Tensor]:
        """With NCCL it is the current stream that waits, and not the host."""
        for request in self.requests:
            request.wait()
        return [tensor.to(self.device) for tensor in self.incoming]


class Ring:
    """The ranks of a group in a circle. Tensors travel as bytes, so any dtype can."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank, self.size = group.rank(), group.size()
        entries = dist.get_backend_config(group).split(",")
        self._backends = dict(entry.split(":") for entry in entries)

    @property
    def reaches_host(self) -> bool:
        """Whether the group can send from the host's memory."""
        return "cpu" in self._backends

    def passes_host(self, device: torch.device) -> bool:
        """Whether tensors on this device travel by way of the host, which then waits for it."""
        return self._carrier(device).type == "cpu"

    def pass_on(self, tensors: Sequence[Tensor]) -> Transfer:
        """Starts sending to the next rank, and receiving as much from the previous one."""
        device = tensors[0].device
        if device.type == "meta":  # there is nothing to send
            return Transfer([], [], [x.new_empty(x.shape) for x in tensors], device)
        outgoing = [self._outgoing(tensor) for tensor in tensors]
        incoming = [torch.empty_like(tensor) for tensor in outgoing]
        operations = [
            dist.P2POp(move, _bytes(tensor), group=self.group, group_peer=peer % self.size)
            for move, peer, batch in (
                (dist.isend, self.rank + 1, outgoing),
                (dist.irecv, self.rank - 1, incoming),
            )
            for tensor in batch
            if tensor.numel()
        ]
        requests = dist.batch_isend_irecv(operations) if operations else []
        return Transfer(requests, outgoing, incoming, device)

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor, in the order of the ranks."""
        if tensor.is_meta:
            return [tensor] * self.size
        own = self._outgoing(tensor)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        if own.numel():
            dist.all_gather([_bytes(part) for part in parts], _bytes(own), group=self.group)
        return [part.to(tensor.device) for part in parts]

    def largest(self, tensor: Tensor) -> Tensor:
        """Of each element over the ranks. It may overwrite the tensor."""
        own = self._outgoing(tensor)
        dist.all_reduce(own, dist.ReduceOp.MAX, self.group)
        return own.to(tensor.device)

    def tell(self, message: bytes) -> list[bytes]:
        """Every rank's message, from host to host. All have one length."""
        if self.reaches_host:
            parts = self.gather(torch.frombuffer(bytearray(message), dtype=torch.uint8))
            return [bytes(part.tolist()) for part in parts]
        # Every group has a store, whereas one of gloo's might find no route between the hosts.
        store = self.group.get_group_store()
        members = [f"sdpa_graph/{rank}" for rank in dist.get_process_group_ranks(self.group)]
        own = members[self.rank]
        number = store.add(f"{own}/count", 1)
        store.set(f"{own}/{number}", message)  # type: ignore[arg-type]
        messages = store.multi_get([f"{member}/{number}" for member in members])
        store.delete_key(f"{own}/{number - 1}")  # all have read it, since they have come this far
        return messages

    def _outgoing(self, tensor: Tensor) -> Tensor:
        """Its values themselves, in a row of memory."""
        tensor = tensor.to(self._carrier(tensor.device)).resolve_neg().contiguous()
        return tensor if has_memory(tensor) else tensor.clone()

    def _carrier(self, device: torch.device) -> torch.device:
        """The device whose memory the group can send from."""
        backend = self._backends.get(device.type)
        if backend == "gloo" or (backend is None and self.reaches_host):
            return torch.device("cpu")  # gloo has no point-to-point operations for a GPU
        if backend is None:
            raise ValueError(
                f"the tensors are on {device}, but the group has a back end only for "
                f"{' and '.join(self._backends)}"
            )
        return device


def _bytes(tensor: Tensor) -> Tensor:
    # A contiguous tensor may have any stride on an axis of size 1, which `view` would refuse.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
