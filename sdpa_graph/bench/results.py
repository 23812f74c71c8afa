"""What a race finds out about a case."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from sdpa_graph.bench.cases import Case, Pass

OURS, CUDNN, FLASH_3 = "sdpa_graph", "cuDNN", "FlashAttention-3"
FLEX, FLASH = "FlexAttention", "PyTorch flash"
PEERS = CUDNN, FLASH_3, FLEX, FLASH
BEST_PEER = "the best peer"

_LONGEST_REASON = 300


def error_limit(kind: Pass, port: str) -> float:
    """The relative error past which an output on normal random inputs counts as wrong."""
    if port == "stats":
        return 0.001
    if port.startswith("amax"):
        # One element decides an amax, so the rounding errors do not average out.
        return 0.2
    return 0.08 if kind.is_fp8 else 0.006


@dataclass(frozen=True)
class Refusal:
    """Why an entrant, or one of its graphs, is missing from a comparison."""

    reason: str

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        return cls(" ".join(str(error).split())[:_LONGEST_REASON] or type(error).__name__)


@dataclass(frozen=True)
class Entry:
    """A case, and the peers to race on it."""

    case: Case
    peers: tuple[str, ...]


@dataclass(frozen=True)
class Result:
    milliseconds: float | None  # None if nothing was timed
    errors: Mapping[str, float]
    plan: str | None = None
    workspace_bytes: int | None = None
    peak_bytes: int | None = None  # inputs, outputs and workspace


@dataclass(frozen=True)
class Row:
    case: Case
    results: Mapping[str, Result]
    refusals: Mapping[str, Refusal]
    copy_bytes_a_second: float | None = None  # read and written, timed in turn with the entrants
    stage_microseconds: Mapping[str, float] | None = None

    @property
    def family(self) -> str | None:
        """Of the kernels that sdpa_graph ran."""
        return self.results[OURS].plan if OURS in self.results else None

    @property
    def failures(self) -> list[str]:
        """A peer may refuse a case, but not get it wrong."""
        failures = [f"{OURS} did not run"] if OURS in self.refusals else []
        return failures + [fault for entrant in self.results for fault in self._faults(entrant)]

    def _faults(self, entrant: str) -> list[str]:
        """Peers are not held to their amaxes."""
        return [
            f"{entrant}'s {port} has error {error:.3g}, limit {error_limit(self.case.kind, port)}"
            for port, error in self.results[entrant].errors.items()
            if entrant == OURS or not port.startswith("amax")
            if not error <= error_limit(self.case.kind, port)
        ]

    def worst_error(self, entrant: str) -> float:
        errors = [self.results[entrant].errors[port] for port in self.case.kind.results]
        return math.nan if any(map(math.isnan, errors)) else max(errors)

    @property
    def best_peer(self) -> str | None:
        times = {peer: time for peer in PEERS if (time := self.milliseconds(peer))}
        return min(times, key=times.__getitem__, default=None)

    def milliseconds(self, entrant: str) -> float | None:
        """None unless it was timed and right."""
        name = self.best_peer if entrant == BEST_PEER else entrant
        if name is None or name not in self.results or self._faults(name):
            return None
        return self.results[name].milliseconds

    def tflops(self, entrant: str) -> float | None:
        milliseconds = self.milliseconds(entrant)
        return milliseconds and self.case.flop / milliseconds / 1e9

    def speedup(self, peer: str) -> float | None:
        ours, theirs = self.milliseconds(OURS), self.milliseconds(peer)
        return theirs / ours if ours and theirs else None

    @property
    def share_of_copy(self) -> float | None:
        """How fast sdpa_graph reads the cache, over how fast a plain copy moves bytes."""
        ours, copy = self.milliseconds(OURS), self.copy_bytes_a_second
        return self.case.cache_bytes / (ours / 1e3) / copy if ours and copy else None

    def peak_bytes(self, entrant: str) -> int | None:
        return self.results[entrant].peak_bytes if entrant in self.results else None

    @property
    def memory_ratio(self) -> float | None:
        ours, theirs = self.peak_bytes(OURS), self.peak_bytes(CUDNN)
        return ours / theirs if ours and theirs else None
