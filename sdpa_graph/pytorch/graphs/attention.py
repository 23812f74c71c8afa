"""The forward and the backward graph of a call."""

from collections.abc import Callable
from functools import partial
from itertools import count, takewhile
from typing import Any

from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.pygraph import PyGraph
from sdpa_graph.nodes.attention import SdpaFp8, SdpaFp8Backward, is_scale_port
from sdpa_graph.nodes.enums import DiagonalAlignment
from sdpa_graph.pytorch import tracing
from sdpa_graph.pytorch.calls.call import Options, captured_name, gradient_name
from sdpa_graph.pytorch.graphs.declarations import Declarations
from sdpa_graph.pytorch.graphs.ports import Ports

Arguments = dict[str, Any]
Callback = Callable[..., Any]

_BACKWARD_ROWS = {
    "o": "o",
    "dO": "d_o",
    "stats": "lse",
    "stats_residual": "lse_residual",
    "dStats": "d_lse",
}


def forward(declarations: Declarations, options: Options) -> None:
    node, graph = _Node(declarations, options), declarations.graph
    method = graph.sdpa_fp8 if node.is_fp8 else graph.sdpa
    arguments = node.arguments(SdpaFp8.INPUTS)
    if "lse_residual" in declarations.layouts:
        arguments["stats_residual"] = node.ports.rows("lse_residual", "q")
    o, stats, *amaxes = method(**arguments, generate_stats=True)
    node.ports.rows("o", "q", o)
    node.ports.rows("lse", "q", stats)
    if "amax_s" in declarations.layouts:
        node.ports.number("amax_s", amaxes[0])


def backward(declarations: Declarations, options: Options) -> None:
    """Computes those gradients, and that "amax_dP", which the call has a tensor for."""
    node, graph, given = _Node(declarations, options), declarations.graph, declarations.layouts
    ports, arguments = node.ports, node.arguments(SdpaFp8Backward.INPUTS)
    for port, name in _BACKWARD_ROWS.items():
        if name in given:
            arguments[port] = ports.rows(name, "q")
    if "d_mask" in given:
        arguments["dBias"] = ports.per_score("d_mask")
    if "d_sinks" in given:
        arguments["dSink_token"] = ports.per_head("d_sinks")
    captured = {
        ports.captured(name): ports.captured(gradient_name(name))
        for name in node.captured_names
        if gradient_name(name) in given
    }
    if "d_slopes" in given:
        captured[ports.per_head("slopes")] = ports.per_head("d_slopes")

    method = graph.sdpa_fp8_backward if node.is_fp8 else graph.sdpa_backward
    results = method(
        **arguments, captured_gradients=captured, use_deterministic_algorithm=options.deterministic
    )
    for name, side, result in zip(("d_q", "d_k", "d_v"), ("q", "kv", "kv"), results, strict=False):
        if name in given:
            ports.rows(name, side, result)
    if "amax_dP" in given:
        ports.number("amax_dP", results[-1])


class _Node:
    """The arguments that both directions give their attention node."""

    def __init__(self, declarations: Declarations, options: Options) -> None:
        self._declarations, self._given, self._options = declarations, declarations.layouts, options
        self.ports = Ports(declarations)
        self.is_fp8 = "descale_q" in self._given
        self.captured_names = list(takewhile(self._given.__contains__, map(captured_name, count())))
        # A node's own causal ALiBi is cuDNN's, which is off by a constant on a shifted diagonal.
        self._masks_by_hand = options.alibi and options.bottom_right and options.right == 0

    def arguments(self, fp8_ports: tuple[str, ...]) -> Arguments:
        arguments = self._operands() | self._scores() | self._band() | self._callbacks()
        arguments |= self._lengths(has_score_mod="score_mod" in arguments)
        if self.is_fp8:
            arguments |= {port: self._scale(port) for port in fp8_ports if is_scale_port(port)}
        return arguments

    def _scale(self, port: str) -> GraphTensor:
        graph = self._declarations.graph
        return self.ports.number(port) if port in self._given else graph.tensor_scalar(1.0)

    def _operands(self) -> Arguments:
        ports = self.ports
        q = ports.rows("q", "q")
        if "page_table" not in self._given:
            return {"q": q, "k": ports.rows("k", "kv"), "v": ports.rows("v", "kv")}
        return {
            "q": q,
            "k": ports.pages("k"),
            "v": ports.pages("v"),
            "paged_attention_k_table": ports.page_table(),
            "paged_attention_v_table": ports.page_table(),
            "paged_attention_max_seq_len_kv": ports.longest("kv"),
        }

    def _scores(self) -> Arguments:
        ports, given, options = self.ports, self._given, self._options
        scale = int(given["q"].shape[3]) ** -0.5 if options.scale is None else options.scale
        arguments: Arguments = {"attn_scale": scale, "use_alibi_mask": options.alibi}
        if "mask" in given:
            arguments["bias"] = ports.per_score("mask")
        if "slopes" in given:
            arguments["alibi_slopes"] = ports.per_head("slopes")
        if "sinks" in given:
            arguments["sink_token"] = ports.per_head("sinks")
        if options.dropout_p:
            offset = self._declarations.scalar("offset", 0)
            arguments["dropout"] = options.dropout_p, ports.number("seed"), offset
        return arguments

    def _band(self) -> Arguments:
        options, prefix = self._options, "" if self.is_fp8 else "diagonal_band_"
        return {
            f"{prefix}left_bound": None if options.left is None else options.left + 1,
            f"{prefix}right_bound": None if self._masks_by_hand else options.right,
            "diagonal_alignment": DiagonalAlignment.BOTTOM_RIGHT
            if options.bottom_right
            else DiagonalAlignment.TOP_LEFT,
        }

    def _lengths(self, has_score_mod: bool) -> Arguments:
        arguments: Arguments = {}
        sides = [s for s in ("q", "kv") if {f"seqlens_{s}", f"cu_seqlens_{s}"} & self._given.keys()]
        for side in sides:
            if f"seqlens_{side}" in self._given:
                arguments[f"seq_len_{side}"] = self.ports.lengths(side)
            else:
                arguments[f"cu_seq_len_{side}"] = self.ports.starts(side)
            if f"cu_seqlens_{side}" in self._given:
                arguments[f"max_total_seq_len_{side}"] = self._given[side[0]].shape[2]
        if len(sides) == 1 and not has_score_mod:  # which lets a node take one side's lengths
            arguments["score_mod"] = lambda _, score: score
        return arguments | {"use_padding_mask": len(sides) == 2}

    def _callbacks(self) -> Arguments:
        declarations, options = self._declarations, self._options
        score_mod = mask_mod = None
        if options.mods:
            tensors = [self.ports.captured(name) for name in self.captured_names]
            numbers = enumerate(declarations.integers[2:])
            integers = [declarations.scalar(f"integer_{n}", number) for n, number in numbers]
            score_mod, mask_mod = tracing.callbacks(options.mods, tensors, integers)
        if options.softcap is not None:
            score_mod = partial(_capped, options.softcap, score_mod)
        if self._masks_by_hand:
            mask_mod = partial(self._causal, mask_mod)
        callbacks = {"score_mod": score_mod, "mask_mod": mask_mod}
        return {name: callback for name, callback in callbacks.items() if callback is not None}

    def _causal(self, also: Callback | None, graph: PyGraph, *at: GraphTensor) -> Any:
        b, _, i, j = at
        keep = j - i <= self._length("kv", b) - self._length("q", b)
        return keep if also is None else keep & also(graph, *at)

    def _length(self, side: str, b: GraphTensor) -> GraphTensor:
        if f"seqlens_{side}" in self._given:
            return self.ports.lengths(side)
        if f"cu_seqlens_{side}" in self._given:
            return self.ports.starts(side)[b + 1] - self.ports.starts(side)[b]
        return self._declarations.scalar(f"s_{side}", self.ports.longest(side))


def _capped(cap: float, then: Callback | None, graph: PyGraph, score: GraphTensor) -> Any:
    score = graph.tanh(score * (1 / cap)) * cap
    return score if then is None else then(graph, score)
