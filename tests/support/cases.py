"""One attention problem, described once, and its graphs in the public API."""

from dataclasses import dataclass, fields, replace

import torch

from tests.support.memory import LAYOUTS
from tests.support.rig import Rig
from tests.support.runners import REFERENCE

FP16, BF16 = torch.float16, torch.bfloat16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

FORWARD_SCALES = ("descale_q", "descale_k", "descale_v", "descale_s", "scale_s", "scale_o")
BACKWARD_SCALES = (
    *("descale_q", "descale_k", "descale_v", "descale_o", "descale_dO", "descale_s", "descale_dP"),
    *("scale_s", "scale_dQ", "scale_dK", "scale_dV", "scale_dP"),
)
GRADIENTS = ("dQ", "dK", "dV")


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype = BF16
    b: int = 2
    heads: tuple[int, int, int] = (2, 2, 2)  # of Q, K and V
    s_q: int = 70
    s_kv: int = 150
    d: int = 64
    d_v: int | None = None
    causal: bool = False
    lengths: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # of queries, and of keys
    layout: str = "bhsd"
    laid_out: tuple[str, ...] | None = None  # the tensors that have `layout`, if not all
    attn_scale: float | None = None  # None is 1 / sqrt(d)
    result_dtype: torch.dtype | None = None
    sm_count: int | None = None  # 1 makes the backward kernel sum head groups itself

    def __str__(self):
        def text(value):
            if isinstance(value, tuple):
                return ("+" if isinstance(value[0], tuple) else ".").join(map(text, value))
            return str(value).removeprefix("torch.")

        changed = [f.name for f in fields(self)[1:] if getattr(self, f.name) != f.default]
        return "-".join([text(self.dtype), *(f"{n}={text(getattr(self, n))}" for n in changed)])

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def is_fp8(self):
        return self.dtype.itemsize == 1

    @property
    def scale(self):
        return self.d**-0.5 if self.attn_scale is None else self.attn_scale

    @property
    def output_dtype(self):
        return self.result_dtype or self.dtype

    def layout_of(self, name):
        applies = name in self.laid_out if self.laid_out else name.lower() != "stats"
        return LAYOUTS[self.layout if applies else "bhsd"]

    def dim(self, name):
        (h_q, h_k, h_v), d_v = self.heads, self.d_v or self.d
        dims = {
            "q": (self.b, h_q, self.s_q, self.d),
            "k": (self.b, h_k, self.s_kv, self.d),
            "v": (self.b, h_v, self.s_kv, d_v),
            "o": (self.b, h_q, self.s_q, d_v),
            "stats": (self.b, h_q, self.s_q, 1),
            "scores": (self.b, h_q, self.s_q, self.s_kv),
        }
        return dims[name.removeprefix("d").lower()]


def operand(rig, case, name):
    dtype = case.output_dtype if name == "o" else case.dtype
    return rig.input(name, case.dim(name), dtype, case.layout_of(name))


def result(rig, case, name, tensor):
    return rig.output(name, tensor, case.dim(name), case.output_dtype, case.layout_of(name))


def length_inputs(rig, case):
    names = ("seq_len_q", "seq_len_kv")
    return {name: rig.input(name, (case.b, 1, 1, 1), torch.int32) for name in names}


def node_arguments(rig, case, operands, scales):
    arguments = {name: operand(rig, case, name) for name in operands}
    arguments |= {"attn_scale": case.scale, "use_causal_mask": case.causal}
    if case.is_fp8:
        arguments |= {name: rig.input(name) for name in scales}
    if case.lengths:
        arguments |= {"use_padding_mask": True, **length_inputs(rig, case)}
    return arguments


def add_forward(rig, case):
    """Returns O and Stats."""
    node = rig.graph.sdpa_fp8 if case.is_fp8 else rig.graph.sdpa
    arguments = node_arguments(rig, case, "qkv", FORWARD_SCALES)
    o, stats, *amaxes = node(**arguments, generate_stats=True, name="attention")
    for name, amax in zip(("amax_s", "amax_o"), amaxes, strict=False):
        rig.output(name, amax)
    rig.output("Stats", stats, case.dim("stats"), layout=case.layout_of("Stats"))
    return result(rig, case, "O", o), stats


def add_backward(rig, case, o=None, stats=None):
    node = rig.graph.sdpa_fp8_backward if case.is_fp8 else rig.graph.sdpa_backward
    arguments = node_arguments(rig, case, ("q", "k", "v", "dO"), BACKWARD_SCALES)
    if o is None:
        o = operand(rig, case, "o")
        stats = rig.input("stats", case.dim("stats"), layout=case.layout_of("stats"))
    outputs = node(**arguments, o=o, stats=stats, name="attention_backward")
    for name, gradient in zip(GRADIENTS, outputs, strict=False):
        result(rig, case, name, gradient)
    for name, amax in zip((*GRADIENTS, "dP"), outputs[3:], strict=False):
        rig.output(f"amax_{name}", amax)


def rig_of(add_nodes, case, runner=REFERENCE):
    rig = Rig(runner, sm_count=case.sm_count)
    add_nodes(rig, case)
    return rig
