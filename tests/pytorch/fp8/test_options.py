"""Each option of `attention` in FP8, with its gradients, against float64."""

import math
from functools import partial

import pytest
import torch

from tests.pytorch.fp8.support import (
    assert_accurate,
    assert_same,
    batch_of,
    error,
    limit,
    module_of,
    on_each_back_end,
    recipes,
    repeatable,
    state_of,
    step,
)
from tests.pytorch.support import (
    DEVICES,
    GPU,
    INTERPRETER,
    REFERENCE,
    on,
    plain_attention,
    randn,
    results_and_gradients,
)

BATCH, HEADS, QUERIES, KEYS, FEATURES = 2, 4, 70, 100, 64


def ints(numbers, device):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def wide(*shape, device):
    return randn(*shape, dtype=torch.float32, device=device)


def operands(device, rows=(BATCH, HEADS, QUERIES), key_rows=(BATCH, HEADS, KEYS), v_size=FEATURES):
    return {
        "query": randn(*rows, FEATURES, device=device),
        "key": randn(*key_rows, FEATURES, device=device),
        "value": randn(*key_rows, v_size, device=device),
    }


def packed(device, **options):
    return operands(device, (150, HEADS), (150, HEADS)) | options


OPTIONS = {
    "plain": lambda device: {},
    "causal": lambda device: {"is_causal": True, "scale": -0.1},
    "window": lambda device: {"window": (20, 5), "alignment": "bottom_right"},
    "gqa": lambda device: operands(device, key_rows=(BATCH, 2, KEYS)) | {"enable_gqa": True},
    "value_size": lambda device: operands(device, v_size=40),
    "softcap_bias": lambda device: {
        "softcap": 2.0,
        "attn_mask": wide(HEADS, QUERIES, KEYS, device=device),
    },
    "boolean_mask": lambda device: {"attn_mask": torch.rand(QUERIES, KEYS, device=device) < 0.5},
    # The limits are for a mean error, which takes many sinks to measure.
    "alibi_sinks": lambda device: (
        operands(device, (16, 8, 24), (16, 8, 40))
        | {"alibi": True, "sinks": wide(16, 8, device=device)}
    ),
    "lengths": lambda device: {
        "seqlens_q": ints([3, 70], device),
        "seqlens_kv": ints([90, 9], device),
    },
    "packed": lambda device: packed(
        device, cu_seqlens=ints([0, 60, 60, 141], device), max_seqlen=90, is_causal=True
    ),
    "mods": lambda device: {
        "score_mod": lambda score, b, h, i, j: score * 0.5 + (i - j) / 50,
        "mask_mod": lambda b, h, i, j: (i + j) % 3 != 0,
    },
    "deterministic": lambda device: {"deterministic": True, "is_causal": True},
}


def assert_matches_float64(recipe, module, arguments, uses_lse, steps=1):
    exact = results_and_gradients(plain_attention, arguments, uses_lse, torch.float64)
    for _ in range(steps):
        found = results_and_gradients(partial(module, return_lse=True), arguments, uses_lse)
        for name, want in exact.items():
            assert found[name].shape == want.shape
            assert torch.equal(found[name].isneginf(), want.isneginf())
            got, want = (x[~want.isneginf()] for x in (found[name], want))
            assert error(got, want) < limit(recipe, name.replace("value", "v")), name


@on(REFERENCE, GPU)
@recipes("block", "block_forward", "current", "delayed_e4m3", "current_forward")
@pytest.mark.parametrize("option", OPTIONS)
def test_option(backend, device, recipe, option):
    torch.manual_seed(0)
    arguments = operands(device) | OPTIONS[option](device)
    module = module_of(recipe, device, backend)
    steps = 1 if "block" in recipe else 2  # the second has a history
    assert_matches_float64(recipe, module, arguments, recipe != "current", steps)


@on(INTERPRETER)
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("block", {"is_causal": True}),
        ("current", {"is_causal": True}),
        ("delayed_e4m3", {"seqlens_q": ints([41], "cpu"), "seqlens_kv": ints([30], "cpu")}),
        ("delayed_forward", {}),
    ],
)
def test_generated_kernels(backend, device, recipe, options):
    module, batch = module_of(recipe, device, backend), batch_of(device, shape=(1, 2, 48, 32))
    for _ in range(2):
        assert_accurate(recipe, step(module, batch, **options), batch, **options)


@pytest.mark.gpu
@recipes()
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_long_sequence(recipe, is_causal):
    module, batch = module_of(recipe, "cuda"), batch_of("cuda", shape=(1, 2, 8192, 128))
    for _ in range(3):
        found = step(module, batch, is_causal=is_causal)
        assert_accurate(recipe, found, batch, is_causal=is_causal)


@pytest.mark.parametrize("device", DEVICES)
@recipes("block", "current", "delayed_forward")
def test_fp16_and_slices_of_one_buffer(device, recipe):
    fused = randn(2, 48, 3, 2, 64, dtype=torch.float16, device=device)
    batch = batch_of(device) | dict(zip("qkv", fused.permute(2, 0, 3, 1, 4), strict=True))
    found = step(module_of(recipe, device), batch)
    assert_accurate(recipe, found, batch)
    assert {x.dtype for x in found.values()} == {torch.float16}
    assert found["o"].transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("device", DEVICES)
@recipes("block", "current", "current_e4m3")
def test_a_steep_score_mod_and_its_captured_table(device, recipe):
    """The derivative, 4,096, takes dS far past any bound that the operands give."""
    torch.manual_seed(0)
    batch, table = batch_of(device, q=2**-12), wide(48, device=device)

    def gradients(attend, cast):
        own = cast(table).detach().requires_grad_()
        q, k, v = (cast(batch[name]).detach().requires_grad_() for name in "qkv")
        o = attend(q, k, v, score_mod=lambda s, b, h, i, j: s * 4096 + own[(i - j).abs()])
        return torch.autograd.grad(o, (q, k, own), cast(batch["d_o"]))

    module = module_of(recipe, device)
    exact = gradients(lambda *x, **mod: plain_attention(*x, **mod)[0], torch.Tensor.double)
    for _ in range(2):
        for got, want in zip(gradients(module, lambda x: x), exact, strict=True):
            assert error(got, want) < limit(recipe, "d_q")


@pytest.mark.parametrize("device", DEVICES)
@recipes("block", "block_forward", "current", "delayed_e4m3", "current_forward")
def test_dropout(device, recipe):
    module, batch = module_of(recipe, device), batch_of(device, shape=(2, 2, 64, 64))
    torch.manual_seed(0)
    identity = torch.eye(64, device=device).bfloat16().expand(2, 2, 64, 64)
    kept = module(batch["q"] * 0, batch["k"], identity, dropout_p=0.4) != 0
    assert 0.57 < kept.float().mean() < 0.63

    torch.manual_seed(0)
    found = step(module, batch, dropout_p=0.4)
    exact = step(
        lambda q, k, v: ((q @ k.mT / 8).softmax(-1) * kept / 0.6) @ v,
        {name: x.double() for name, x in batch.items()},
    )
    for name, want in exact.items():
        assert error(found[name], want) < limit(recipe, name), name


@pytest.mark.parametrize("device", DEVICES)
@recipes("block", "current", "current_e4m3", "delayed")
def test_a_loss_of_the_lse_alone(device, recipe):
    batch = batch_of(device)
    batch["d_o"] = batch["d_o"][..., 0] * 1e4
    module = module_of(recipe, device)
    found = step(lambda *operands: module(*operands, return_lse=True)[1], batch)
    exact = step(
        lambda q, k, v: plain_attention(q, k, v)[1] + 0 * v.sum(),
        {name: x.double() for name, x in batch.items()},
    )
    assert error(found["d_q"], exact["d_q"]) < limit(recipe, "d_q")
    assert not found["d_v"].any()


@pytest.mark.parametrize("device", DEVICES)
@recipes("block", "current", "current_forward")
def test_expanded_transposed_and_negated_views(device, recipe):
    dense = batch_of(device)
    views = {
        "q": dense["q"].mT.contiguous().mT,
        "k": dense["k"][:1, :1].expand_as(dense["k"]),
        "v": torch._neg_view(dense["v"]),
        "d_o": torch._neg_view(dense["d_o"][:, :, :1].expand_as(dense["q"])),
    }
    copies = {name: x.resolve_neg().contiguous() for name, x in views.items()}
    found = (step(module_of(recipe, device), x, deterministic=True) for x in (views, copies))
    assert_same(*found)


@pytest.mark.parametrize("device", DEVICES)
@recipes("block", "current")
def test_jagged_tensors_are_packed_ones(device, recipe):
    batch, starts = batch_of(device, shape=(48, 2, 64)), torch.tensor([0, 30, 48], device=device)
    module = repeatable(module_of(recipe, device))

    def jagged(*operands):
        nested = (torch.nested.nested_tensor_from_jagged(x, starts) for x in operands)
        return module(*(x.transpose(1, 2) for x in nested)).transpose(1, 2).values()

    assert_same(step(jagged, batch), step(module, batch, cu_seqlens=starts))


DEAD_ROWS = {
    "padded": lambda device: (
        {"seqlens_q": ints([20, 48], device), "seqlens_kv": ints([20, 48], device)},
        (2, 2, 48, 64),
        (0, slice(None), slice(20, None)),
    ),
    "packed": lambda device: (
        {"cu_seqlens": ints([3, 30, 40], device)},
        (48, 2, 64),
        [0, 1, 2, *range(40, 48)],
    ),
    "packed_with_gaps": lambda device: (
        {
            "cu_seqlens": ints([0, 30, 48], device),
            **dict.fromkeys(("seqlens_q", "seqlens_kv"), ints([25, 16], device)),
        },
        (48, 2, 64),
        [*range(25, 30), 46, 47],
    ),
}


@on_each_back_end("block", "delayed_e4m3")
@pytest.mark.parametrize("layout", DEAD_ROWS)
def test_dead_rows_reach_no_amax_and_no_result(backend, device, recipe, layout):
    options, shape, dead = DEAD_ROWS[layout](device)
    outcomes = []
    for filling in (0, math.nan):
        module, batch = module_of(recipe, device, backend), batch_of(device, shape=shape)
        for x in batch.values():
            x[dead] = filling
        for _ in range(1 if backend == "interpreter" or recipe == "block" else 3):
            found = step(module, batch, deterministic=True, **options)
        outcomes.append(found | state_of(module))
    assert_same(*outcomes)
    amaxes = [x.nan_to_num(0).abs().max().item() for x in batch.values()]
    assert module.amax_history[:4, 0].tolist() == ([0] * 4 if recipe == "block" else amaxes)


@pytest.mark.parametrize("device", DEVICES)
@recipes("block", "block_forward", "current", "delayed_e4m3", "current_forward")
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 8, 8), (2, 0, 8), (2, 8, 0)])
def test_empty_tensors(device, recipe, batch, queries, keys):
    tensors = batch_of(device, shape=(batch, 2, queries, 64))
    tensors |= {name: batch_of(device, shape=(batch, 2, keys, 64))[name] for name in "kv"}
    found = step(module_of(recipe, device), tensors)
    assert_same([*found.values()], [torch.zeros_like(tensors[name]) for name in "qqkv"])
