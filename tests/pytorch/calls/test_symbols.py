"""Sizes, numbers and flags that `torch.compile` or `torch.export` has made symbols."""

import numpy as np
import pytest
import torch
from torch.export import Dim

from sdpa_graph import attention, merge_attention
from tests.pytorch.ops.test_torch_features import assert_same, ints, with_gradients
from tests.pytorch.support import DEVICES, randn
from tests.support.sweeps import slow


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch._dynamo.reset()


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


def traced(how, function, example, dynamic_shapes=None):
    """A program for all inputs: a guard that fails is an error, as the fixture below sees to."""
    if how in ("export", "strict"):
        shapes = dynamic_shapes and (dynamic_shapes,)
        program = torch.export.export(
            Module(function), (example,), dynamic_shapes=shapes, strict=how == "strict"
        ).module()
        return lambda *inputs: program(inputs)
    return torch.compile(function, backend=how, fullgraph=True, dynamic=bool(dynamic_shapes))


@pytest.fixture(autouse=True)
def _compile_once():
    with torch._dynamo.config.patch(
        error_on_recompile=True, capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        yield


def floats(*shape, device="cpu"):
    return randn(*shape, dtype=torch.float32, device=device)


def assert_follows_eager(program, function, inputs):
    found = []
    for run in (program, function):
        torch.manual_seed(1)
        found.append(with_gradients(run, *inputs))
    assert_same(*found)


def by_sizes(q, k, v, mask, sinks):
    queries, keys = q.shape[2], k.shape[2]
    return attention(
        q, k, v, mask, is_causal=queries > 6, enable_gqa=q.shape[1] != k.shape[1], sinks=sinks,
        mask_mod=lambda b, h, i, j: j != keys // 2,
        scale=queries**-0.5, softcap=keys, window=(keys // 2, queries - 2), deterministic=keys > 9,
    )  # fmt: skip


def dense(batch, heads, shared, queries, keys, features):
    q, k, v = (floats(batch, *x, features) for x in ((heads, queries), *[(shared, keys)] * 2))
    return q, k, v, floats(batch, 1, queries, keys), floats(heads)


@pytest.mark.parametrize("how", ["aot_eager", "export", "strict"])
def test_options_may_follow_the_sizes(how):
    b, h, g, s, t, d = map(Dim, "bhgstd")
    keys = {0: b, 1: g, 2: t, 3: d}
    axes = {0: b, 1: h, 2: s, 3: d}, keys, keys, {0: b, 2: s, 3: t}, {0: h}
    example = dense(3, 4, 2, 7, 11, 8)
    program = traced(how, by_sizes, example, axes)
    for inputs in (example, dense(2, 3, 3, 5, 6, 16)):
        assert_follows_eager(program, by_sizes, inputs)


@pytest.mark.parametrize("window", [None, (None, 2)])
def test_a_program_exported_from_a_prompt_takes_one_query(window):
    def layer(q, k):
        return attention(q, k, k, is_causal=q.shape[2] > 1, window=window)

    keys = floats(1, 2, 9, 8)
    program = traced("export", layer, (floats(1, 2, 5, 8), keys), ({2: Dim("s", min=1)}, None))
    for queries in (7, 1):
        assert_follows_eager(program, layer, (floats(1, 2, queries, 8), keys))


@pytest.mark.parametrize("keys", [2**31 - 2, 2**31 - 1, 2**70])
def test_a_window_may_be_of_any_size(keys):
    q, k = floats(1, 1, 9, 16), floats(1, 1, 20, 16)
    found = attention(q, k, k, window=(keys, keys), alignment="bottom_right")
    assert torch.equal(found, attention(q, k, k))


def packed(q, k, v, starts, longest=None):
    return attention(q, k, v, is_causal=True, cu_seqlens=starts, max_seqlen=longest)


def pack(*starts, tokens=None, device="cpu"):
    operands = (floats(tokens or starts[-1], 2, 16, device=device) for _ in "qkv")
    return *operands, ints(starts, device)


@pytest.mark.parametrize("how", ["export", "strict"])
def test_a_fixed_bound_suits_any_number_of_tokens(how):
    def layer(*inputs):
        return packed(*inputs, 20)

    axes = *[{0: Dim("tokens")}] * 3, {0: Dim("starts")}
    program = traced(how, layer, pack(0, 9, 20, 30), axes)
    for inputs in (pack(0, 7), pack(0, 20, 25, 31, 47)):
        assert_follows_eager(program, layer, inputs)


def unpadded(x, keep):
    lengths = keep.sum(1)
    lengths = lengths[lengths > 0]
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    tokens = x[keep]
    longest = keep.sum(1).max().item()
    return attention(
        tokens, tokens, tokens[..., :4], cu_seqlens=starts, max_seqlen=longest, seqlens_kv=lengths
    )


def cropped(x, keep):
    """Each use of a size reads it anew, so nothing says that they are equal."""

    def rows(x, axis=2):
        return x.narrow(axis, 0, keep[0].nonzero().shape[0])

    x = x.transpose(1, 2)
    mask = rows(rows(x[0, 0] @ x[0, 0].T, 0), 1)
    return attention(rows(x), rows(x), rows(x), mask)


def chosen(x, keep):
    x = x[keep[:, 0]].transpose(1, 2)
    lengths = keep.sum(1)[keep[:, 0]]
    return attention(x, x, x, sinks=x[:, :, 0, 0], seqlens_kv=lengths)


def paged(x, keep):
    table = torch.arange(3).expand(3, 3)[:, : keep[:, 0].nonzero().shape[0]]
    x, lengths = x.transpose(1, 2), keep.sum(1)
    return attention(
        x, x, x, page_table=table, seqlens_kv=lengths, max_seqlen_kv=lengths.max().item()
    )


def read_options(x, keep):
    x, count, share = x.transpose(1, 2), keep[0].sum().item(), keep[0].float().mean().item()
    return attention(
        x, x, x, dropout_p=share, is_causal=count > 4, scale=share, softcap=share * 9,
        window=(count, None),
    )  # fmt: skip


def documents(x, keep):
    x = x.transpose(1, 2)[:, :, keep[0]]
    ids = x[0, 0, :, 0] > 0
    return attention(
        x, x, x, mask_mod=lambda b, h, i, j: (ids[i] == ids[j]) & (j < ids.shape[0] + 1)
    )


def merged(x, keep):
    first, second = (x.transpose(1, 2)[:, :, rows] for rows in (keep[0], keep[0] * 1 > 0))
    parts = [attention(rows, first, first, return_lse=True) for rows in (first, 2 * second)]
    return merge_attention([o for o, _ in parts], [lse for _, lse in parts])[0]


def padded(*lengths):
    return floats(3, 6, 2, 8), torch.arange(6) < torch.tensor(lengths)[:, None]


@pytest.mark.parametrize("how", [slow("aot_eager"), "export"])
@pytest.mark.parametrize(
    "function", [unpadded, cropped, chosen, paged, read_options, documents, merged]
)
def test_sizes_and_options_may_be_read_from_tensors(function, how):
    program = traced(how, function, padded(3, 6, 2))
    for inputs in (padded(3, 6, 2), padded(5, 0, 1), padded(6, 1, 1), padded(1, 0, 0)):
        assert_follows_eager(program, function, inputs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_inductor_passes_symbols_to_the_op(device):
    def layer(q, k, v, starts):
        longest = starts.diff().max().item()
        return attention(
            q, k, v, is_causal=q.shape[0] > 40, scale=q.shape[0] ** -0.5, window=(longest // 2, 3),
            cu_seqlens=starts, max_seqlen=longest,
        )  # fmt: skip

    program = torch.compile(layer, fullgraph=True, dynamic=True)
    for starts in ((0, 9, 20, 30), (0, 5, 6, 30, 47)):
        assert_follows_eager(program, layer, pack(*starts, device=device))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, n: {"value": x[:, :, :n]}, "value has shape .* the 6 rows of key"),
        (lambda x, n: {"key": x[:n]}, "key has shape .* the batch size of query"),
        (lambda x, n: {"attn_mask": x[0, 0, :, :n]}, "attn_mask has shape"),
        (lambda x, n: {"sinks": x[0, 0, 0, :n]}, "sinks has shape"),
        (lambda x, n: {"seqlens_q": torch.full((n,), 4)}, "seqlens_q has shape"),
        (lambda x, n: {"window": (1 - n, 0)}, "window's left side is -1"),
        (lambda x, n: {"window": (0, 1 - n), "is_causal": n > 0}, "window's right side is -1"),
        (lambda x, n: {"mask_mod": lambda b, h, i, j: j.long() < n * 2**30}, "fit in int32"),
        (lambda x, n: {"dropout_p": n}, "dropout_p is 2.0"),
        (lambda x, n: {"softcap": n - 2}, "softcap is 0.0"),
    ],
)
def test_the_op_makes_the_checks_that_a_trace_could_not(mistake, message):
    def layer(x, number):
        return attention(**{"query": x, "key": x, "value": x, **mistake(x, number.sum().item())})

    program = torch.compile(layer, backend="eager", fullgraph=True)
    with pytest.raises(ValueError, match=message):
        program(floats(3, 4, 6, 8), torch.tensor([1, 1]))


def nested(*lengths):
    rows = [torch.randn(n, 2, 8) for n in lengths]
    return (torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2),)


def test_nested_tensors_of_any_lengths_compile_once():
    def layer(x):
        return attention(x, x, x, is_causal=True).values()

    program = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for inputs in (nested(3, 9, 5), nested(4, 17, 6, 7)):
        assert torch.equal(program(*inputs), layer(*inputs))


@pytest.mark.parametrize("how", ["eagerly", "aot_eager"])
def test_numpy_s_scalars_are_taken_as_python_s(how):
    plain = {
        "is_causal": True, "enable_gqa": False, "deterministic": True, "scale": 0.5, "softcap": 3,
        "window": (4, 0), "max_seqlen": 11, "dropout_p": 0.25,
    }  # fmt: skip
    given = {
        name: tuple(np.array(x)) if name == "window" else np.array(x)[()]
        for name, x in plain.items()
    }

    def layer(q, k, v, starts, options=given):
        return attention(q, k, v, cu_seqlens=starts, **options)

    program = layer if how == "eagerly" else traced(how, layer, None)
    for _ in range(2):
        assert_follows_eager(program, lambda *x: layer(*x, plain), pack(0, 9, 20, 30))
