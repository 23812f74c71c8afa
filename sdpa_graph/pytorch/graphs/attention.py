"""The forward and the backward graph of a call."""

import dataclasses
from collections.abc import Callable, Container
from functools import partial
from typing import Any

from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.pygraph import PyGraph
from sdpa_graph.nodes.attention import (
    AttentionNode,
    Sdpa,
    SdpaBackward,
    SdpaFp8,
    SdpaFp8Backward,
    captured_ports,
    is_scale_port,
)
from sdpa_graph.nodes.enums import DiagonalAlignment
from sdpa_graph.nodes.int8_attention import BLOCK_PORTS, SdpaInt8, SdpaInt8Backward
from sdpa_graph.pytorch import tracing
from sdpa_graph.pytorch.calls.call import (
    SHIFTS,
    captured_names,
    gradient_name,
    has_int8_scores,
    has_masks,
)
from sdpa_graph.pytorch.calls.options import CAPTURED, SCALAR_OPTIONS, SCORE_OPTIONS, Options
from sdpa_graph.pytorch.graphs.declarations import Declarations
from sdpa_graph.pytorch.graphs.ports import Ports

Callback = Callable[..., Any]

# By port, the tensors that have a row or a number for each query.
_FORWARD_OUTPUTS = {"stats_residual": "lse_residual", **{name: name for name in SHIFTS}}
_BACKWARD_INPUTS = {
    "o": "o",
    "dO": "d_o",
    "stats": "lse",
    "dStats": "d_lse",
    "dO_descale": "dO_descale",
    "row_dot": "row_dot",
    **_FORWARD_OUTPUTS,
}
_GRADIENTS = ("dQ", "d_q", "q"), ("dK", "d_k", "kv"), ("dV", "d_v", "kv")


def forward(declarations: Declarations, options: Options) -> None:
    given = declarations.given
    node = _Node(_kinds(given)[0], declarations, options)
    ports = node.ports
    for port, name in _FORWARD_OUTPUTS.items():
        if name in given:
            node.outputs[port] = ports.rows(name, "q")
    results = node.add(has_stats="lse" in given)
    ports.rows("o", "q", results["O"])
    if "lse" in given:
        ports.rows("lse", "q", results["Stats"])
    if "amax_s" in given:
        ports.number("amax_s", results["amax_s"])


def backward(declarations: Declarations, options: Options) -> None:
    """Computes those gradients, and that "amax_dP", which the call has a tensor for."""
    given = declarations.given
    node = _Node(_kinds(given)[1], declarations, options)
    ports = node.ports
    for port, name in _BACKWARD_INPUTS.items():
        if name in given:
            node.inputs[port] = ports.rows(name, "q")
    _add_optional_gradients(node, declarations)
    if has_int8_scores(given):
        node.inputs["key_mean"] = ports.key_mean()
        if "row_sums" in given:
            node.outputs["row_sums"] = ports.rows("row_sums", "q")
        node.fields["is_partial"] = options.is_partial
        node.fields["omits_row_terms"] = options.omits_row_terms
    results = node.add(has_stats=False)
    for port, name, side in _GRADIENTS:
        if name in given:
            ports.rows(name, side, results[port])
    if "amax_dP" in given:
        ports.number("amax_dP", results["amax_dP"])


def _kinds(given: Container[str]) -> tuple[type[Sdpa], type[SdpaBackward]]:
    if has_int8_scores(given):
        return SdpaInt8, SdpaInt8Backward
    return (SdpaFp8, SdpaFp8Backward) if "descale_q" in given else (Sdpa, SdpaBackward)


def _add_optional_gradients(node: "_Node", declarations: Declarations) -> None:
    ports, given = node.ports, declarations.given
    captured: dict[str, Callable[[str], GraphTensor]]
    captured = {x: ports.captured for x in captured_names(given) if gradient_name(x) in given}
    for option in SCORE_OPTIONS:
        if (gradient := gradient_name(option.name)) not in given:
            continue
        if option.gradient_port == CAPTURED:
            captured[option.name] = partial(ports.with_extent, option.extent)
        else:
            node.outputs[option.gradient_port] = ports.with_extent(option.extent, gradient)
    for number, (name, declare) in enumerate(captured.items()):
        port, gradient_port = captured_ports(number)
        node.inputs[port], node.outputs[gradient_port] = declare(name), declare(gradient_name(name))


class _Node:
    """An attention node, with what both directions give it, until it is added to the graph."""

    def __init__(
        self, kind: type[AttentionNode], declarations: Declarations, options: Options
    ) -> None:
        self._kind, self._declarations, self._options = kind, declarations, options
        self._given = declarations.given
        self.ports = Ports(declarations)
        self.inputs: dict[str, GraphTensor] = {}
        self.outputs: dict[str, GraphTensor] = {}
        self.fields: dict[str, Any] = {}
        # A node's own causal ALiBi is cuDNN's, which is off by a constant on a shifted diagonal.
        self._masks_by_hand = options.alibi and options.bottom_right and options.right == 0

        self._set_operands()
        self._set_scores()
        self._set_band()
        self._callbacks = self._mods()
        self._set_lengths()
        for port in filter(is_scale_port, kind.INPUTS):
            self.inputs[port] = self._scale(port)

    def add(self, has_stats: bool) -> dict[str, GraphTensor]:
        """Returns its results, by port."""
        return self._declarations.builder.add_attention(
            self._kind, self.inputs, self.outputs, self._callbacks, has_stats, **self.fields
        )

    def _set_operands(self) -> None:
        ports, inputs = self.ports, self.inputs
        inputs["q"] = ports.rows("q", "q")
        if has_int8_scores(self._given):
            inputs |= {port: ports.rows(port, "q") for port in ("q_descale", "score_offset")}
            inputs |= {port: ports.key_blocks(port) for port in BLOCK_PORTS}
            self.fields["scales_each_query"] = has_masks(self._given, self._options)
        if "page_table" not in self._given:
            inputs["k"], inputs["v"] = ports.rows("k", "kv"), ports.rows("v", "kv")
            return
        inputs["k"], inputs["v"] = ports.pages("k"), ports.pages("v")
        inputs["paged_attention_k_table"] = inputs["paged_attention_v_table"] = ports.page_table()
        self.fields["paged_attention_max_seq_len_kv"] = ports.longest("kv")

    def _set_scores(self) -> None:
        ports, options, fields = self.ports, self._options, self.fields
        for option in SCORE_OPTIONS:
            if option.name in self._given:
                self.inputs[option.port] = ports.with_extent(option.extent, option.name)
        if options.mask_gain is not None and "mask" in self._given:
            if self._given["mask"].dtype.is_floating_point:
                self.inputs["bias"] = self.inputs["bias"] * options.mask_gain
        own_fields = {field.name for field in dataclasses.fields(self._kind)}
        for name, scalar in SCALAR_OPTIONS.items():
            if scalar.node_field in own_fields:
                fields[scalar.node_field] = getattr(options, name)

        features = int(self._given["q"].shape[3])
        fields["attn_scale"] = features**-0.5 if options.scale is None else options.scale
        fields["use_alibi_mask"] = options.alibi
        if options.dropout_p:
            fields["dropout_probability"] = options.dropout_p
            self.inputs["offset"] = self._declarations.scalar("offset", 0)
            self.inputs["seed"] = ports.number("seed")

    def _set_band(self) -> None:
        options = self._options
        self.fields["left_bound"] = None if options.left is None else options.left + 1
        self.fields["right_bound"] = None if self._masks_by_hand else options.right
        if options.bottom_right:
            self.fields["diagonal_alignment"] = DiagonalAlignment.BOTTOM_RIGHT

    def _set_lengths(self) -> None:
        given = self._given
        sides = [s for s in ("q", "kv") if f"seqlens_{s}" in given or f"cu_seqlens_{s}" in given]
        for side in sides:
            if f"seqlens_{side}" in given:
                self.inputs[f"seq_len_{side}"] = self.ports.lengths(side)
            else:
                self.inputs[f"cu_seq_len_{side}"] = self.ports.starts(side)
            if f"cu_seqlens_{side}" in given:
                self.fields[f"max_total_seq_len_{side}"] = given[side[0]].shape[2]
        self.fields["use_padding_mask"] = len(sides) == 2

    def _scale(self, port: str) -> GraphTensor:
        graph = self._declarations.graph
        return self.ports.number(port) if port in self._given else graph.tensor_scalar(1.0)

    def _mods(self) -> dict[str, Callback]:
        declarations, options = self._declarations, self._options
        score_mod: Callback | None = None
        mask_mod: Callback | None = None
        if options.mods:
            tensors = [self.ports.captured(name) for name in captured_names(self._given)]
            numbers = enumerate(declarations.integers[2:])
            integers = [declarations.scalar(f"integer_{n}", number) for n, number in numbers]
            score_mod, mask_mod = tracing.callbacks(options.mods, tensors, integers)
        if options.softcap is not None:
            score_mod = partial(_capped, options.softcap, score_mod)
        if self._masks_by_hand:
            mask_mod = partial(self._causal, mask_mod)
        mods = {"score_mod": score_mod, "mask_mod": mask_mod}
        return {port: partial(mod, declarations.graph) for port, mod in mods.items() if mod}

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
