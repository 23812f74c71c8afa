"""A problem's tensors in CK's layouts, and its forward and backward graphs."""

from dataclasses import dataclass
from typing import Any

import sdpa_graph
from sdpa_graph.bench.ck.problem import BiasKind, CkProblem, Mask, MaskKind, Sequences
from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.pygraph import PyGraph
from sdpa_graph.nodes.dtypes import BOOLEAN, FLOAT, INT32, INT64, DataType
from sdpa_graph.nodes.enums import DiagonalAlignment
from sdpa_graph.nodes.tensor import Shape, row_major

KEY_PORTS = ("k", "v", "dK", "dV")
ROW_PORTS = ("q", "o", "dO", "stats", "dQ", *KEY_PORTS)


@dataclass(frozen=True)
class Buffer:
    """`dim` is (batch, heads, rows, features) whatever the strides."""

    dim: Shape
    stride: Shape
    dtype: DataType
    # In a group: the sequences, which lie one after another along the rows.
    packed: Sequences | None = None


def buffer_of(problem: CkProblem, port: str) -> Buffer:
    p = problem
    if port in ROW_PORTS:
        return _rows_buffer(problem, port)
    scores = p.batch, p.heads, p.queries.longest, p.keys.longest
    # In a group, CK's bias has rows of its own for each sequence.
    bias_batch = p.batch if p.is_group or p.bias.rank == 2 else 1
    dim, dtype = {
        "bias": ((bias_batch, p.heads if p.bias.rank else 1, *scores[2:]), p.precision.dtype),
        "dBias": (scores, p.precision.dtype),
        "rng_dump": (scores, BOOLEAN),
        "alibi_slopes": ((p.batch if p.bias.rank else 1, p.heads, 1, 1), FLOAT),
        **dict.fromkeys(("seed", "offset"), ((1, 1, 1, 1), INT64)),
        **dict.fromkeys(("seq_len_q", "seq_len_kv"), ((p.batch, 1, 1, 1), INT32)),
        **dict.fromkeys(("starts_q", "starts_kv"), ((p.batch + 1, 1, 1, 1), INT64)),
    }[port]
    return Buffer(dim, row_major(dim), dtype)


def _rows_buffer(p: CkProblem, port: str) -> Buffer:
    sequences, heads = (p.keys, p.key_heads) if port in KEY_PORTS else (p.queries, p.heads)
    features = {"stats": 1, **dict.fromkeys(("v", "dV", "o", "dO"), p.d_v)}.get(port, p.d)
    is_bhsd = p.outputs_are_bhsd if port in ("o", "dO") else p.inputs_are_bhsd
    rows = max(sequences.starts[-1], 1) if p.is_group else sequences.longest
    inner = (
        (rows * features, features) if is_bhsd or port == "stats" else (features, heads * features)
    )
    return Buffer(
        (p.batch, heads, sequences.longest, features),
        (heads * rows * features, *inner, 1),
        FLOAT if port == "stats" else p.precision.dtype,
        sequences if p.is_group else None,
    )


class CkGraph:
    """A graph whose tensors are named by their ports."""

    def __init__(self, problem: CkProblem, **graph_options: Any) -> None:
        self.problem = problem
        self.graph: PyGraph = sdpa_graph.pygraph(
            "ck", problem.precision.dtype, FLOAT, FLOAT, **graph_options
        )
        self.inputs: dict[str, GraphTensor] = {}
        self.outputs: dict[str, GraphTensor] = {}

    def forward(self, *, dumps_dropout: bool = False) -> "CkGraph":
        problem = self.problem
        o, stats = self.graph.sdpa(
            **self._arguments("q", "k", "v"),
            generate_stats=not problem.is_forward,
            kv_splits=problem.splits,
            rng_dump=self._output("rng_dump") if dumps_dropout else None,
            name="fmha_fwd",
        )
        self._output("o", o)
        if stats is not None:
            self._output("stats", stats)
        return self

    def backward(self) -> "CkGraph":
        gradients = self.graph.sdpa_backward(
            **self._arguments("q", "k", "v", "o", "dO", "stats"),
            dBias=self._output("dBias") if self.problem.has_dbias else None,
            use_deterministic_algorithm=self.problem.is_deterministic,
            name="fmha_bwd",
        )
        for port, gradient in zip(("dQ", "dK", "dV"), gradients, strict=True):
            self._output(port, gradient)
        return self

    def measured(self) -> "CkGraph":
        return self.forward() if self.problem.is_forward else self.backward()

    def _arguments(self, *operands: str) -> dict[str, Any]:
        problem = self.problem
        ports = {BiasKind.ELEMENTWISE: ["bias"], BiasKind.ALIBI: ["alibi_slopes"]}
        lengths = ("seq_len_q", "seq_len_kv") if problem.is_group else ()
        names = (*operands, *ports.get(problem.bias.kind, ()), *lengths)
        arguments: dict[str, Any] = {port: self._input(port) for port in names}
        if problem.is_group:
            arguments["use_padding_mask"] = True
            arguments["max_total_seq_len_q"] = max(sum(problem.queries.lengths), 1)
            arguments["max_total_seq_len_kv"] = max(sum(problem.keys.lengths), 1)
        if problem.dropout.probability:
            on_host = not problem.dropout.is_on_device
            keys = (self._input(port).set_is_pass_by_value(on_host) for port in ("seed", "offset"))
            arguments["dropout"] = problem.dropout.probability, *keys
        return arguments | _mask_arguments(problem.mask) | {"attn_scale": problem.scale}

    def _input(self, port: str) -> GraphTensor:
        if port not in self.inputs:
            self.inputs[port] = self._described(port, self.graph.tensor((1,)))
        return self.inputs[port]

    def _output(self, port: str, result: GraphTensor | None = None) -> GraphTensor:
        result = self.graph.tensor((1,)) if result is None else result
        self.outputs[port] = self._described(port, result).set_output(True)
        return result

    def _described(self, port: str, tensor: GraphTensor) -> GraphTensor:
        layout = buffer_of(self.problem, port)
        tensor.set_name(port).set_dim(layout.dim).set_stride(layout.stride)
        if layout.packed:
            tensor.set_ragged_offset(self._input("starts_kv" if port in KEY_PORTS else "starts_q"))
            tensor.set_ragged_offset_multiplier(layout.stride[2])
        return tensor.set_data_type(layout.dtype)


def _mask_arguments(mask: Mask) -> dict[str, Any]:
    alignment = DiagonalAlignment["BOTTOM_RIGHT" if mask.is_bottom_right else "TOP_LEFT"]
    # The graph's left bound counts the diagonal, and CK's does not.
    left, right = mask.left + 1 if mask.left >= 0 else None, mask.right if mask.right >= 0 else None
    if mask.kind is MaskKind.GENERIC:
        left, right = mask.left, mask.right - 1
        if min(left, right) < 0:  # a band that lies off the diagonal
            return {"mask_mod": lambda _, b, h, i, j: (j - i > -mask.left) & (j - i < mask.right)}
    return {
        "diagonal_alignment": alignment,
        "diagonal_band_left_bound": left,
        "diagonal_band_right_bound": right,
    }
