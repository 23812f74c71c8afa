import pytest
import torch
import torch.nn.functional as F

from sdpa_graph.bench import oracle
from sdpa_graph.bench.cases import Mask, Shape
from sdpa_graph.bench.workload import random_operands


@pytest.mark.parametrize("mask", Mask)
@pytest.mark.parametrize("block_rows", [1, 16, 100])
def test_blocks_of_rows_add_up_to_autograd(mask, block_rows, monkeypatch):
    shape = Shape(2, 6, 2, 37, 8, mask, attn_scale=0.3)
    monkeypatch.setattr(oracle, "_BLOCK_ELEMENTS", 2 * 6 * 37 * block_rows)
    q, k, v, dO = (x.double() for x in random_operands(shape, "cpu").values())
    got = oracle.exact_attention(q, k, v, dO, shape.attn_scale, shape.causal)

    q, k, v = (x.requires_grad_() for x in (q, k, v))
    products = q @ k.repeat_interleave(3, 1).mT
    hidden = torch.ones(37, 37, dtype=torch.bool).triu(1) & shape.causal
    s = (0.3 * products).masked_fill(hidden, -torch.inf)
    o = s.softmax(-1) @ v.repeat_interleave(3, 1)
    dq, dk, dv, d_products = torch.autograd.grad(o, (q, k, v, products), dO)
    want = {"o": o, "dQ": dq, "dK": dk, "dV": dv}
    scaled = {**want, "s": F.softmax(s, -1), "dP": d_products}
    want |= {f"amax_{port}": x.abs().max() for port, x in scaled.items()}
    want["stats"] = s.logsumexp(-1, keepdim=True)
    torch.testing.assert_close(got, want)
