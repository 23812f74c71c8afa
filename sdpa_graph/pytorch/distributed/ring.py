"""How tensors move between the ranks of a process group."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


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
        """Whether the ranks can talk without waiting for a GPU."""
        return "cpu" in self._backends

    def pass_on(self, tensors: Sequence[Tensor]) -> Transfer:
        """Starts sending to the next rank, and receiving as much from the previous one."""
        device = tensors[0].device
        outgoing = [tensor.to(self._carrier(device)).contiguous() for tensor in tensors]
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
        own = tensor.to(self._carrier(tensor.device)).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.size)]
        if own.numel():
            dist.all_gather([_bytes(part) for part in parts], _bytes(own), group=self.group)
        return [part.to(tensor.device) for part in parts]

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
