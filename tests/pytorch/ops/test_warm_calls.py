"""A call that has been seen skips its checks, and must never be mistaken for another."""

import pytest
import torch

from sdpa_graph import attention
from sdpa_graph.pytorch.ops import warm_calls
from sdpa_graph.pytorch.runtime import cache
from tests.pytorch.fake_gpu import STREAM
from tests.pytorch.support import GPU, INTERPRETER, REFERENCE, assert_matches_float64, on, randn


@on(REFERENCE, INTERPRETER, GPU)
def test_a_warm_call_reads_its_own_tensors(backend, device, checks):
    for seed in range(3):
        torch.manual_seed(seed)
        q, k, v = randn(3, 2, 70, 2, 64, device=device).transpose(2, 3)
        lengths = torch.tensor([70 - seed, 9 * seed], device=device)
        sinks = randn(2, device=device, requires_grad=False)
        assert_matches_float64(q, k, v, backend, is_causal=True, sinks=sinks, seqlens_kv=lengths)
    assert len(checks) == 1


def test_a_warm_call_sees_what_a_mod_captures_now(checks):
    def call(offset, factor):
        table = randn(9, dtype=torch.float32, requires_grad=False)
        assert_matches_float64(
            *(randn(1, 2, 9, 8) for _ in "qkv"),
            score_mod=lambda score, b, h, i, j: score * factor + table[j],
            mask_mod=lambda b, h, i, j: j <= i + offset,
        )

    for offset, factor in [(2, 0.5), (2, 0.5), (3, 0.5), (3, -2.0), (2, 0.5)]:
        call(offset, factor)
    assert len(checks) == 3


def test_a_warm_call_draws_its_seed_as_a_first_call_does(checks):
    operands, results = [randn(1, 2, 9, 8) for _ in "qkv"], []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(attention(*operands, dropout_p=0.5))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[1], results[2])
    assert len(checks) == 1


def test_a_tensor_given_twice_does_not_stand_for_two(checks):
    q, k, v = (randn(1, 2, 5, 8) for _ in "qkv")
    attention(q, q, q, backend="auto", return_lse=True)
    assert_matches_float64(q, k, v)
    assert len(checks) == 1


def shifted(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)


CHANGES = {
    "dtype": lambda *qkv: attention(*(x.half() for x in qkv)),
    "strides": lambda q, k, v: attention(q, k.transpose(1, 2).contiguous().transpose(1, 2), v),
    "alignment": lambda q, k, v: attention(q, k, shifted(v)),
    "negation": lambda q, k, v: attention(q, k, torch._neg_view(v)),
    "dropping_all": lambda *qkv: attention(*qkv, dropout_p=1.0),
    "scale": lambda *qkv: attention(*qkv, scale=2.0),
    "listed_window": lambda *qkv: attention(*qkv, window=[1, 1]),
    "autocast": torch.autocast("cpu")(attention),
    "copied_features": lambda q, k, v: attention(q.mT.contiguous().mT, k, v),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_is_checked_anew(change, checks):
    operands = [randn(1, 2, 5, 8, dtype=torch.float32) for _ in "qkv"]
    wanted = CHANGES[change](*operands)
    warm_calls.LAUNCHES.clear()
    attention(*operands)
    assert torch.equal(CHANGES[change](*operands), wanted)
    assert len(checks) == 3
    assert torch.equal(CHANGES[change](*operands), wanted)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("is_causal", True, 1),
        ("enable_gqa", False, 0),
        ("deterministic", False, 0.0),
        ("alibi", True, 1),
        ("scale", 1.0, True),
        ("dropout_p", 0.0, False),
        ("window", (1, 0), (1.0, 0)),
        ("window", (1, 0), (1, False)),
    ],
)
def test_a_warm_call_refuses_a_value_that_only_equals_a_good_one(name, good, bad):
    operands = [randn(1, 2, 5, 8) for _ in "qkv"]
    attention(*operands, **{name: good})
    with pytest.raises(TypeError, match=name):
        attention(*operands, **{name: bad})


def packed(device, **options):
    starts = torch.tensor([0, torch.randint(1, 8, ()), 9], device=device)  # 2 tokens are left over
    return randn(3, 11, 2, 16, device=device), {"cu_seqlens": starts} | {
        name: starts.flip(0).neg() + 9 for name in options
    }


# The operands and options of a call, and whether it needs only views of them.
FORMS = {
    "packed": (packed, True),
    "packed_apart": (lambda device: packed(device, cu_seqlens_kv=True), True),
    "three_axes": (lambda device: (randn(3, 2, 9, 16, device=device), {}), True),
    "five_axes": (lambda device: (randn(3, 2, 3, 2, 9, 16, device=device), {}), True),
    "flat_mask": (
        lambda device: (
            randn(3, 1, 2, 9, 16, device=device),
            {"attn_mask": randn(9, 9, device=device), "dropout_p": 0.3},
        ),
        True,
    ),
    "merged_by_copy": (
        lambda device: (randn(3, 2, 3, 2, 9, 16, device=device).transpose(1, 2), {}),
        False,
    ),
    "cast": (lambda device: (randn(3, 1, 2, 9, 16, device=device, dtype=torch.float32), {}), False),
}


@on(REFERENCE, GPU)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_warm_call_of_any_form_gives_what_a_first_call_does(
    backend, device, form, needs_grad, checks
):
    def results(operands, options):
        torch.manual_seed(0)
        with torch.set_grad_enabled(needs_grad), torch.autocast(device, torch.bfloat16):
            found = attention(
                *operands, **options, return_lse=True, deterministic=True, backend=backend
            )
        if needs_grad:
            found += torch.autograd.grad(found[0].square().sum(), operands)
        return found

    if backend == "reference" and form.startswith("packed"):
        backend = "interpreter"  # the reference reads the lengths anew at each call
    draw, needs_only_views = FORMS[form]
    earlier, later = draw(device), draw(device)
    wanted = results(*later)
    warm_calls.LAUNCHES.clear()
    results(*earlier)
    assert len(warm_calls.LAUNCHES) == 1
    found = results(*later)
    assert len(checks) == 2
    (warm,) = warm_calls.LAUNCHES.values()
    assert (warm.pick is not None) == (needs_only_views and not needs_grad)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_stride=True)


def test_a_call_with_gradients_is_not_mistaken_for_one_without(checks):
    operands = [randn(1, 2, 5, 8) for _ in "qkv"]
    for _ in ("first", "warm"):
        with torch.no_grad():
            assert not attention(*operands).requires_grad
        assert attention(*operands).requires_grad
        assert not attention(*(x.detach() for x in operands)).requires_grad
    assert len(checks) == 2


def test_a_value_is_known_by_its_argument_however_it_is_passed(checks):
    q, k, v = (randn(1, 2, 5, 8, dtype=torch.float32, requires_grad=False) for _ in "qkv")
    first, second = torch.rand(2), torch.rand(2)
    both = attention(q, k, v, sinks=first, alibi=second)
    for _ in ("first", "warm"):
        assert torch.equal(attention(q, k, v, alibi=second, sinks=first), both)
        assert torch.equal(attention(value=v, alibi=second, query=q, key=k, sinks=first), both)
        assert not torch.equal(attention(q, k, v, alibi=first, sinks=second), both)
        assert not torch.equal(attention(q, k, v, scale=2.0), attention(q, k, v, softcap=2.0))
    assert len(checks) == 4


def test_a_list_that_changes_is_read_again(checks):
    operands, window = [randn(1, 2, 5, 8) for _ in "qkv"], [1, 0]
    attention(*operands, window=window)
    window[0] = 3
    assert torch.equal(attention(*operands, window=window), attention(*operands, window=(3, 0)))
    assert len(checks) == 2


def test_the_oldest_calls_are_forgotten(checks, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_LAUNCHES", 2)
    for length in (3, 4, 5, 4, 3):
        attention(*randn(3, 1, 1, length, 8))
    assert [x[0]["query"].shape[2] for x in checks] == [3, 4, 5, 3]


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_on_a_gpu_each_call_launches_once_on_its_own_tensors(form, needs_grad, fake_gpu):
    fake_gpu.plug_in()
    draw, needs_only_views = FORMS[form]
    for count, (operands, options) in enumerate([draw("cpu") for _ in range(3)], 1):
        with torch.set_grad_enabled(needs_grad), torch.autocast("cpu", torch.bfloat16):
            results = attention(*operands, **options, return_lse=True)
        assert len(fake_gpu.launched) == count
        addresses, stream = fake_gpu.launched[-1]
        given = [*operands, *options.values()] if needs_only_views else []
        wanted = {x.data_ptr() for x in (*given, *results) if isinstance(x, torch.Tensor)}
        assert wanted <= set(addresses.values())
        assert stream == STREAM


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_forward_that_compiles_has_its_backward_compile_beside_it(needs_grad, fake_gpu):
    fake_gpu.plug_in()
    operands = [randn(2, 2, 200, 64) for _ in "qkv"]
    with torch.set_grad_enabled(needs_grad):
        attention(*operands)
    assert len(fake_gpu.threads) == 1 + needs_grad
    o = attention(*operands)
    assert len(fake_gpu.threads) == 2
    fake_gpu.compiled.clear()
    o.backward(torch.ones_like(o))
    assert fake_gpu.compiled == []
