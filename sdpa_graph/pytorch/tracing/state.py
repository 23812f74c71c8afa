"""What the mods of one call share: the program, its run-time integers and its captured tensors."""

from typing import Any

import torch

from sdpa_graph.pytorch.symbolic import certainly
from sdpa_graph.pytorch.tracing.dtypes import CARRIERS
from sdpa_graph.pytorch.tracing.errors import UntraceableError


class TraceState:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.has_gradients = torch.is_grad_enabled()
        self.lines: list[str] = []
        self.integers: list[int] = []
        self.tensors: list[torch.Tensor] = []
        # Those that are partly indexed, and so not yet captured.
        self.rows: list[Any] = []
        # The mod's own tensor for each of `tensors`, until it may have changed.
        self._originals: list[torch.Tensor | None] = []

    def capture(self, tensor: torch.Tensor, dtype: str) -> str:
        for position, known in enumerate(self._originals):
            if known is tensor:
                return f"t{position}"
        self._originals.append(tensor)
        if certainly(tensor.numel() == 0):
            raise UntraceableError(f"a captured tensor of shape {tuple(tensor.shape)} is empty")
        if dtype in CARRIERS:
            tensor = tensor.to(CARRIERS[dtype])
        self.tensors.append(tensor if tensor.device == self.device else self._moved(tensor))
        return f"t{len(self.tensors) - 1}"

    def before_a_write(self) -> None:
        """Kernels read a tensor after the mod has ended, so what was read so far is copied.

        All of it is, because under Dynamo nothing shows which tensors share their memory.
        """
        with torch.set_grad_enabled(self.has_gradients):
            for position, original in enumerate(self._originals):
                if original is not None:
                    self.tensors[position] = self.tensors[position].clone()
            for row in self.rows:
                row.tensor = row.tensor.clone()
        self._originals = [None] * len(self.tensors)
        self.rows = []

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() > 0 or tensor.device.type != "cpu":
            raise UntraceableError(
                f"a captured tensor is on {tensor.device}, but query is on {self.device}"
            )
        if tensor.requires_grad or torch.compiler.is_compiling():
            return tensor.to(self.device)
        # A fill takes its number by value, so unlike a copy it does not wait for the device.
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=self.device)
