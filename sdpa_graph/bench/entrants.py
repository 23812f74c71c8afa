"""What the race asks of a library."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from torch import Tensor

from sdpa_graph.bench.cases import Case
from sdpa_graph.bench.results import Refusal

# All ones is a NaN in every float format that a case uses.
POISON_BYTE = 0xFF


class Launch:
    """A case bound to its inputs. Call it to run, which gives the outputs by port."""

    plan: str | None = None
    workspace_bytes: int | None = None  # None for a library that allocates its own

    def __init__(self, run: Callable[[], Mapping[str, Tensor]]) -> None:
        self._run = run

    def __call__(self) -> Mapping[str, Tensor]:
        return self._run()

    def fresh_outputs(self) -> Mapping[str, Tensor]:
        return self()


# One way for a library to run a case. It takes the inputs by port.
Built = Callable[[Mapping[str, Tensor]], Launch]


class Entrant(Protocol):
    @property
    def versions(self) -> Mapping[str, str]: ...

    def build(self, case: Case) -> Sequence[Built] | Refusal:
        """The ways that it offers, of which the fastest is raced. This leaves the GPU idle."""
