"""Attention on DTensors gives what it gives on whole tensors, and sends nothing."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import sdpa_graph as sg
from tests.pytorch.distributed import cases
from tests.pytorch.distributed.cases import CASES, arguments_of, floats, integers
from tests.support.sweeps import slow

R, BY_BATCH, BY_HEAD = Replicate(), Shard(0), Shard(1)
OPERANDS = ("query", "key", "value")


@cache
def mesh_of(shape, device="cpu"):
    return init_device_mesh(device, shape)


def spread(tensor, mesh, placements):
    whole = tensor.detach()
    shards = distribute_tensor(whole, mesh, placements, src_data_rank=None)
    return shards.requires_grad_(tensor.requires_grad)


def alike(*placements, **others):
    return dict.fromkeys(OPERANDS, placements) | others


def attend(**arguments):
    return cases.with_table(sg.attention, **arguments, return_lse=True)


def on_mesh(shape, placements, case, compiler=None, settings=()):
    """Whole results and gradients, and their placements. Other arguments stay plain tensors."""
    arguments = arguments_of(case, *settings)
    mesh = mesh_of(shape, arguments["query"].device.type)
    arguments |= {name: spread(arguments[name], mesh, x) for name, x in placements.items()}
    leaves = {name: x for name, x in arguments.items() if getattr(x, "requires_grad", False)}
    torch.compiler.reset()
    function = torch.compile(attend, fullgraph=True, backend=compiler) if compiler else attend

    outputs = function(**arguments)
    generator = torch.Generator().manual_seed(1)
    incoming = [torch.randn(x.shape, generator=generator).bfloat16() for x in outputs]
    incoming = [
        spread(d.to(x.device, x.dtype), mesh, x.placements)
        for d, x in zip(incoming, outputs, strict=True)
    ]
    gradients = torch.autograd.grad(outputs, [*leaves.values()], incoming)
    if not compiler:
        with CommDebugMode() as traffic:
            torch.autograd.grad(function(**arguments), [*leaves.values()], incoming)
        assert traffic.get_total_counts() == 0

    found = dict(
        zip(("o", "lse", *(f"d_{n}" for n in leaves)), (*outputs, *gradients), strict=True)
    )
    terms = [R if x == R else Partial() for x in found["o"].placements]
    found = {
        name: x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, terms)
        for name, x in found.items()
    }
    wholes = {name: x.full_tensor().detach().cpu() for name, x in found.items()}
    return wholes, {name: x.placements for name, x in found.items()}


def assert_matches(ranks, shape, placements, case, compiler=None, settings=(), backend="gloo"):
    size = torch.Size(shape).numel()
    processes = ranks(size) if backend == "gloo" else ranks(size, backend)
    by_rank = processes.run(on_mesh, shape, placements, case, compiler, settings)
    cases.assert_as_good(by_rank[0][0], arguments_of(case, *settings))
    torch.testing.assert_close([x for x, _ in by_rank], [by_rank[0][0]] * size, rtol=0, atol=0)
    return by_rank[0][1]


def paged():
    table = torch.tensor([[1, 0], [0, 1]], dtype=torch.int32)
    return {"page_table": table, "seqlens_kv": integers(61, 7), "queries": 3, "keys": 40}


@pytest.mark.parametrize(
    "case", ["shifted lengths", "slopes", "bias", "bias of keys", "mask_mod", "both mods"]
)
@pytest.mark.parametrize(
    ("shape", "placements"),
    [((4,), alike(BY_HEAD)), ((2, 2), alike(BY_BATCH, BY_HEAD))],
    ids=["6 heads on 4 ranks", "batch and heads"],
)
def test_plain_tensors_are_whole_and_indices_global(ranks, shape, placements, case):
    found = assert_matches(ranks, shape, placements, case)
    assert {found[name] for name in ("o", "lse", "d_query", "d_key")} == {placements["query"]}


@pytest.mark.parametrize(
    ("shape", "placements", "case"),
    [
        ((2,), alike(R), "softcap and sinks"),
        ((4,), alike(BY_BATCH), "shifted lengths"),
        ((2, 2), alike(BY_HEAD, BY_HEAD), "alibi"),
        ((2, 2), alike(R, BY_BATCH), {"batch": 3, "mask_mod": cases.prefix_or_causal}),
        ((2,), alike(BY_HEAD), "grouped"),
        ((2,), alike(BY_HEAD), {"heads": 5, "key_heads": 5, "alibi": True}),
        ((4,), alike(BY_HEAD), {"heads": 6, "key_heads": 3}),
        ((2,), {"key": [BY_HEAD], "value": [BY_HEAD]}, "grouped"),
        ((2,), alike(R, query=[BY_HEAD]), "packed with everything"),
        ((2,), alike(BY_BATCH, key=[R], value=[R], page_table=[BY_BATCH]), paged()),
        ((2,), alike(BY_HEAD), paged()),
        ((2,), alike(BY_HEAD), "packed with a bound in a tensor"),
    ],
)
def test_other_layouts(ranks, shape, placements, case):
    assert_matches(ranks, shape, placements, case)


@pytest.mark.parametrize("key_heads", [1, 2, 3])
@pytest.mark.parametrize("size", [2, 4])
def test_replicated_keys_serve_sharded_queries(ranks, size, key_heads):
    placements = alike(R, query=[BY_HEAD])
    found = assert_matches(ranks, (size,), placements, {"key_heads": key_heads})
    assert found["d_key"] == found["d_value"] == (Partial(),)


def everything():
    torch.manual_seed(2)
    return CASES["shifted lengths"]() | {
        "key_heads": 2,
        "sinks": floats(6),
        "attn_mask": floats(2, 1, 40, 40),
        "table": floats(6, 7),
        "mask_mod": cases.prefix_or_causal,
    }


EVERYTHING = alike(
    BY_BATCH,
    BY_HEAD,
    sinks=[R, Shard(0)],
    attn_mask=[BY_BATCH, R],
    table=[R, R],
    seqlens_q=[BY_BATCH, R],
    seqlens_kv=[R, R],
)


@pytest.mark.parametrize("compiler", [None, slow("aot_eager")])
def test_every_tensor_may_be_a_dtensor(ranks, compiler):
    found = assert_matches(ranks, (2, 2), EVERYTHING, everything(), compiler)
    assert found["d_sinks"] == (Partial(), Shard(0))
    assert found["d_attn_mask"] == (BY_BATCH, Partial())
    assert found["d_table"] == (Partial(), Partial())


def test_numpy_s_true_gives_the_slopes_of_all_the_heads(ranks):
    (found, _), _ = ranks(2).run(on_mesh, (2,), alike(BY_HEAD), {"alibi": np.True_})
    cases.assert_as_good(found, arguments_of({"alibi": True}))


def test_uneven_shards_compile(ranks):
    case = {"heads": 9, "key_heads": 3, "alibi": True}
    assert_matches(ranks, (2,), alike(R, query=[BY_HEAD]), case, "aot_eager")


@pytest.mark.gpu
@pytest.mark.parametrize("compiler", [None, "inductor"])
def test_on_a_gpu(ranks, compiler):
    settings = torch.bfloat16, "cuda", 64
    assert_matches(ranks, (1,), alike(BY_HEAD), "alibi", compiler, settings, "nccl")


def heads_last():
    torch.manual_seed(0)
    whole = torch.randn(2, 10, 4, 8)
    x = spread(whole, mesh_of((2,)), [Shard(2)]).transpose(1, 2)
    out = sg.attention(x, x, x).transpose(1, 2).view(2, 10, 32)
    x = whole.transpose(1, 2)
    return out.full_tensor(), sg.attention(x, x, x).transpose(1, 2).view(2, 10, 32)


def test_the_output_can_be_viewed_as_a_projection_takes_it(ranks):
    torch.testing.assert_close(*ranks(2).run(heads_last)[0])


def dropout_masks(compiler):
    torch.manual_seed(0)
    rows = spread(torch.eye(32).expand(1, 2, 32, 32), mesh_of((2, 2)), [R, BY_HEAD])
    function = partial(sg.attention, dropout_p=0.5)
    if compiler:
        function = torch.compile(function, fullgraph=True, backend=compiler)
    return function(rows, rows, rows).to_local() != 0


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_dropout_differs_between_shards_and_agrees_between_replicas(ranks, compiler):
    first, second, first_again, second_again = ranks(4).run(dropout_masks, compiler)
    assert torch.equal(first, first_again)
    assert torch.equal(second, second_again)
    assert 0.4 < (first == second).float().mean() < 0.6


def refusal(placements, case, message):
    arguments, mesh = arguments_of(case), mesh_of((2,))
    for name, (placement,) in placements.items():
        whole = spread(arguments[name], mesh, [R if placement.is_partial() else placement])
        is_term = placement.is_partial()
        arguments[name] = (
            DTensor.from_local(whole.to_local(), mesh, [placement]) if is_term else whole
        )
    with pytest.raises(ValueError, match=message):
        attend(**arguments)


@pytest.mark.parametrize(
    ("placements", "case", "message"),
    [
        (alike(Shard(2)), {}, r"query has the placement Shard\(dim=2\).*ContextParallel"),
        (alike(BY_HEAD, value=[Shard(3)]), {}, r"value has the placement Shard\(dim=3\)"),
        (alike(BY_HEAD, key=[Partial()]), {}, "key has the placement Partial"),
        (alike(BY_HEAD, key=[BY_BATCH]), {}, "key is sharded by batch over other dimensions"),
        (alike(BY_HEAD), {"key_heads": 3}, "3 heads of key .* replicate key"),
        (alike(BY_HEAD), {"key_heads": 1}, "1 heads of key .* replicate key"),
        (alike(BY_BATCH), "packed", r"query has the placement Shard\(dim=0\)"),
        (alike(BY_HEAD), {"sinks": torch.zeros(3)}, r"sinks has shape \(3,\), but must be \(6,\)"),
        (alike(BY_HEAD), {"seqlens_kv": integers(99, 3)}, "seqlens_kv"),
        (alike(BY_HEAD, table=[Shard(0)]), "score_mod", "a mod reads has the placement"),
    ],
)
def test_every_rank_refuses(ranks, placements, case, message):
    ranks(2).run(refusal, placements, case, message)


def on_two_meshes():
    x = torch.zeros(2, 2, 4, 8)
    query, key = spread(x, mesh_of((2,)), [R]), spread(x, mesh_of((1, 2)), [R, R])
    with pytest.raises(ValueError, match="key is on DeviceMesh"):
        sg.attention(query, key, key)


def test_the_operands_share_a_mesh(ranks):
    ranks(2).run(on_two_meshes)
