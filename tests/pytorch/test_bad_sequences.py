"""Lengths, starts and page ids that are wrong, and keys that no window reaches."""

import math
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sdpa_graph import attention
from sdpa_graph.backends import mailbox
from sdpa_graph.pytorch.ops import requirements
from sdpa_graph.pytorch.ops.requirements import require
from tests.pytorch.support import (
    DEVICES,
    GPU,
    INTERPRETER,
    REFERENCE,
    assert_matches_float64,
    on,
    randn,
    results_and_gradients,
)
from tests.support.reports import outcome
from tests.support.sweeps import slow

everywhere = on(REFERENCE, INTERPRETER, GPU)

STARTS = [0, 30, 40]
PACKED = {
    "past the end": (
        {"cu_seqlens": [0, 30, 70]},
        "cu_seqlens' runs past the last token, at sequence 1",
    ),
    "one past the end": ({"cu_seqlens": [0, 41]}, "cu_seqlens' runs past"),
    "negative": ({"cu_seqlens": [-8, 10, 40]}, "cu_seqlens' has a negative start"),
    "decreasing": ({"cu_seqlens": [0, 30, 10, 40]}, "cu_seqlens' decreases, at sequence 1"),
    "wrapping": ({"cu_seqlens": [0, 10, 2**32 + 40]}, "cu_seqlens' runs past"),
    "keys": ({"cu_seqlens": STARTS, "cu_seqlens_kv": [0, 30, 99]}, "cu_seqlens_kv' runs past"),
    "bound": ({"cu_seqlens": STARTS, "max_seqlen": 29}, "more queries than max_seqlen allows"),
    "bound of 0": ({"cu_seqlens": STARTS, "max_seqlen": 0}, "max_seqlen is 0"),
    "key bound": ({"cu_seqlens": STARTS, "max_seqlen_kv": 9}, "more keys than max_seqlen_kv"),
    "key bound of 0": ({"cu_seqlens": STARTS, "max_seqlen_kv": 0}, "max_seqlen_kv is 0"),
    "overrun": (
        {"cu_seqlens": STARTS, "seqlens_kv": [31, 5]},
        "seqlens_kv' has a length that runs",
    ),
    "decreasing, with lengths": (
        {"cu_seqlens": [0, 30, 10, 40], "seqlens_q": [30, 0, 30], "seqlens_kv": [30, 0, 30]},
        "cu_seqlens' decreases",
    ),
}
TABLE = [[0, 1, 2, 3], [3, -1, 99, -1]]
# The second sequence is sound in each.
PAGED = {
    "page": ({"page_table": [[0, 1, 99, 3], TABLE[1]]}, "page_table' puts a live key"),
    "negative page": ({"page_table": [[-1, 1, 2, 3], TABLE[1]]}, "does not exist, at sequence 0"),
    "wrapping page": ({"page_table": [[0, 2**32, 2, 3], TABLE[1]]}, "page_table"),
    "length": ({"seqlens_kv": [99, 5]}, "seqlens_kv' gives more keys than the page table holds"),
    "negative length": ({"seqlens_kv": [-1, 5]}, "seqlens_kv' has a negative length"),
    "bound": ({"max_seqlen_kv": 10}, "max_seqlen_kv"),
}
PADDED = {
    "keys": ({"seqlens_kv": [99, 5]}, "seqlens_kv' gives more keys than tensor 'key' has rows for"),
    "queries": ({"seqlens_q": [71, 5]}, "seqlens_q' gives more queries"),
    "wrapping": ({"seqlens_kv": [2**32 + 3, 5]}, "seqlens_kv"),
    "negative": ({"seqlens_q": [-3, 5]}, "seqlens_q' has a negative length"),
}


def cases(table):
    return pytest.mark.parametrize(("options", "message"), table.values(), ids=table)


def placed(options, device):
    return {
        name: torch.tensor(x, device=device) if isinstance(x, list) else x
        for name, x in options.items()
    }


def operands(device, query_shape, key_shape=None):
    shapes = query_shape, *[key_shape or query_shape] * 2
    names = "query", "key", "value"
    return {name: randn(*shape, device=device) for name, shape in zip(names, shapes, strict=True)}


def refused(arguments, message, backend):
    """On a GPU, the results and gradients that came before the report."""
    arguments |= {"backend": backend, "return_lse": True}
    results, reported = outcome(lambda: results_and_gradients(attention, arguments))
    assert re.search(message, reported or "")
    assert (results is not None) == arguments["query"].is_cuda
    return results or {}


@everywhere
@cases(PACKED)
def test_bad_starts_are_named_and_spoil_every_token(backend, device, options, message):
    arguments = operands(device, (40, 2, 64)) | placed(options, device)
    for name, x in refused(arguments, message, backend).items():
        assert x.isnan().all(), name


@everywhere
@cases(PAGED)
@pytest.mark.parametrize("queries", [1, 70])
def test_bad_pages_are_named_and_spoil_their_sequence(backend, device, options, message, queries):
    given = {"page_table": TABLE, "seqlens_kv": [12, 5]} | options
    arguments = operands(device, (2, 2, queries, 64), (4, 2, 5, 64)) | placed(given, device)
    for name, x in refused(arguments, message, backend).items():
        if name in ("o", "lse", "d_query"):
            assert x[0].isnan().all(), name
            assert not x[1].isnan().any(), name


@everywhere
@cases(PADDED)
def test_bad_lengths_are_named_and_spoil_their_sequence(backend, device, options, message):
    arguments = operands(device, (2, 2, 70, 64)) | placed(options, device)
    for name, x in refused(arguments, message, backend).items():
        assert x[0].isnan().all(), name
        assert not x[1].isnan().any(), name


@on(INTERPRETER, GPU)
@pytest.mark.parametrize(
    ("entry", "keys", "queries"),
    [
        *((entry, 1024, 1) for entry in (0, 341, 1023)),
        *((entry, keys, 65) for entry, keys in ((200, 256), (700, 1024), (1024, 1100))),
        slow(5199, 5200, 65),
    ],
)
def test_a_bad_page_is_found_wherever_it_is(backend, device, entry, keys, queries):
    table = torch.arange(keys, device=device)[None].clone()
    table[0, entry] = keys
    arguments = operands(device, (1, 1, queries, 64), (keys, 1, 1, 64))
    arguments |= {"page_table": table, "seqlens_kv": torch.tensor([keys], device=device)}
    results = refused(arguments, "page_table", backend)
    assert all(results[name].isnan().all() for name in {"o", "lse"} & results.keys())


@everywhere
def test_lengths_of_an_empty_operand_must_be_zero(backend, device):
    arguments = operands(device, (2, 2, 3, 64), (2, 2, 0, 64))
    results = refused(arguments | placed({"seqlens_kv": [0, 2]}, device), "has no rows", backend)
    assert all(x.isnan().all() for x in results.values())


@everywhere
def test_pages_of_keys_that_are_not_live_may_be_anything(backend, device):
    arguments = operands(device, (2, 2, 1, 64), (4, 2, 5, 64)) | {"window": (4, 0)}
    freed = placed({"page_table": [[-1, 99, 2, 3], TABLE[1]], "seqlens_kv": [15, 5]}, device)
    kept = freed | placed({"page_table": [[0, 1, 2, 3], [3, 0, 0, 0]]}, device)
    results = (attention(**arguments, **x, backend=backend) for x in (freed, kept))
    assert torch.equal(*results)


@everywhere
def test_tokens_in_no_sequence_get_zeros(backend, device):
    starts = torch.tensor([3, 10, 10, 35], device=device)
    arguments = operands(device, (40, 2, 64))
    results = assert_matches_float64(**arguments, backend=backend, cu_seqlens=starts)
    assert results["lse"][:3].isneginf().all()
    assert not results["d_key"][35:].any()


@everywhere
def test_keys_before_the_window_may_hold_nan(backend, device):
    query = torch.zeros(1, 1, 1, 16, device=device)
    key, value = torch.arange(100.0, device=device).view(100, 1).repeat(2, 1, 1, 1, 16)
    key[:, :, :90] = value[:, :, :90] = math.nan
    o = attention(query, key, value, window=(3, 0), alignment="bottom_right", backend=backend)
    assert (o == 97.5).all()


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        if function is torch.ops.sdpa_graph.attention.default:
            with self:
                return function.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_the_reference_needs_no_bound_to_hold_few_scores():
    tokens, starts = torch.randn(24 * 32, 1, 16), torch.arange(25) * 32
    with LargestTensor() as largest:
        attention(tokens, tokens, tokens, cu_seqlens=starts)
    assert largest.elements == 24 * 32 * 32


@pytest.mark.parametrize("device", DEVICES)
def test_a_requirement_gives_one_or_a_report(device):
    holds = torch.tensor([True, False], device=device)
    assert outcome(lambda: require(holds[:1], "unsound")) == (1.0, None)
    factor, message = outcome(lambda: require(holds, "unsound"))
    assert message.endswith("unsound")
    assert factor is None or factor.isnan()


def test_the_kernel_of_a_requirement_does_the_same():
    def run(holds):
        tensors = {"holds": torch.tensor(holds), "factor": torch.zeros(())}
        requirements._CHECK("unsound", tensors, backend="interpreter")
        return tensors["factor"]

    assert run(True) == 1
    with pytest.raises(ValueError, match=r"unsound$"):
        run(False)


@pytest.mark.gpu
def test_the_next_call_raises_once():
    arguments = operands("cuda", (40, 2, 64))
    good, bad = (torch.tensor(x, device="cuda") for x in (STARTS, [0, 30, 70]))
    expected = attention(**arguments, cu_seqlens=good)
    assert attention(**arguments, cu_seqlens=bad).isnan().all()
    with pytest.raises(ValueError, match=r"an earlier call .* 'cu_seqlens' runs past"):
        attention(**arguments, cu_seqlens=good)
    assert torch.equal(attention(**arguments, cu_seqlens=good), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cu_seqlens", "page_table"])
def test_a_replay_of_a_cuda_graph_is_checked(name):
    if name == "cu_seqlens":
        arguments = operands("cuda", (40, 2, 64)) | placed({name: STARTS}, "cuda")
    else:
        arguments = operands("cuda", (2, 2, 1, 64), (4, 2, 5, 64))
        arguments |= placed({name: TABLE, "seqlens_kv": [12, 5]}, "cuda")
    graph, entry = torch.cuda.CUDAGraph(), arguments[name].view(-1)[1]
    with torch.no_grad(), torch.cuda.graph(graph):
        o = attention(**arguments)
    for shift in (100, -100):
        entry += shift
        graph.replay()
        assert o[0].isnan().all() == (shift > 0)
        assert (name in (outcome(mailbox.raise_pending)[1] or "")) == (shift > 0)


@on(INTERPRETER, GPU)
@pytest.mark.parametrize("wanted", ["query", "value"])
def test_a_backward_for_one_operand_is_checked_too(backend, device, wanted):
    arguments = operands(device, (2, 2, 3, 64), (4, 2, 5, 64))
    arguments = {name: x.requires_grad_(name == wanted) for name, x in arguments.items()}
    arguments |= placed({"page_table": TABLE, "seqlens_kv": [12, 5]}, device)
    assert_matches_float64(**arguments, backend=backend, uses_lse=False)
    o = attention(**arguments, backend=backend)
    arguments["page_table"].data[0, 0] = 4
    assert "page_table" in outcome(o.sum().backward)[1]


@pytest.mark.gpu
def test_thousands_of_sequences_share_one_verdict():
    arguments, starts = operands("cuda", (6000, 1, 64)), torch.arange(3001, device="cuda") * 2
    dense = {name: x.view(3000, 2, 1, 64).transpose(1, 2) for name, x in arguments.items()}
    o = attention(**arguments, cu_seqlens=starts, max_seqlen=2)
    torch.testing.assert_close(o.view(3000, 2, 1, 64).transpose(1, 2), attention(**dense))
    starts[2900] = 5797
    results = refused(arguments | {"cu_seqlens": starts, "max_seqlen": 9}, "sequence 2899", "auto")
    assert results["o"].isnan().all()


@on(INTERPRETER, GPU)
def test_more_sequences_than_one_program_checks(backend, device):
    """All but three are empty, and those lie in different programs' shares."""
    lengths = torch.zeros(1100, dtype=torch.int32)
    lengths[[3, 70, 1090]] = torch.tensor([5, 9, 6], dtype=torch.int32)
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(device)
    q = randn(20, 1, 16, device=device, requires_grad=False)
    found = attention(q, q, q, cu_seqlens=starts, max_seqlen=9, backend=backend)
    alone = [attention(*[x.transpose(0, 1)] * 3).transpose(0, 1) for x in q.split([5, 9, 6])]
    torch.testing.assert_close(found, torch.cat(alone), atol=0.02, rtol=0.02)
