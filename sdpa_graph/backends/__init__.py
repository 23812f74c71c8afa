"""The ways to run a lowered graph. Importing this package imports neither torch nor triton."""

from collections.abc import Mapping
from typing import Protocol


class Executable(Protocol):
    @property
    def workspace_bytes(self) -> int: ...

    def run(self, addresses: Mapping[int, int], workspace: int, stream: int) -> None:
        """`addresses` maps a tensor's position in the graph to the start of its memory.

        A pass-by-value tensor's address is on the host, and is read during the call.
        """


class KernelCompileError(RuntimeError):
    """Triton could not compile one of a plan's stages."""


class SharedMemoryError(KernelCompileError):
    """A stage compiled, but needs more shared memory, or tensor memory, than its target has."""
