"""What block scaling promises beyond the options that every recipe takes."""

import math
from functools import partial

import pytest
import torch

import sdpa_graph
from sdpa_graph.frontend.pygraph import builder_of, compilation_of
from tests.pytorch.fp8.support import (
    E4M3,
    assert_accurate,
    assert_same,
    batch_of,
    error,
    limit,
    module_of,
    saved_operands,
    step,
    with_shared_offset,
)
from tests.pytorch.support import (
    DEVICES,
    GPU,
    INTERPRETER,
    REFERENCE,
    on,
    plain_attention,
    results_and_gradients,
)

on_each_device = pytest.mark.parametrize("device", DEVICES)


def test_backward_keeps_the_operands_in_8_bits():
    saved, _ = saved_operands(module_of("block"), batch_of("cpu"))
    large = [x.dtype for x in saved if x.shape == (2, 2, 48, 64)]
    assert large == [torch.int8, torch.int8, E4M3, torch.bfloat16]  # and O


@pytest.mark.parametrize(
    ("needs_grad", "return_lse", "ports"),
    [
        (False, False, {"O"}),
        (False, True, {"O", "Stats", "stats_residual"}),
        (True, False, {"O", "score_max", "score_sum_exp"}),
    ],
)
def test_a_call_asks_only_for_the_results_that_it_needs(needs_grad, return_lse, ports):
    q = batch_of("cpu")["q"].requires_grad_(needs_grad)
    with sdpa_graph.record() as graphs:
        module_of("block")(q, q, q, return_lse=return_lse)
    assert set(builder_of(graphs[-1]).graph.nodes[-1].outputs) == ports


@on_each_device
@pytest.mark.parametrize("option", ["none", "lse", "sinks"])
def test_an_offset_that_the_keys_share_costs_no_accuracy(device, option):
    errors = []
    for deviations in (0, 20):
        batch = with_shared_offset(batch_of(device, shape=(2, 4, 300, 64)), deviations)
        arguments = dict(zip(("query", "key", "value"), batch.values(), strict=False))
        if option == "sinks":
            arguments["sinks"] = torch.linspace(2, 6, 8, device=device).view(2, 4)
        arguments = {name: x.requires_grad_() for name, x in arguments.items()}
        uses_lse, attend = option == "lse", partial(module_of("block", device), return_lse=True)
        exact = results_and_gradients(plain_attention, arguments, uses_lse, torch.float64)
        found = results_and_gradients(attend, arguments, uses_lse)
        errors.append({name: error(found[name], want) for name, want in exact.items()})
    for name, shifted in errors[1].items():
        bound = limit("block", name) if name == "d_sinks" else 1.1 * errors[0][name]
        assert shifted < bound, name


@on(REFERENCE, pytest.param(*INTERPRETER.values, marks=pytest.mark.slow), GPU)
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"softcap": 30.0, "is_causal": True}, {"score_mod": lambda s, b, h, i, j: s + s * s / 400}],
    ids=["softcap", "unbounded"],
)
def test_nor_does_it_where_the_scores_have_slopes(backend, device, is_packed, options):
    """One key head has an offset, and the other has none."""
    batch = grouped(device, 4, 2, 150, 64)
    batch["k"][:, 0] = with_shared_offset(batch, 20)["k"][:, 0]
    if is_packed:
        batch = {name: x[0].transpose(0, 1) for name, x in batch.items()}
        options = options | {"cu_seqlens": torch.tensor([2, 9, 9, 145], device=device)}
    found = step(module_of("block", device, backend), batch, enable_gqa=True, **options)
    assert_accurate("block", found, batch, **options)


@on(REFERENCE, GPU)
def test_a_later_value_moves_no_earlier_row(backend, device):
    q, k, v, _ = batch_of(device, shape=(1, 2, 400, 64)).values()
    attend, changed = partial(module_of("block", device, backend), is_causal=True), v.clone()
    changed[:, :, -1] *= 5
    before, after = (attend(q, k, x)[:, :, :-1].float() for x in (v, changed))
    # Half of e4m3's least number, under the new descale. O's own rounding may then tip.
    underflow = 2.0**-10 * 2 * changed.float().norm(dim=3).max().item() / 448
    torch.testing.assert_close(after, before, rtol=2**-7, atol=underflow)
    assert_same(after[:, :, :256], before[:, :, :256])
    assert (after != before).float().mean() < 0.01


def one_key_and_a_tail(device, count, logit):
    """The first key's logit is 0 for every query, and those of `count` others are `logit`."""
    q = torch.zeros(1, 1, 4, 64, dtype=torch.bfloat16, device=device)
    k = q.new_zeros(1, 1, 1 + count, 64)
    q[..., 0], k[:, :, 1:, 0] = 8, logit
    return q, k


@on_each_device
def test_many_small_weights_leave_a_constant_as_it_is(device):
    q, k = one_key_and_a_tail(device, 4096, -8)
    o = module_of("block", device)(q, k, torch.ones_like(k))
    torch.testing.assert_close(o, torch.ones_like(o), rtol=0.01, atol=0)


@on_each_device
def test_a_faint_tail_keeps_its_share(device):
    """Together the tail weighs 1.5 times as much as the one key."""
    q, k = one_key_and_a_tail(device, 100_000, -16 * math.log(2))
    v = torch.ones_like(k)
    v[:, :, 0] = 0
    batch = {"q": q, "k": k, "v": v, "d_o": torch.ones_like(q)}
    assert_accurate("block", step(module_of("block", device), batch), batch)


@on_each_device
@pytest.mark.parametrize(
    ("queries", "keys", "spread", "value"), [(1, 200, 0, 1), (16, 8192, 2, 1), (1, 2**18, 0, 1.125)]
)
def test_a_mean_of_equal_values_is_that_value(device, queries, keys, spread, value):
    k = batch_of(device, shape=(1, 1, keys, 128 if spread else 64))["k"]
    q = batch_of(device, 1, (1, 1, queries, k.shape[3]), q=spread)["q"]
    o = module_of("block", device)(q, k, torch.full_like(k, value))
    torch.testing.assert_close(o, torch.full_like(o, value), rtol=0.01, atol=0)


@on_each_device
def test_padding_takes_no_range_from_the_live_values(device):
    q, k, _, _ = batch_of(device, shape=(2, 1, 70, 64)).values()
    v, lengths = torch.full_like(k, 2.0**-20), torch.tensor([3, 70], device=device)
    v[0, :, 3:] = 448
    o = module_of("block", device)(q, k, v, seqlens_kv=lengths)
    torch.testing.assert_close(o, torch.full_like(o, 2.0**-20), rtol=0.01, atol=0)


def options_of_rows(option, device):
    """With these, more than one kernel of backward reads the rows' products of dO and O."""
    sinks = torch.tensor([1.0, 3.0], device=device, requires_grad=True)
    return {
        "sinks": {"sinks": sinks},
        "softcap": {"softcap": 30.0},
        "unbounded score_mod": {"score_mod": lambda s, b, h, i, j: s * s * 0.125},
    }.get(option, {})


def workspace_of_packed_step(target, most, option):
    q = torch.empty(2**15, 2, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
    starts = torch.empty(65, dtype=torch.int32, device="meta")
    options = options_of_rows(option, "meta") | {"cu_seqlens": starts, "max_seqlen": most}
    with sdpa_graph.record(target) as graphs:
        o, lse = module_of("block")(q, q, q, return_lse=True, **options)
        (o.sum() + lse.sum() if option == "lse" else o.sum()).backward()
    return sum(compilation_of(graph).plan.kernels.workspace_bytes for graph in graphs)


@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
@pytest.mark.parametrize("option", ["none", "lse", "sinks", "softcap", "unbounded score_mod"])
def test_a_packed_step_takes_workspace_by_its_tokens(target, option):
    sizes = {workspace_of_packed_step(target, most, option) for most in (2**12, 2**15)}
    assert len(sizes) == 1


@on(REFERENCE, pytest.param(*INTERPRETER.values, marks=pytest.mark.slow), GPU)
@pytest.mark.parametrize("option", ["sinks", "unbounded score_mod"])
def test_packed_rows_whose_products_several_kernels_read(backend, device, option):
    batch = batch_of(device, shape=(170, 2, 64))
    operands = zip(("query", "key", "value"), batch.values(), strict=False)
    arguments = {name: x.requires_grad_() for name, x in operands} | options_of_rows(option, device)
    arguments["cu_seqlens"] = torch.tensor([2, 5, 5, 140, 165], device=device)
    attend = partial(module_of("block", device, backend), return_lse=True)
    found = results_and_gradients(attend, arguments, uses_lse=False)
    exact = results_and_gradients(plain_attention, arguments, False, torch.float64)
    for name in exact.keys() - {"lse"}:
        assert error(found[name], exact[name]) < limit("block", name.replace("value", "v")), name


@on(pytest.param(*INTERPRETER.values, marks=pytest.mark.slow), GPU)
def test_sequences_of_very_unequal_lengths(backend, device):
    batch = batch_of(device, shape=(340, 1, 40))
    starts = torch.tensor([0, 3, 3, 270, 335, 340], device=device)
    found = step(module_of("block", device, backend), batch, cu_seqlens=starts)
    assert_accurate("block", found, batch, cu_seqlens=starts)


@on_each_device
def test_sinks_with_no_keys(device):
    q, sinks = batch_of(device)["q"], torch.tensor([1.0, -2], device=device, requires_grad=True)
    keys = q[:, :, :0]
    o, lse = module_of("block", device)(q, keys, keys, sinks=sinks, return_lse=True)
    assert not o.any()
    torch.testing.assert_close(lse, sinks[:, None].expand_as(lse))
    torch.testing.assert_close(torch.autograd.grad(lse.sum(), sinks)[0], torch.full_like(sinks, 96))


@on_each_device
def test_merged_parts_and_their_gradients(device):
    """Each part centres its keys on a mean of its own."""
    batch, module = with_shared_offset(batch_of(device), 20), module_of("block", device)

    def in_parts(q, k, v):
        halves = zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
        parts = [module(q, *half, return_lse=True) for half in halves]
        return sdpa_graph.merge_attention(*zip(*parts, strict=True))[0]

    assert_accurate("block", step(in_parts, batch), batch)


def grouped(device, heads, key_heads, length, size):
    batch = batch_of(device, shape=(1, heads, length, size))
    return batch | {name: batch[name][:, :key_heads].contiguous() for name in "kv"}


def test_sixteen_heads_of_256_to_a_group():
    batch = grouped("cpu", 32, 2, 64, 256)
    assert_accurate("block", step(module_of("block"), batch, enable_gqa=True), batch)


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("heads", "length", "size"), [(8, 1111, 64), (8, 1111, 128), (8, 1111, 256), (32, 512, 256)]
)
def test_head_sizes_in_groups(heads, length, size, is_causal):
    batch = grouped("cuda", heads, 2, length, size)
    found = step(module_of("block", "cuda"), batch, is_causal=is_causal, enable_gqa=True)
    assert_accurate("block", found, batch, is_causal=is_causal)


def exact_in_chunks(batch, is_causal, rows=2048):
    """Of one head in float64, with the scores of a few rows at a time."""
    q, k, v, d_o = (x[0, 0].double() for x in batch.values())
    leaves, outputs = [x.requires_grad_() for x in (q, k, v)], []
    for first in range(0, len(q), rows):
        s = q[first : first + rows] @ k.T * q.shape[1] ** -0.5
        if is_causal:
            s = s.masked_fill(torch.ones_like(s, dtype=torch.bool).triu(first + 1), -math.inf)
        (o := s.softmax(-1) @ v).backward(d_o[first : first + rows])
        outputs.append(o.detach())
    results = torch.cat(outputs), *(x.grad for x in leaves)
    return dict(zip(("o", "d_q", "d_k", "d_v"), results, strict=True))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("is_flat", [False, True], ids=["random", "flat"])
@pytest.mark.parametrize(
    ("device", "length"), [("cpu", 512), pytest.param("cuda", 2**16, marks=pytest.mark.gpu)]
)
def test_gradients_of_a_long_sequence(device, length, is_flat, is_causal):
    """Under flat attention with dO = 1, dV is a long sum of equal terms, and dK is 0."""
    batch = batch_of(device, shape=(1, 1, length, 128), q=0 if is_flat else 1)
    if is_flat:
        batch["d_o"].fill_(1)
    found = step(module_of("block", device), batch, is_causal=is_causal)
    for name, want in exact_in_chunks(batch, is_causal).items():
        # Under a causal mask, the first rows would hide what the long sums do.
        for rows in (slice(None), slice(length // 2, length // 2 + 256), slice(-256, None)):
            distance = (found[name][0, 0, rows] - want[rows]).norm()
            assert distance <= limit("block", name) * want[rows].norm(), (name, rows)
