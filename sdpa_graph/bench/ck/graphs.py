"""A problem's buffers in CK's layouts, and the forward and backward graphs over them."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import sdpa_graph
from sdpa_graph.bench.ck.problem import CkProblem
from sdpa_graph.frontend.pygraph import PyGraph

_KEY_PORTS = "k", "v", "dK", "dV"
_ROW_PORTS = "q", "o", "dO", "stats", "dQ", *_KEY_PORTS
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


class Buffers(dict[str, Tensor]):
    """By port, as (batch, heads, rows, features), and made on first use. Padding holds NaN.

    In a group, the sequences lie one after another along the rows of a batch of one.
    """

    def __init__(self, problem: CkProblem, device: str) -> None:
        self.problem, self.device = problem, device
        self._generator = torch.Generator(device.replace("meta", "cpu")).manual_seed(problem.seed)

    def __missing__(self, port: str) -> Tensor:
        p, device = self.problem, self.device
        numbers: dict[str, Any] = {
            "alibi_slopes": [p.slopes] * (p.b if p.bias.rank else 1),
            "seed": [_signed(p.drop_seed)], "offset": [_signed(p.drop_offset)],
            "seq_len_q": p.s, "starts_q": [0, *accumulate(p.s_qpad)],
            "seq_len_kv": p.s_k, "starts_kv": [0, *accumulate(p.s_kpad)],
        }  # fmt: skip
        if port in numbers:
            is_on_host = port in ("seed", "offset") and not p.drop_prefs
            x = torch.tensor(numbers[port], device="cpu" if is_on_host else device)
            self[port] = (x.int() if port.startswith("seq_len") else x).view(len(x), -1, 1, 1)
        elif port in ("q", "k", "v", "dO", "bias"):
            x = self[port] = self._blank(port)
            values = self._values(x.numel())
            for part in (self.sequence(port, b) for b in range(p.b)) if p.mode else [x]:
                part.copy_(values.as_strided(part.shape, part.stride(), part.storage_offset()))
        else:
            self[port] = self._blank(port)
        return self[port]

    def sequence(self, port: str, b: int) -> Tensor:
        """One sequence's part of a tensor, as (heads, rows, features or keys), with no padding."""
        p, x = self.problem, self[port]
        if port not in _ROW_PORTS:
            return x[b % len(x), :, : p.s[b], : p.s_k[b]]
        lengths, rows = (p.s_k, p.s_kpad) if port in _KEY_PORTS else (p.s, p.s_qpad)
        return x[0].narrow(1, sum(rows[:b]), lengths[b]) if p.mode else x[b]

    def _blank(self, port: str) -> Tensor:
        p, is_bhsd = self.problem, True
        dims = [p.b, p.h, max(1, *p.s), max(1, *p.s_k)]
        if port == "bias":  # in a group, CK's has rows of its own for each sequence
            dims[:2] = p.b if p.mode or p.bias.rank == 2 else 1, p.h if p.bias.rank else 1
        elif port in _ROW_PORTS:
            heads, rows = (p.h_k, p.s_kpad) if port in _KEY_PORTS else (p.h, p.s_qpad)
            features = {"stats": 1, **dict.fromkeys(("v", "dV", "o", "dO"), p.d_v)}.get(port, p.d)
            dims = (
                [1, heads, sum(rows) or 1, features] if p.mode else [p.b, heads, rows[0], features]
            )
            is_bhsd = p.operm if port in ("o", "dO") else p.iperm or port == "stats"
        dtype = {"stats": torch.float32, "rng_dump": torch.bool}.get(port, _DTYPES[p.prec])
        order = (0, 1, 2, 3) if is_bhsd else (0, 2, 1, 3)
        return torch.empty_permuted(dims, order, dtype=dtype, device=self.device).fill_(torch.nan)

    def _values(self, count: int) -> Tensor:
        if self.problem.init == "tf":
            return torch.arange(count, dtype=torch.float64, device=self.device).cos()
        uniform = torch.rand(count, generator=self._generator, device=self.device)
        return uniform if self.problem.init == "uf" else (4 * uniform - 2).round()


def _signed(word: int) -> int:
    return word - 2**64 * (word >= 2**63)


class CkGraph:
    """Forward or backward, with its tensors named by their ports. It allocates nothing."""

    def __init__(self, p: CkProblem, is_forward: bool, dumps: bool = False, **options: Any) -> None:
        self._p, self._shapes = p, Buffers(p, "meta")
        self.graph = PyGraph("ck", _DTYPES[p.prec], torch.float32, torch.float32, **options)
        self.tensors: dict[str, Any] = {}
        self.outputs: list[str] = []
        names = [*"qkv", *{"e": ["bias"], "a": ["alibi_slopes"]}.get(p.bias.kind, ())]
        names += ["seq_len_q", "seq_len_kv"] * p.mode + ["o", "dO", "stats"] * (not is_forward)
        arguments = {port: self._tensor(port) for port in names} | _mask_arguments(p)
        if p.mode:
            totals = {"max_total_seq_len_q": sum(p.s) or 1, "max_total_seq_len_kv": sum(p.s_k) or 1}
            arguments |= {"use_padding_mask": True, **totals}
        if p.p_drop:
            keys = (
                self._tensor(x).set_is_pass_by_value(not p.drop_prefs) for x in ("seed", "offset")
            )
            arguments["dropout"] = p.p_drop, *keys
        if is_forward:
            arguments |= {"generate_stats": not p.is_forward, "kv_splits": p.splits}
            arguments["rng_dump"] = self._output("rng_dump") if dumps else None
        else:
            arguments["use_deterministic_algorithm"] = p.deterministic
            arguments["dBias"] = self._output("dBias") if p.dbias else None
        add: Any = self.graph.sdpa if is_forward else self.graph.sdpa_backward
        results = add(
            **arguments, attn_scale=p.scale, name="fmha_fwd" if is_forward else "fmha_bwd"
        )
        for port, x in zip(
            ("o", "stats") if is_forward else ("dQ", "dK", "dV"), results, strict=True
        ):
            if x is not None:
                self._output(port, x)

    def bind(self, buffers: Buffers) -> Callable[[], None]:
        """Builds the graph, and returns its launch."""
        self.graph.build()
        pack, size = {port: buffers[port] for port in self.tensors}, self.graph.get_workspace_size()
        workspace = torch.empty(size or 1, dtype=torch.uint8, device=buffers.device)
        return lambda: self.graph.execute(pack, workspace)

    def _output(self, port: str, result: Any = None) -> Any:
        self.outputs.append(port)
        return self._tensor(port, result).set_output(True)

    def _tensor(self, port: str, result: Any = None) -> Any:
        if port not in self.tensors:
            p, x = self._p, self._shapes[port]
            tensor = self.tensors[port] = self.graph.tensor((1,)) if result is None else result
            tensor.set_name(port).set_dim(x.shape).set_stride(x.stride()).set_data_type(x.dtype)
            if p.mode and port in _ROW_PORTS:
                starts, lengths = ("starts_kv", p.s_k) if port in _KEY_PORTS else ("starts_q", p.s)
                tensor.set_dim((p.b, x.shape[1], max(1, *lengths), x.shape[3]))
                tensor.set_ragged_offset(self._tensor(starts))
                tensor.set_ragged_offset_multiplier(x.stride(2))
        return self.tensors[port]


def _mask_arguments(p: CkProblem) -> dict[str, Any]:
    kind, before, after = p.mask
    # The graph's left bound counts the diagonal, and CK's does not.
    left, right = (before, after - 1) if kind == "g" else (before + 1, after)
    if kind == "g" and min(left, right) < 0:  # a band that lies off the diagonal
        return {"mask_mod": lambda _, b, h, i, j: (j - i > -before) & (j - i < after)}
    alignments = sdpa_graph.diagonal_alignment
    return {
        "diagonal_alignment": alignments.BOTTOM_RIGHT if p.is_bottom_right else alignments.TOP_LEFT,
        "diagonal_band_left_bound": left if before >= 0 else None,
        "diagonal_band_right_bound": right if right >= 0 else None,
    }
