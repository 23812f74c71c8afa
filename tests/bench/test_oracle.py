import pytest
import torch
import torch.nn.functional as F

from sdpa_graph import data_type
from sdpa_graph.bench import oracle, variants
from sdpa_graph.bench.cases import Mask, Shape, Variant
from sdpa_graph.bench.workload import random_operands


@pytest.mark.parametrize("mask", Mask)
@pytest.mark.parametrize("block_rows", [1, 16, 100])
def test_blocks_of_rows_add_up_to_autograd(mask, block_rows, monkeypatch):
    shape = Shape(2, 6, 2, 37, 8, mask, attn_scale=0.3)
    monkeypatch.setattr(oracle, "_BLOCK_ELEMENTS", 2 * 6 * 37 * block_rows)
    operands = random_operands(shape, "cpu")
    got = oracle.exact_attention(shape, operands)

    q, k, v, dO = (x.double().requires_grad_() for x in operands.values())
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


@pytest.mark.parametrize("variant", Variant)
def test_no_variant_depends_on_the_size_of_a_block(variant, monkeypatch):
    """The command's tests hold the whole to the reference back end."""
    shape = Shape(2, 4, 2, 37, 8, Mask.CAUSAL, attn_scale=0.3, variant=variant)
    tensors = random_operands(shape, "cpu")
    tensors |= variants.option_tensors(shape, data_type.BFLOAT16, "cpu")
    kept = torch.rand(2, 4, 37, 37) > 0.1 if variant is Variant.DROPOUT else None
    whole = oracle.exact_attention(shape, tensors, kept)
    monkeypatch.setattr(oracle, "_BLOCK_ELEMENTS", 2 * 4 * 37 * 5)
    torch.testing.assert_close(oracle.exact_attention(shape, tensors, kept), whole)
