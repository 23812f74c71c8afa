"""A case with any of attention's options, and its graphs in the public API."""

import math
from dataclasses import dataclass

import torch

from sdpa_graph import diagonal_alignment
from tests.support.cases import BACKWARD_SCALES, FORWARD_SCALES, GRADIENTS, Case, length_inputs
from tests.support.memory import Sequences

DROPOUT = 0.3
TABLE_ENTRIES = 48
# An amax or a scale has a number for each head of this tensor, and else of Q.
HEAD_OWNERS = {"k": "k", "v": "v", "dK": "k", "dV": "v"}


@dataclass(frozen=True)
class Variant(Case):
    left: int | None = None
    right: int | None = None  # if not causal
    bottom_right: bool = False
    mask: str | None = None  # "blocks", a name in MASKS, or the axes of a tensor, such as "bij"
    bias: str | None = None  # its axes, from "bhij"
    bias_dtype: torch.dtype | None = None  # None is Q's if that has 16 bits, and else fp32
    alibi: str | None = None  # "built_in", or the axes of the slopes
    sink: bool = False
    dropout: str | None = None  # "random" or "given"
    score_mod: str | None = None  # a name in SCORE_MODS
    scale_on: str | None = None  # "host" or "device"
    ragged: str | None = None  # "packed" or "gaps"
    prefix_sums: bool = False
    has_totals: bool = False
    pages: tuple[int, int] | None = None  # the page sizes of K and V, where 0 is not paged
    splits: int | None = None
    split_size: int | None = None
    deterministic: bool = False
    gradient_dtype: torch.dtype | None = None
    cache_dtype: torch.dtype | None = None
    fp8_node: bool = False  # even if Q is not FP8
    per_head: bool = False
    row_outputs: bool = False  # score_max and score_sum_exp, and dStats
    has_stats: bool = True

    @property
    def is_fp8(self):
        return self.fp8_node or super().is_fp8

    def dtype_of(self, name):
        if name in ("k", "v"):
            return self.cache_dtype or self.dtype
        if name in ("q", "dO"):
            return self.gradient_dtype if name == "dO" and self.gradient_dtype else self.dtype
        is_gradient = name in GRADIENTS and self.gradient_dtype
        return self.result_dtype or (self.gradient_dtype if is_gradient else self.dtype)

    def dim_along(self, axes):
        return tuple(
            n if axis in axes else 1 for axis, n in zip("bhij", self.dim("scores"), strict=True)
        )

    def scale_dim(self, name):
        owner = HEAD_OWNERS.get(name.partition("_")[2], "q")
        return (1, self.dim(owner)[1] if self.per_head else 1, 1, 1)

    def scale_names(self, all_of_fp8):
        return all_of_fp8 if self.is_fp8 else ("descale_k", "descale_v") * bool(self.cache_dtype)

    def page_size(self, name):
        return self.pages["kv".index(name)] if self.pages and name in ("k", "v") else 0

    def pages_dim(self, name):
        """Two pages belong to no sequence."""
        _, heads, _, features = self.dim(name)
        size = self.page_size(name)
        return self.b * math.ceil(self.s_kv / size) + 2, heads, size, features

    def sequences(self, name):
        """Where a ragged tensor's sequences lie. With gaps, no two tensors agree."""
        if not self.ragged or self.page_size(name):
            return None
        is_keys = name in ("k", "v", "dK", "dV")
        gap = 16 * (1 + sum(name.encode()) % 5) if self.ragged == "gaps" else 0
        return Sequences(self.lengths[is_keys], gap, is_reversed=self.ragged == "gaps")

    @property
    def parameter_dims(self):
        """Of the tensors that get gradients, but for Q, K and V."""
        dims = dict(SCORE_MODS[self.score_mod][1](self.heads[0])) if self.score_mod else {}
        if self.bias is not None:
            dims["bias"] = self.dim_along(self.bias)
        if self.sink:
            dims["sink_token"] = self.dim_along("h")
        return dims

    def parameter_dtype(self, name):
        if name != "bias":
            return torch.float32
        return self.bias_dtype or (self.dtype if self.dtype.itemsize == 2 else torch.float32)


# Each function serves both sides. `ops` is a graph or the torch module, and `t` finds a tensor.


def _relative(ops, s, h, i, j, t):
    return s + t("table")[h, abs(i - j) % TABLE_ENTRIES]


# name: (function, its parameters' dims for a number of heads)
SCORE_MODS = {
    "softcap": (lambda ops, s, h, i, j, t: ops.tanh(s / 2.0) * 2.0, lambda heads: {}),
    "unit_cap": (lambda ops, s, h, i, j, t: ops.tanh(s), lambda heads: {}),
    "distance": (lambda ops, s, h, i, j, t: s + (i - j), lambda heads: {}),
    "relative": (_relative, lambda heads: {"table": (heads, TABLE_ENTRIES)}),
    "gated": (
        lambda ops, s, h, i, j, t: s * ops.sigmoid(s * t("gain")),
        lambda heads: {"gain": (1, heads, 1, 1)},
    ),
}
MASKS = {
    "document": lambda b, h, i, j, t: (
        (t("query_ids")[b, i] <= t("key_ids")[b, j]) & (t("query_ids")[b, i] >= t("key_ids")[b, j])
    ),
    "prefix": lambda b, h, i, j, t: (j <= i) | (j < t("prefixes")[b]),
    "dilated": lambda b, h, i, j, t: (i + j + h) % 3 < 1,
    "ends": lambda b, h, i, j, t: (j < 4) | (abs(i - j) < 40),
    "chunks": lambda b, h, i, j, t: j // 96 <= i // 96,
}


def captured_dims(case):
    return {"query_ids": (case.b, case.s_q), "key_ids": (case.b, case.s_kv), "prefixes": (case.b,)}


def block_mask_dim(case):
    return case.b, case.heads[0], math.ceil(case.s_q / 128), math.ceil(case.s_kv / 1024)


def _operand(rig, case, name, dtype=None, like=None):
    dim = case.pages_dim(name) if case.page_size(name) else case.dim(like or name)
    layout = case.layout_of(like or name)
    return rig.input(name, dim, dtype or case.dtype_of(name), layout, case.sequences(name))


def _result(rig, case, name, tensor, dtype=None, like=None):
    dim, layout = case.dim(like or name), case.layout_of(like or name)
    return rig.output(name, tensor, dim, dtype or case.dtype_of(name), layout, case.sequences(name))


def _parameter(rig, case, name):
    return rig.input(name, case.parameter_dims[name], case.parameter_dtype(name))


def _declared_output(rig, name, dim, dtype=torch.float32):
    return rig.output(name, rig.graph.tensor(dim), dim, dtype)


def _lengths(rig, case):
    if not case.lengths:
        return {}
    if case.prefix_sums:
        names = ("cu_seq_len_q", "cu_seq_len_kv")
        arguments = {name: rig.input(name, (case.b + 1,), torch.int32) for name in names}
    else:
        arguments = length_inputs(rig, case)
    if case.has_totals:
        arguments |= zip(
            ("max_total_seq_len_q", "max_total_seq_len_kv"), map(sum, case.lengths), strict=True
        )
    return arguments | {"use_padding_mask": True}


def _masks(rig, case):
    prefix = "" if case.is_fp8 else "diagonal_band_"
    arguments = {
        f"{prefix}left_bound": case.left,
        f"{prefix}right_bound": 0 if case.causal else case.right,
        "diagonal_alignment": diagonal_alignment[
            "BOTTOM_RIGHT" if case.bottom_right else "TOP_LEFT"
        ],
    }
    if case.mask == "blocks":
        arguments["block_mask"] = rig.input("block_mask", block_mask_dim(case), torch.uint8)
    elif case.mask in MASKS:

        def tensor(name):
            return rig.input(name, captured_dims(case)[name], torch.int32)

        arguments["mask_mod"] = lambda _, *indices: MASKS[case.mask](*indices, tensor)
    elif case.mask is not None:
        arguments["attn_mask"] = rig.input("attn_mask", case.dim_along(case.mask), torch.bool)
    return arguments


def _scores(rig, case):
    arguments = {"attn_scale": case.scale, "use_alibi_mask": case.alibi is not None}
    if case.scale_on:
        arguments["attn_scale"] = rig.input("attn_scale", on_host=case.scale_on == "host")
    if case.alibi not in (None, "built_in"):
        arguments["alibi_slopes"] = rig.input("alibi_slopes", case.dim_along(case.alibi))
    for name in {"bias", "sink_token"} & case.parameter_dims.keys():
        arguments[name] = _parameter(rig, case, name)
    if case.score_mod:
        function, _ = SCORE_MODS[case.score_mod]
        arguments["score_mod"] = lambda g, s: function(
            g, s, *(g.gen_index(s, axis) for axis in (1, 2, 3)), lambda n: _parameter(rig, case, n)
        )
    return arguments


def _dropout(rig, case):
    if case.dropout == "random":
        seed, offset = (rig.input(name, dtype=torch.int64) for name in ("seed", "offset"))
        dump = _declared_output(rig, "rng_dump", case.dim("scores"))
        return {"dropout": (DROPOUT, seed, offset), "rng_dump": dump}
    if case.dropout == "given":
        mask = rig.input("dropout_mask", case.dim("scores"), torch.float16)
        return {"dropout": (mask, rig.input("dropout_scale"))}
    return {}


def variant_arguments(rig, case, operands, scales):
    arguments = {name: _operand(rig, case, name) for name in operands}
    arguments |= {name: rig.input(name, case.scale_dim(name)) for name in case.scale_names(scales)}
    for name in "kv":
        if size := case.page_size(name):
            dim = case.b, 1, math.ceil(case.s_kv / size), 1
            table = rig.input(f"{name}_table", dim, torch.int32)
            arguments[f"paged_attention_{name}_table"] = table
            arguments["paged_attention_max_seq_len_kv"] = case.s_kv
    return (
        arguments
        | _lengths(rig, case)
        | _masks(rig, case)
        | _scores(rig, case)
        | _dropout(rig, case)
    )


def _amaxes(rig, case, names, tensors):
    for name, amax in zip(names, tensors, strict=False):
        rig.output(f"amax_{name}", amax, case.scale_dim(f"amax_{name}"))


def _stats(rig, case, stats):
    return _result(rig, case, "Stats", stats, torch.float32) if case.has_stats else None


def add_forward(rig, case, **more):
    arguments = variant_arguments(rig, case, "qkv", FORWARD_SCALES)
    arguments |= {"kv_splits": case.splits, "kv_split_size": case.split_size}
    for name in ("score_max", "score_sum_exp") if case.row_outputs else ():
        declared = rig.graph.tensor(case.dim("stats"))
        arguments[name] = _result(rig, case, name, declared, torch.float32, like="stats")
    node = rig.graph.sdpa_fp8 if case.is_fp8 else rig.graph.sdpa
    o, stats, *amaxes = node(**arguments | more, generate_stats=case.has_stats, name="attention")
    _amaxes(rig, case, "so", amaxes)
    return _result(rig, case, "O", o), _stats(rig, case, stats)


def add_backward(rig, case, **more):
    arguments = variant_arguments(rig, case, ("q", "k", "v", "o", "dO"), BACKWARD_SCALES)
    for name in ("stats", "dStats") if case.row_outputs else ("stats",):
        arguments[name] = _operand(rig, case, name, torch.float32, like="stats")
    captured = {}
    for name, dim in case.parameter_dims.items():
        gradient = _declared_output(rig, f"d_{name}", dim, case.parameter_dtype(name))
        if port := {"bias": "dBias", "sink_token": "dSink_token"}.get(name):
            arguments[port] = gradient
        else:
            captured[_parameter(rig, case, name)] = gradient
    node = rig.graph.sdpa_fp8_backward if case.is_fp8 else rig.graph.sdpa_backward
    outputs = node(
        **arguments | more,
        captured_gradients=captured,
        use_deterministic_algorithm=case.deterministic,
        name="attention_backward",
    )
    for name, gradient in zip(GRADIENTS, outputs, strict=False):
        _result(rig, case, name, gradient)
    _amaxes(rig, case, (*GRADIENTS, "dP"), outputs[3:])
