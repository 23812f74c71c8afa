"""Finds calls that differ between ranks, which would hang a ring or corrupt its results.

Each rank checks its own call, and then the hosts compare what they found, errors included. So all
of them raise or none does, and none waits for its GPU.
"""

import hashlib
import itertools
import json
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from sdpa_graph.backends.mailbox import postponed, raise_pending
from sdpa_graph.pytorch.distributed.ring import Ring
from sdpa_graph.pytorch.ops.requirements import require

_RULE = "the ranks of the group must make the same call"
_SUMMARY = struct.Struct("<16sqq")  # a report's digest and its length, and the rank's own count
_ERROR = "the error"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_SHOWN, _MOST_SENT = 16, 2**18

_counts = itertools.count(1)


@contextmanager
def agreeing(ring: Ring, method: str, operand: object) -> Iterator["Agreement"]:
    """A block in which a rank prepares a call, and which all the ranks leave together.

    A GPU's report of an earlier call reaches each host in its own time, so it is raised only here.
    """
    device = operand.device if isinstance(operand, Tensor) else torch.device("cpu")
    agreement = Agreement(ring if ring.size > 1 and device.type != "meta" else None, method)
    try:
        raise_pending()
        with postponed():
            yield agreement
        agreement.check_route(device)
    except Exception as error:
        agreement.compare(error)
        raise
    agreement.compare(None)
    with postponed():
        agreement.compare_on_gpu()


class Agreement:
    """What a rank knows of its call. Without a ring, there is nothing to compare it with.

    Afterwards `number` names the call on every rank, and `validities` has a float for each check
    that is left to a GPU: 1, or NaN where it fails.
    """

    def __init__(self, ring: Ring | None, method: str) -> None:
        self._ring, self._facts = ring, {"the call": method}
        self._on_gpu: dict[str, Tensor] = {}
        self.number = 0
        self.validities: list[Tensor] = []

    def describe(self, arguments: Mapping[str, object]) -> None:
        """Of a tensor, this takes the shape and the type."""
        if self._ring is not None:
            self._facts |= {name: _described(x) for name, x in arguments.items()}

    def read(self, tensors: Mapping[str, Tensor]) -> None:
        """For tensors whose contents must be the same too."""
        if self._ring is not None:
            self.describe(tensors)
            for name, tensor in tensors.items():
                if _is_readable(tensor, self._ring):
                    self._facts[f"what {name} holds"] = _contents(tensor)
                else:
                    self._on_gpu[name] = _fingerprint(tensor)

    def check_route(self, device: torch.device) -> None:
        if self._ring is not None:
            self._ring.passes_host(device)  # which refuses a device that it cannot serve
            self._facts["what the GPUs compare"] = ", ".join(self._on_gpu) or "nothing"

    def compare(self, error: Exception | None) -> None:
        """Where all the ranks have failed alike, each is left to raise its own error."""
        if (ring := self._ring) is None:
            return
        kind = type(error).__name__
        report = json.dumps(self._facts | ({} if error is None else {_ERROR: f"{kind}: {error}"}))
        digest = _digest((report if error is None else kind).encode())
        summaries = ring.tell(_SUMMARY.pack(digest, len(report), next(_counts)))
        digests, lengths, counts = zip(*map(_SUMMARY.unpack, summaries), strict=True)
        self.number = counts[0]
        if len(set(digests)) > 1:
            reports = [json.loads(x) for x in ring.tell(report.ljust(max(lengths)).encode())]
            raise ValueError(f"{_RULE}: {_differences(reports)}") from error

    def compare_on_gpu(self) -> None:
        """The largest complement of a byte is the complement of the least."""
        if self._ring is not None and self._on_gpu:
            own = torch.cat([*self._on_gpu.values()])
            largest, complement = self._ring.largest(torch.stack([own, ~own]))
            message = f"{_RULE}: what {' or '.join(self._on_gpu)} holds differs between them"
            self.validities.append(require((largest == ~complement).all(), message))


def checksum(data: bytes) -> str:
    return f"one with the checksum {_digest(data)[:8].hex()}"


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def _differences(reports: list[dict[str, str]]) -> str:
    """A rank that failed may have stopped short of some facts."""
    found = []
    for name in dict.fromkeys(name for report in reports for name in report if name != _ERROR):
        (rank, first), *others = ((n, x[name]) for n, x in enumerate(reports) if name in x)
        found += [
            f"{name} is {first} on rank {rank}, but {other} on rank {other_rank}"
            for other_rank, other in others
            if other != first
        ][:1]
    errors = [f"rank {n} met {x[_ERROR]}" for n, x in enumerate(reports) if _ERROR in x]
    return "; ".join(found + errors[:1])


def _described(argument: object) -> str:
    if isinstance(argument, Tensor):
        needs_grad = argument.requires_grad and torch.is_grad_enabled()
        gradient = " with a gradient" if needs_grad else ""
        return f"{tuple(argument.shape)} {argument.dtype} on {argument.device.type}{gradient}"
    if isinstance(argument, (tuple, list)):
        return f"({', '.join(map(_described, argument))})"
    is_mod = callable(argument) or hasattr(argument, "mask_mod")
    return "a mod" if is_mod else str(argument)


def _is_readable(tensor: Tensor, ring: Ring) -> bool:
    """Whether the host can see what it holds, with no wait that the ring would not have anyway."""
    return tensor.is_cpu or ring.passes_host(tensor.device)


def _contents(tensor: Tensor) -> str:
    if tensor.numel() <= _MOST_SHOWN:
        return str(tensor.tolist())
    return checksum(_fingerprint(tensor).cpu().numpy().tobytes())


def _fingerprint(tensor: Tensor) -> Tensor:
    """A tensor's bytes, or for a large one the sums of its rows' bits and of its columns'."""
    bits = tensor.detach().resolve_neg().view(_INTEGERS[tensor.element_size()]).squeeze()
    parts = [bits]
    if bits.numel() > _MOST_SENT and bits.ndim > 1:
        parts = [bits.sum(axis, dtype=bits.dtype) for axis in (-1, -2)]
    return torch.cat([part.flatten() for part in parts]).view(torch.uint8)
