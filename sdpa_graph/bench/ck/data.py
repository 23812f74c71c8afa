"""A problem's buffers: inputs filled as CK fills them, and room for results."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from sdpa_graph.backends.torch_interop import torch_dtype
from sdpa_graph.bench.ck.graphs import KEY_PORTS, ROW_PORTS, CkGraph, buffer_of
from sdpa_graph.bench.ck.problem import CkProblem, Init

# All ones is a NaN in every float format.
_POISON_BYTE = 0xFF


class Data:
    """Buffers are flat, and made on first use. Padding holds NaN, so that reading it shows."""

    def __init__(self, problem: CkProblem, device: str) -> None:
        self.problem, self.device = problem, device
        self.buffers: dict[str, Tensor] = {}
        self._generator = torch.Generator(device).manual_seed(problem.seed)

    def bind(self, declaration: CkGraph) -> Callable[[], None]:
        """Builds the graph, and returns its launch."""
        graph = declaration.graph
        graph.build()
        for port in declaration.inputs:
            if port not in self.buffers:
                self.buffers[port] = self._input(port)
        self.buffers |= {port: self._poisoned(port) for port in declaration.outputs}
        pack = {port: self.buffers[port] for port in (*declaration.inputs, *declaration.outputs)}
        size = max(graph.get_workspace_size(), 1)
        workspace = torch.empty(size, dtype=torch.uint8, device=self.device)
        return lambda: graph.execute(pack, workspace)

    def poison(self, ports: Iterable[str]) -> None:
        for port in ports:
            self.buffers[port].view(torch.uint8).fill_(_POISON_BYTE)

    def sequence(self, port: str, b: int) -> Tensor:
        """One sequence's part of a tensor, as (heads, rows, features or keys), with no padding."""
        layout, buffer = buffer_of(self.problem, port), self.buffers[port]
        queries, keys = self.problem.queries.lengths[b], self.problem.keys.lengths[b]
        _, heads, _, columns = layout.dim
        shape = (
            heads,
            keys if port in KEY_PORTS else queries,
            columns if port in ROW_PORTS else keys,
        )
        start = b % layout.dim[0] * layout.stride[0]
        if layout.packed:
            start = layout.packed.starts[b] * layout.stride[2]
        return buffer.as_strided(shape, layout.stride[1:], start)

    def _poisoned(self, port: str) -> Tensor:
        layout = buffer_of(self.problem, port)
        count = layout.stride[0] * (1 if layout.packed else layout.dim[0])
        size = count * layout.dtype.itemsize
        raw = torch.full((size,), _POISON_BYTE, dtype=torch.uint8, device=self.device)
        return raw.view(torch_dtype(layout.dtype))

    def _input(self, port: str) -> Tensor:
        p, layout = self.problem, buffer_of(self.problem, port)
        numbers: dict[str, object] = {
            "alibi_slopes": p.slopes * layout.dim[0],
            "seed": [_signed(p.dropout.seed)],
            "offset": [_signed(p.dropout.offset)],
            "seq_len_q": p.queries.lengths,
            "seq_len_kv": p.keys.lengths,
            "starts_q": p.queries.starts,
            "starts_kv": p.keys.starts,
        }
        if port in numbers:
            on_host = port in ("seed", "offset") and not p.dropout.is_on_device
            device = "cpu" if on_host else self.device
            return torch.tensor(numbers[port], dtype=torch_dtype(layout.dtype), device=device)

        buffer = self.buffers[port] = self._poisoned(port)
        values = self._values(len(buffer))
        if not p.is_group:
            return buffer.copy_(values)
        for b in range(p.batch):
            part = self.sequence(port, b)
            part.copy_(values.as_strided(part.shape, part.stride(), part.storage_offset()))
        return buffer

    def _values(self, count: int) -> Tensor:
        if self.problem.init is Init.COSINES:
            return torch.arange(count, dtype=torch.float64, device=self.device).cos()
        uniform = torch.rand(count, generator=self._generator, device=self.device)
        return uniform if self.problem.init is Init.UNIFORM else (4 * uniform - 2).round()


def _signed(word: int) -> int:
    return word - 2**64 * (word >= 2**63)
