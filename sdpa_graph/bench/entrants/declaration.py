"""Declares a problem through cuDNN frontend's API, which `cudnn` and `sdpa_graph` both offer."""

from types import ModuleType
from typing import Any

from sdpa_graph.bench.rows.problem import Pass, Problem
from sdpa_graph.bench.rows.storage import TOKEN_PORTS, storage_of

_FORWARD_SCALES = "descale_q descale_k descale_v descale_s scale_s scale_o"
_BACKWARD_SCALES = (
    "descale_q descale_k descale_v descale_o descale_dO descale_s descale_dP "
    "scale_s scale_dQ scale_dK scale_dV scale_dP"
)


def needs_stats(p: Problem, timed: Pass) -> bool:
    """A forward graph that is timed alone saves them too, where it is one of training."""
    return timed != Pass.FORWARD or (p.is_self_attention and not p.inference)


def operand_ports(p: Problem, is_backward: bool) -> list[str]:
    """The operands and the scales that the node takes."""
    scales = (_BACKWARD_SCALES if is_backward else _FORWARD_SCALES).split() * p.fp8
    saved = ["o", "dO", "stats"] * is_backward
    return [*"qkv", *saved, *scales, *["descale_k", "descale_v"] * p.fp8_cache]


class Declaration:
    """A graph of one attention node, and its tensors by the names that `Inputs` gives them."""

    def __init__(
        self,
        api: ModuleType,
        problem: Problem,
        is_backward: bool,
        saves_stats: bool = True,
        **options: Any,
    ) -> None:
        self._api, self._problem, self._is_backward = api, problem, is_backward
        types = api.data_type
        self.graph = api.pygraph(
            io_data_type=types.FP8_E4M3 if problem.fp8 else types.BFLOAT16,
            intermediate_data_type=types.FLOAT,
            compute_data_type=types.FLOAT,
            **options,
        )
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Any] = {}
        self._add_node(saves_stats)

    def _add_node(self, saves_stats: bool) -> None:
        p, is_backward = self._problem, self._is_backward
        arguments = self._masks() | self._scores() | {"attn_scale": p.scale}
        if is_backward:
            results = ["dq", "dk", "dv", *["amax_dq", "amax_dk", "amax_dv", "amax_dp"] * p.fp8]
        else:
            results = ["o", "stats", *["amax_s", "amax_o"] * p.fp8]
            arguments["generate_stats"] = saves_stats
        add = getattr(self.graph, "sdpa" + "_fp8" * p.fp8 + "_backward" * is_backward)
        added = add(
            **{port: self._input(port) for port in operand_ports(p, is_backward)}, **arguments
        )
        for port, tensor in zip(results, added, strict=True):
            if port != "stats" or saves_stats:
                self._output(port, tensor)

    def _masks(self) -> dict[str, Any]:
        p = self._problem
        causal = "use_causal_mask" + "_bottom_right" * (p.causal and not p.is_self_attention)
        arguments: dict[str, Any] = {causal: p.causal}
        if p.window:
            arguments["sliding_window_length"] = p.window
        if p.needs_lengths:
            arguments["use_padding_mask"] = True
            arguments |= {port: self._input(port) for port in ("seq_len_q", "seq_len_kv")}
        if p.packed and self._is_backward:
            arguments["max_total_seq_len_q"] = sum(p.query_lengths)
            arguments["max_total_seq_len_kv"] = sum(p.key_lengths)
        if p.page_size:
            arguments |= {f"paged_attention_{x}_table": self._input(f"{x}_table") for x in "kv"}
            arguments["paged_attention_max_seq_len_kv"] = p.pages_a_sequence * p.page_size
        if p.documents:
            ids = self._input("documents")
            arguments["mask_mod"] = lambda g, b, h, i, j: g.cmp_eq(ids[b, i], ids[b, j])
        if p.prefix_lm:
            prefixes = self._input("prefixes")
            arguments["mask_mod"] = lambda g, b, h, i, j: (j <= i) | (j < prefixes[b])
        return arguments

    def _scores(self) -> dict[str, Any]:
        p, is_backward = self._problem, self._is_backward
        arguments: dict[str, Any] = {"use_alibi_mask": True} if p.alibi else {}
        if p.bias or p.learned_bias:
            arguments["bias"] = self._input("bias")
        if p.learned_bias and is_backward:
            arguments["dBias"] = self._output("dbias")
        if p.sinks:
            arguments["sink_token"] = self._input("sinks")
        if p.sinks and is_backward:
            arguments["dSink_token"] = self._output("dsinks")
        if p.dropout:
            arguments["dropout"] = p.dropout, self._input("seed"), self._input("offset")
        if p.deterministic and is_backward:
            arguments["use_deterministic_algorithm"] = True
        if p.softcap:
            arguments["score_mod"] = lambda g, s: p.softcap * g.tanh(s / p.softcap)
        if p.relative_bias:
            table, centre = self._input("table"), max(p.key_lengths) - 1

            def add_bias(g: Any, s: Any) -> Any:
                h, i, j = (g.gen_index(s, axis) for axis in (1, 2, 3))
                return s + table[h, i - j + centre]

            arguments["score_mod"] = add_bias
            if is_backward:
                arguments["captured_gradients"] = {table: self._output("dtable")}
        return arguments

    def _input(self, port: str) -> Any:
        if port not in self.inputs:
            self.inputs[port] = self._described(port)
        return self.inputs[port]

    def _output(self, port: str, result: Any = None) -> Any:
        self.outputs[port] = self._described(port, result)
        return self.outputs[port].set_output(True)

    def _described(self, port: str, tensor: Any = None) -> Any:
        storage = storage_of(self._problem, port)
        dims, strides = [*storage.dims], [*storage.strides]
        dtype = getattr(self._api.data_type, storage.dtype.name)
        if tensor is None:
            tensor = self.graph.tensor(dims, strides, dtype)
        else:
            tensor.set_dim(dims).set_stride(strides).set_data_type(dtype)
        if storage.packed_tokens:
            tensor.set_ragged_offset(self._input(f"offsets_{TOKEN_PORTS[port]}"))
        return tensor
