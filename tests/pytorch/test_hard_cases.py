"""Inputs of the kinds that have broken other attention kernels, through `attention`."""

import math
from types import SimpleNamespace

import pytest
import torch

import sdpa_graph
from tests.pytorch.support import GPU, INTERPRETER, REFERENCE, assert_matches_float64, on, randn
from tests.support.checks import assert_within_twice_plain

everywhere = on(REFERENCE, INTERPRETER, GPU)
in_kernels = on(INTERPRETER, GPU)

FAR = 2**24  # a stride with which row 128 starts 2**31 elements in
MOST_POISONED_BYTES = 2**26


@pytest.fixture(autouse=True)
def _fresh_memory_holds_nan(monkeypatch):
    """So that a result that is never written, or workspace that is read first, shows."""

    def poisoning(allocate):
        def poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if tensor.nbytes <= MOST_POISONED_BYTES:
                tensor.untyped_storage().fill_(0xFF)
            return tensor

        return poisoned

    for name in ("empty", "empty_like", "empty_permuted", "empty_strided"):
        monkeypatch.setattr(torch, name, poisoning(getattr(torch, name)))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
    torch.manual_seed(0)


def qkv(device, queries, keys=None, *, batch=1, heads=(1, 1), d=64, dtype=torch.bfloat16):
    keys = queries if keys is None else keys
    sizes = (heads[0], queries), (heads[1], keys), (heads[1], keys)
    return [randn(batch, *size, d, dtype=dtype, device=device) for size in sizes]


def packed(device, queries, keys, *, heads=(1, 1), d=64, dtype=torch.bfloat16):
    """Operands with sequences of these lengths, and the options that say so."""
    operands = qkv(device, sum(queries), sum(keys), heads=heads, d=d, dtype=dtype)
    starts = [ints([0, *lengths], device).cumsum(0).int() for lengths in (queries, keys)]
    options = {"cu_seqlens": starts[0], "cu_seqlens_kv": starts[1], "enable_gqa": True}
    return [x[0].transpose(0, 1).contiguous() for x in operands], options


def ints(numbers, device):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def filled(like, rows):
    """One number for every row, or one for each."""
    numbers = torch.as_tensor(rows).to(like).reshape(-1, 1)
    return numbers.expand_as(like).clone().requires_grad_()


def run(backend, q, k, v, d_o=None, **options):
    """The results, and the gradients for `d_o` or else for ones."""
    operands = [x.detach().requires_grad_() for x in (q, k, v)]
    o, lse = sdpa_graph.attention(*operands, **options, return_lse=True, backend=backend)
    d_q, d_k, d_v = torch.autograd.grad(o, operands, torch.ones_like(o) if d_o is None else d_o)
    return SimpleNamespace(o=o.detach(), lse=lse.detach(), d_q=d_q, d_k=d_k, d_v=d_v)


def assert_rows(x, rows):
    """To within a rounding or two."""
    want = torch.as_tensor(rows, dtype=torch.float64, device=x.device).reshape(-1, 1)
    torch.testing.assert_close(x.double(), want.expand_as(x), rtol=2**-7, atol=0)


def assert_alike(got, want):
    """Another layout may take other kernels, which sum in another order."""
    for name, x in vars(want).items():
        error = (vars(got)[name].double() - x.double()).norm()
        assert error <= 2**-7 * x.double().norm(), name


def assert_as_formula(found, weigh, q, k, v, d_o):
    """`weigh` turns scores into weights."""

    def plain(dtype):
        query, key, value = leaves = [x.detach().to(dtype).requires_grad_() for x in (q, k, v)]
        o = weigh(query @ key.mT * q.shape[-1] ** -0.5).to(dtype) @ value
        return o, *torch.autograd.grad(o, leaves, d_o.to(dtype))

    names = "o", "d_q", "d_k", "d_v"
    for name, exact, rough in zip(names, plain(torch.float64), plain(q.dtype), strict=True):
        assert_within_twice_plain(name, vars(found)[name], exact, rough)


def assert_all_zero(*tensors):
    for x in tensors:
        assert (x == 0).all()


# Masked and empty rows


@everywhere
def test_masked_rows_and_keys_take_no_part(backend, device):
    mask = torch.zeros(8, 8, dtype=torch.bool, device=device)
    mask[:4, :4] = True
    found = assert_matches_float64(*qkv(device, 8, d=8), backend, attn_mask=mask)
    assert_all_zero(*(found[name][:, :, 4:] for name in ("o", "d_query", "d_key", "d_value")))
    assert found["lse"][..., 4:].isneginf().all()


@everywhere
def test_whole_tiles_of_minus_infinity_before_a_row_s_keys(backend, device):
    q, k, v = qkv(device, 600)
    band = torch.ones(600, 600, dtype=torch.bool, device=device).tril().triu(-9)
    bias = band.to(q.dtype).log().requires_grad_()
    assert_rows(run(backend, q, k, filled(v, 1), attn_mask=bias.detach()).o, 1)
    found = assert_matches_float64(q, k, v, backend, attn_mask=bias)
    assert_all_zero(found["d_attn_mask"][~band])


@everywhere
def test_the_most_negative_float_is_only_a_number(backend, device):
    q, k, v = qkv(device, 441)
    bias = torch.zeros(441, 441, device=device)
    bias[:, :128] = bias[392] = torch.finfo(torch.float32).min
    d_o = randn(*q.shape, device=device, requires_grad=False)
    found = run(backend, q, k, v, d_o, attn_mask=bias)
    assert all(x.isfinite().all() for x in vars(found).values())
    mean = v.double().mean(2)
    assert (found.o[:, :, 392] - mean).norm() < 2**-7 * mean.norm()

    d_o[:, :, 392] = 0  # as for a padding token
    found = run(backend, q, k, v, d_o, attn_mask=bias)
    assert_all_zero(found.d_k[:, :, :128], found.d_v[:, :, :128])
    assert_as_formula(found, lambda scores: (scores + bias).softmax(-1), q, k, v, d_o)


@everywhere
def test_a_boolean_mask_is_not_added_as_ones_and_zeros(backend, device):
    q, k, v = qkv(device, 1, 2)
    mask = torch.tensor([[True, False]], device=device)
    found = run(backend, filled(q, 0), k, filled(v, [1, 3]), attn_mask=mask)
    assert_rows(found.o, 1)
    assert_rows(found.d_v, [1, 0])


@everywhere
def test_masked_keys_lose_to_very_low_logits(backend, device):
    q, k, v = qkv(device, 88, 448, heads=(14, 2))
    options = {"is_causal": True, "alignment": "bottom_right", "enable_gqa": True}
    found = run(backend, filled(q, 5), filled(k, -5), filled(v, 1), **options)
    seen = torch.arange(361, 449, dtype=torch.float64)
    assert_rows(found.o, 1)
    torch.testing.assert_close(found.lse.cpu(), (seen.log() - 200).float().expand(1, 14, 88))
    assert_rows(found.d_v, [7 * (1 / seen)[seen > j].sum() for j in range(448)])


@everywhere
def test_more_queries_than_keys_from_the_bottom_right(backend, device):
    q, k, v = qkv(device, 5, 2)
    options = {"is_causal": True, "alignment": "bottom_right"}
    found = run(backend, filled(q, 0), k, filled(v, [1, 3]), **options)
    assert_rows(found.o, [0, 0, 0, 1, 2])
    assert_rows(found.d_v, [1.5, 0.5])
    assert found.lse[..., :3].isneginf().all()
    assert_all_zero(found.d_q[:, :, :3])


@everywhere
@pytest.mark.parametrize(
    ("alignment", "viewers"), [("top_left", [76, 34, 146]), ("bottom_right", [1, 1, 1])]
)
def test_a_single_key_gives_no_gradient_to_the_scores(backend, device, alignment, viewers):
    operands, options = packed(device, [76, 34, 146], [1, 1, 1], d=32, dtype=torch.float16)
    options |= {"is_causal": True, "alignment": alignment}
    found = run(backend, *(3 * x for x in operands), **options)
    assert_rows(found.d_v[:, 0], viewers)
    assert found.d_q.abs().max() < 1e-3
    assert found.d_k.abs().max() < 1e-3


# Zero lengths


@on(REFERENCE, GPU)
def test_no_keys_at_all(backend, device):
    for is_causal in (False, True):
        found = run(backend, *qkv(device, 4, 0), is_causal=is_causal)
        assert_all_zero(found.o, found.d_q)
        assert found.lse.isneginf().all()
        assert found.d_k.shape == found.d_v.shape == (1, 1, 0, 64)


@everywhere
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "d", "is_causal"),
    [
        pytest.param([0, 12, 8, 0], [25, 17, 8, 30], (4, 1), 256, False, id="first_and_last"),
        pytest.param([0, 5], [7, 5], (1, 1), 64, False, id="first"),
        pytest.param([0, 1, 0, 1], [0, 3, 0, 5], (9, 3), 64, True, id="keyless_too"),
    ],
)
def test_keys_of_a_sequence_without_queries_get_zeros(
    backend, device, queries, keys, heads, d, is_causal
):
    operands, options = packed(device, queries, keys, heads=heads, d=d)
    options |= {"is_causal": is_causal, "alignment": "bottom_right"}
    found = assert_matches_float64(*operands, backend, **options)
    is_unread = (ints(queries, device) == 0).repeat_interleave(ints(keys, device))
    assert_all_zero(found["d_key"][is_unread], found["d_value"][is_unread])


@everywhere
def test_the_lse_of_a_sequence_without_keys(backend, device):
    q, k, v = qkv(device, 1, 4, batch=2)
    found = run(backend, filled(q, 0), k, v, seqlens_kv=ints([0, 4], device))
    assert found.lse.flatten().tolist() == pytest.approx([-math.inf, math.log(4)])
    assert_all_zero(found.o[0], found.d_q[0], found.d_k[0], found.d_v[0])
    assert_rows(found.d_v[1], 0.25)


# Extreme logits


@everywhere
def test_low_logits_in_a_partly_filled_tile(backend, device):
    """One feature takes 120 from every logit, which changes nothing but the LSE."""
    for length in (64, 192) if backend == "interpreter" else (64, 192, 704):
        q, k, v = (x.detach() for x in qkv(device, length))
        q[..., 0], k[..., 0] = 30, -32
        mask = torch.ones(length, length, dtype=torch.bool, device=device)
        found = assert_matches_float64(
            *(x.requires_grad_() for x in (q, k, v)), backend, uses_lse=False, attn_mask=mask
        )
        # Plain attention rounds such logits so coarsely that it sets a weak limit.
        weights = (q.double() @ k.double().mT / 8).softmax(-1)
        exact = weights @ v.double()
        assert (found["o"] - exact).norm() < 2**-7 * exact.norm()
        assert_rows(run(backend, q, k, v, attn_mask=mask).d_v, weights.sum(2).flatten())


@everywhere
def test_one_huge_logit(backend, device):
    found = run(backend, *(filled(x, 133120) for x in qkv(device, 1)))
    assert (found.o == 133120).all()
    assert (found.d_v == 1).all()
    assert_all_zero(found.d_q, found.d_k)


@everywhere
def test_sharp_weights_still_sum_to_one(backend, device):
    queries = 8192 if device == "cuda" else 16
    q, k, v = qkv(device, queries, 8192 if backend != "interpreter" else 1024, d=128)
    found = run(backend, q, k * 64, filled(v, 1))
    assert_rows(found.o, 1)
    assert_rows(found.d_v.double().sum(2), queries)
    assert found.d_q.isfinite().all()
    assert found.d_k.isfinite().all()


# Garbage in unused memory


def with_nan_past(lengths, x):
    is_dead = torch.arange(x.shape[2], device=x.device) >= lengths[:, None]
    return x.masked_fill(is_dead[:, None, :, None], math.nan)


@everywhere
def test_a_cache_may_hold_nan_past_its_lengths(backend, device):
    q, k, v = qkv(device, 1, 128, batch=4, heads=(8, 8))
    lengths = ints([32, 64, 96, 48], device)
    k, v = (with_nan_past(lengths, x) for x in (k, v))
    assert_matches_float64(q, k, v, backend, seqlens_kv=lengths)


@everywhere
def test_padding_may_hold_nan_in_every_tensor(backend, device):
    lengths = ints([5, 70], device)
    q, k, v = (with_nan_past(lengths, x) for x in qkv(device, 70, batch=2))
    bias = with_nan_past(lengths, with_nan_past(lengths, randn(2, 1, 70, 70, device=device)).mT)
    options = {"seqlens_q": lengths, "seqlens_kv": lengths}
    assert_matches_float64(q, k, v, backend, uses_lse=False, attn_mask=bias, **options)
    d_o = with_nan_past(lengths, randn(*q.shape, device=device, requires_grad=False))
    found, clean = (run(backend, q, k, v, x, **options) for x in (d_o, d_o.nan_to_num()))
    del found.lse, clean.lse
    assert_alike(found, clean)


@everywhere
def test_a_pack_may_end_in_nan(backend, device):
    q, k, v = randn(3, 128, 1, 64, device=device).index_fill(
        1, ints([*range(8, 128)], device).long(), math.nan
    )
    found = assert_matches_float64(q, k, v, backend, cu_seqlens=ints([0, 3, 8], device))
    assert_all_zero(*(found[name][8:] for name in ("o", "d_query", "d_key", "d_value")))


@everywhere
def test_the_rest_of_a_page_and_the_other_pages_may_hold_nan(backend, device):
    q = randn(2, 4, 1, 64, device=device)
    k, v = (
        with_nan_past(ints([0, 16, 3, 0, 9], device), randn(5, 2, 16, 64, device=device))
        for _ in "kv"
    )
    options = {"page_table": ints([[1, 2], [4, 0]], device), "seqlens_kv": ints([19, 9], device)}
    assert_matches_float64(q, k, v, backend, enable_gqa=True, **options)


# Index width and launch limits. Most of each buffer is never touched, so a CPU gives it no memory.


def far_apart(*tensors):
    """Copies in one buffer of 4 GiB, whose last rows are past what 32 bits can index."""
    buffer = tensors[0].new_empty(130, FAR)
    views = [buffer[:, 256 * n :][:, : x.shape[-1]].view_as(x) for n, x in enumerate(tensors)]
    return [view.copy_(x.detach()) for view, x in zip(views, tensors, strict=True)]


@in_kernels
def test_rows_past_2_to_the_31(backend, device):
    tensors = *qkv(device, 130), randn(1, 1, 130, 64, device=device)
    assert_alike(run(backend, *far_apart(*tensors)), run(backend, *tensors))


@in_kernels
def test_a_bias_past_2_to_the_31(backend, device):
    (bias,) = far_apart(randn(130, 130, device=device))
    assert_matches_float64(*qkv(device, 130), backend, attn_mask=bias.requires_grad_())


@in_kernels
def test_a_sequence_that_starts_past_2_to_the_31(backend, device):
    operands, options = packed(device, [128, 2], [128, 2])
    far = (x.requires_grad_() for x in far_apart(*operands))
    assert_matches_float64(*far, backend, **options)


@in_kernels
def test_a_page_past_2_to_the_31(backend, device):
    cache = torch.empty(65537, 2, 16, 8, 128, dtype=torch.bfloat16, device=device)
    cache[0], cache[65536, 0], cache[65536, 1] = math.nan, 1, 0.75
    k, v = cache.transpose(2, 3).unbind(1)
    q = randn(1, 8, 1, 128, device=device)
    options = {"page_table": ints([[65536]], device), "seqlens_kv": ints([16], device)}
    o = sdpa_graph.attention(q, k, v, **options, backend=backend)
    assert_rows(o, 0.75)
    assert torch.autograd.grad(o.sum(), q)[0].abs().max() < 1e-3


@on(REFERENCE, GPU)
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_more_sequences_or_heads_than_a_grid_s_later_axes_take(backend, device, batch, heads):
    q, k, v, d_o = randn(4, batch, heads, 1, 16, device=device)
    found = run(backend, q, k, v, d_o)
    assert torch.equal(found.o, v)
    assert torch.equal(found.d_v, d_o)


# Strides, types, shapes and devices


@everywhere
def test_any_layout_of_the_incoming_gradient(backend, device):
    q, k, v = qkv(device, 17, batch=2, heads=(3, 3))
    expanded = q.new_ones(()).expand_as(q)
    o = sdpa_graph.attention(q, k, v, backend=backend)

    def gradients(d_o):
        return torch.autograd.grad(o, (q, k, v), d_o, retain_graph=True)

    for d_o in (expanded, randn(2, 17, 3, 64, device=device).transpose(1, 2)):
        for got, want in zip(gradients(d_o), gradients(d_o.contiguous()), strict=True):
            assert (got - want).norm() <= 2**-7 * want.norm()
    assert_rows(gradients(expanded)[2].double().sum(2), 17)


@everywhere
def test_a_pack_whose_tokens_all_lie_at_one_address(backend, device):
    """As do the gradients of `o.sum()` and `lse.sum()`, and of sums over the tokens."""
    (q, k, v), options = packed(device, [5, 9], [7, 3], heads=(2, 2))
    assert_matches_float64(q[:1].expand_as(q), k, v[:1].expand_as(v), backend, **options)
    results = sdpa_graph.attention(q, k, v, **options, return_lse=True, backend=backend)
    expanded = [torch.randn_like(x[0]).expand_as(x) for x in results]
    found = torch.autograd.grad(results, (q, k, v), expanded, retain_graph=True)
    want = torch.autograd.grad(results, (q, k, v), [x.contiguous() for x in expanded])
    torch.testing.assert_close(found, want)


@on(REFERENCE, GPU)
def test_a_wide_head_that_is_expanded_over_the_query_heads(backend, device):
    q, k, v = qkv(device, 33, heads=(8, 1), d=512)
    mask = torch.rand(33, 33).to(device) < 0.7
    assert_matches_float64(q, k.expand_as(q), v.expand_as(q), backend, attn_mask=mask)


@everywhere
def test_an_fp32_bias_beside_fp16_operands(backend, device):
    operands = qkv(device, 32, batch=2, heads=(4, 4), d=16, dtype=torch.float16)
    bias = torch.ones(32, 32, device=device).tril().log()
    assert_alike(run(backend, *operands, attn_mask=bias), run(backend, *operands, is_causal=True))


@everywhere
def test_the_lse_of_a_pack_by_token_and_by_head(backend, device):
    operands, options = packed(device, [5, 9], [5, 9], heads=(4, 4))
    by_token = assert_matches_float64(*operands, backend, **options)["lse"]
    heads_first = (x.transpose(0, 1)[None].contiguous() for x in operands)
    torch.testing.assert_close(run(backend, *heads_first, **options).lse, by_token.T[None])


@everywhere
@pytest.mark.parametrize("d", [40, 72, 80, 96])
def test_decoding_reads_nothing_past_a_row_s_features(backend, device, d):
    past = torch.arange(128, device=device) >= d
    operands = qkv(device, 1, 77, batch=2, heads=(8, 2), d=128)
    rows = (x.masked_fill(past, math.nan)[..., :d] for x in operands)
    assert_matches_float64(*rows, backend, enable_gqa=True)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu_than_the_current_one():
    operands = qkv("cuda:0", 70)
    with torch.cuda.device(0):
        want, found = run("auto", *operands), run("auto", *(x.to("cuda:1") for x in operands))
        assert torch.cuda.current_device() == 0
    assert_alike(SimpleNamespace(**{name: x.to("cuda:0") for name, x in vars(found).items()}), want)


# Dropout, windows, softcap, ALiBi and scales


@on(REFERENCE, GPU)
def test_each_head_drops_its_own_weights(backend, device):
    """On a GPU, the last head's scores come after 2**32 others."""
    operands = qkv(device, 4096 if device == "cuda" else 16, d=16)
    found = run(backend, *(x.expand(1, 257, -1, -1) for x in operands), dropout_p=0.5)
    for x in (found.o, found.d_v):
        assert len(x[0].flatten(1).float().unique(dim=0)) == 257


@everywhere
def test_backward_drops_what_forward_dropped(backend, device):
    q, k, v = qkv(device, 65, d=128)
    d_o, options = (
        randn(*q.shape, device=device, requires_grad=False),
        {"is_causal": True, "dropout_p": 0.3},
    )
    visible = torch.ones(65, 65, dtype=torch.bool, device=device).tril()
    torch.manual_seed(1)
    kept = run(backend, q, k, torch.eye(65, 128).to(v)[None, None], **options).o[..., :65] != 0
    assert not (kept & ~visible).any()
    assert 0.65 < kept.sum() / visible.sum() < 0.75

    def weigh(scores):
        return scores.masked_fill(~visible, -math.inf).softmax(-1) * kept / 0.7

    torch.manual_seed(1)
    assert_as_formula(run(backend, q, k, v, d_o, **options), weigh, q, k, v, d_o)


@everywhere
def test_a_window_counts_the_keys_beside_the_diagonal(backend, device):
    q, k, v = qkv(device, 8)
    for is_causal, window in ((True, (2, None)), (False, (2, 0))):
        found = run(
            backend, filled(q, 0), k, filled(v, range(8)), None, is_causal=is_causal, window=window
        )
        assert_rows(found.o, [0, 0.5, 1, 2, 3, 4, 5, 6])
        assert_rows(found.d_v, [11 / 6, 7 / 6, 1, 1, 1, 1, 2 / 3, 1 / 3])


@everywhere
def test_a_bias_is_added_after_the_cap(backend, device):
    q, k, v = qkv(device, 1, 2)
    bias = torch.tensor([[0.0, 4.0]], device=device)
    found = run(backend, filled(q, 0), k, filled(v, [0, 1]), attn_mask=bias, softcap=1.0)
    assert_rows(found.o, 0.982)
    assert_rows(found.d_v, [0.018, 0.982])


@everywhere
def test_alibi_s_slopes_for_heads_that_are_no_power_of_two(backend, device):
    """The second query gives the first key the weight 1 / (1 + exp(slope))."""
    q, k, v = qkv(device, 2, heads=(6, 6), dtype=torch.float32)
    found = run(backend, filled(q, 0), k, filled(v, [1, 0]), alibi=True, is_causal=True)
    for weights in (found.o[0, :, 1, 0], 1 - found.d_v[0, :, 1, 0]):
        exponents = (1 / weights.double() - 1).log().log2()
        assert exponents.tolist() == pytest.approx([-2, -4, -6, -8, -1, -3], abs=1e-3)


@everywhere
def test_a_scale_of_zero_and_a_negative_one(backend, device):
    q, k, v = qkv(device, 130)
    found = run(backend, q, k, filled(v, range(130)), is_causal=True, scale=0.0)
    assert_rows(found.o, [i / 2 for i in range(130)])
    assert_all_zero(found.d_q, found.d_k)
    for scale in (-0.125, -4.0):
        assert_matches_float64(q, k, v, backend, is_causal=True, scale=scale)


@everywhere
def test_a_sink_counts_once_however_the_keys_are_split(backend, device):
    """One query leaves most of a GPU idle, so longer keys are split into more parts."""
    sink = torch.full((1,), 5.0, device=device, requires_grad=True)
    options = {"sinks": sink, "alibi": True, "window": (500, 0), "alignment": "bottom_right"}
    for keys in (50, 600, 2000):
        q, k, v = qkv(device, 1, keys)
        o, lse = sdpa_graph.attention(
            filled(q, 0), k, filled(v, 1), **options, return_lse=True, backend=backend
        )
        mass = sum(math.exp(-distance / 256) for distance in range(min(keys, 501)))
        share = mass / (mass + math.exp(5))
        assert_rows(o, share)
        assert lse.item() == pytest.approx(math.log(mass + math.exp(5)), abs=1e-4)
        assert_rows(torch.autograd.grad(o.sum(), sink)[0][None], -64 * share * (1 - share))


# One call after another


@everywhere
def test_another_layout_or_type_is_not_taken_for_the_last(backend, device):
    for dtype in (torch.bfloat16, torch.float16):
        q, k, v = qkv(device, 40, heads=(2, 2), dtype=dtype)
        assert_matches_float64(q, k, v, backend)
        assert_matches_float64(q, *torch.stack([k, v], 3).unbind(3), backend)


@everywhere
def test_one_sequence_with_a_stride_of_zero_and_then_two(backend, device):
    operands = qkv(device, 40, batch=2, heads=(2, 2))
    alone = (x.as_strided((1, *x.shape[1:]), (0, *x.stride()[1:])) for x in operands)
    assert_matches_float64(*alone, backend)
    assert_matches_float64(*operands, backend)
    assert_matches_float64(*(x[:1].expand_as(x) for x in operands), backend)
    assert_matches_float64(*operands, backend)
