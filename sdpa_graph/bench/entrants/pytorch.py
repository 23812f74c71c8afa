"""PyTorch's `scaled_dot_product_attention`, on its flash and its memory-efficient kernels."""

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_graph.bench.data.inputs import Inputs
from sdpa_graph.bench.entrants.adapter import Launch, Setting, Tensors, with_autograd
from sdpa_graph.bench.rows.problem import Pass, Row

_FLASH, _EFFICIENT = "FLASH_ATTENTION", "EFFICIENT_ATTENTION"


def settings(row: Row) -> list[Setting]:
    p = row.problem
    suits_flash = p.head_size == p.value_size <= 256 and not (p.bias or p.learned_bias)
    return [{"kernel": _FLASH if suits_flash else _EFFICIENT}]


def bind(inputs: Inputs, timed: Pass, kernel: str) -> Launch:
    p, group = inputs.problem, inputs.problem.heads // inputs.problem.kv_heads
    repeats = group > 1 and kernel == _EFFICIENT  # which has no grouped heads

    def forward(t: Tensors) -> Tensor:
        k, v = (t[port].repeat_interleave(group, 1) if repeats else t[port] for port in "kv")
        arguments = t["q"], k, v, t.get("bias"), p.dropout, p.causal
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            return F.scaled_dot_product_attention(
                *arguments, scale=p.scale, enable_gqa=group > 1 and not repeats
            )

    return with_autograd(inputs, timed, forward)
