"""The ways to run a lowered graph. Importing this package imports neither torch nor triton."""

from collections.abc import Mapping
from typing import Protocol, Self

from sdpa_graph.nodes.sizes import Valuation


class Executable(Protocol):
    @property
    def workspace_bytes(self) -> int: ...

    def run(self, addresses: Mapping[int, int], workspace: int, stream: int) -> None:
        """`addresses` maps a tensor's position in the graph to the start of its memory.

        A pass-by-value tensor's address is on the host, and is read during the call.
        """


class Resizable(Executable, Protocol):
    def resized(self, value_of: Valuation) -> Self:
        """The same kernels, for other values of the plan's traced sizes."""


class KernelCompileError(RuntimeError):
    """Triton could not compile one of a plan's stages."""


class SharedMemoryError(KernelCompileError):
    """A stage compiled, but needs more shared memory, or tensor memory, than its target has."""
