"""Rows of huge scores, keys that nothing sees and odd gradients, in a ring and on DTensors."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.autograd.functional import jacobian
from torch.distributed.tensor import DTensor
from torch.nn.attention.flex_attention import BlockMask
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sdpa_graph as sg
from tests.pytorch.distributed import cases
from tests.pytorch.distributed.cases import arguments_of, integers, starts, summed, through
from tests.pytorch.distributed.test_dtensor import BY_HEAD, mesh_of, spread
from tests.pytorch.fp8.support import error, limit, module_of, state_of
from tests.pytorch.support import DEVICES, randn

LEAST = torch.finfo(torch.float32).min
CAUSAL, LOW = cases.CAUSAL, cases.LOW


def in_ring(arguments, recipe=None, backend="auto"):
    parallel, device = sg.ContextParallel(), arguments["query"].device
    attend = partial(parallel.attention, backend=backend)
    if recipe is not None:
        attend = module_of(recipe, device, context_parallel=parallel)
    found = cases.results(partial(through, parallel, attend), arguments)
    return found | ({} if recipe is None else {n: x.cpu() for n, x in state_of(attend).items()})


def with_lost_rows(filling, device="cpu", dtype=torch.float32):
    """The ranks hold unequal numbers of the keys that these rows weigh alike."""
    mask = torch.zeros(16, 16)
    mask[[0, 5, 15]] = filling
    mask[5, 11:], mask[15, :3] = -torch.inf, -torch.inf
    case = {"attn_mask": mask, "queries": 16, "batch": 1, "heads": 2}
    return arguments_of(case, dtype, device, features=32)


def on_rank(make, *settings):
    return in_ring(make(), *settings)


def eager(arguments):
    """fp32 attention in plain torch. Its own lse has lost what these tests are about."""

    def attend(query, key, value, attn_mask, **_):
        scores = query @ key.mT * query.shape[-1] ** -0.5 + attn_mask
        weights = scores.softmax(-1)
        shift = scores - scores.detach()
        through_weights = (weights.detach() * shift.nan_to_num(0)).sum(-1)
        return weights @ value, scores.detach().logsumexp(-1) + through_weights

    return cases.results(attend, arguments, torch.float32)


@pytest.mark.parametrize(
    ("size", "filling", "backend", "device"),
    [
        (4, LEAST, "auto", "cpu"),
        (4, -1e9, "auto", "cpu"),
        (2, LEAST, "interpreter", "cpu"),
        pytest.param(2, LEAST, "auto", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_rows_of_huge_scores(ranks, size, filling, backend, device):
    found = ranks(size).run(on_rank, partial(with_lost_rows, filling, device), None, backend)
    torch.testing.assert_close(summed(found), eager(with_lost_rows(filling)), rtol=1e-4, atol=1e-4)


def merged_over_two_rings():
    attend, query = sg.ContextParallel().attention, torch.zeros(1, 1, 4, 16)
    parts = []
    for keys, value in ((2, 0.0), (6, 1.0)):
        key = torch.zeros(1, 1, keys, 16)
        mask = torch.full((1, keys * dist.get_world_size()), LEAST)
        parts.append(attend(query, key, key + value, mask, return_lse=True))
    return sg.merge_attention(*zip(*parts, strict=True))[0]


@pytest.mark.parametrize("size", [1, 2])
def test_results_of_huge_scores_merge_by_their_keys(ranks, size):
    for out in ranks(size).run(merged_over_two_rings):
        torch.testing.assert_close(out, torch.full_like(out, 0.75))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", ["block", "current"])
def test_rows_of_huge_scores_in_fp8(ranks, device, recipe):
    make = partial(with_lost_rows, LEAST, dtype=torch.bfloat16)
    found, want = summed(ranks(2).run(on_rank, partial(make, device), recipe)), eager(make())
    for name, like in (("o", "o"), ("d_value", "d_v"), ("d_query", "d_q"), ("d_key", "d_k")):
        assert error(found[name], want[name].double()) < limit(recipe, like), name


# Each call, and the keys that lie outside every query's window.
UNSEEN = {
    "old": (LOW | {"queries": 8, "keys": 40, "window": (3, 0)}, (..., slice(29), slice(None))),
    "later": (CAUSAL | {"queries": 8, "keys": 40}, (..., slice(8, None), slice(None))),
    "by lengths": (
        LOW | {"window": (2, 0), "seqlens_q": integers(3, 40), "seqlens_kv": integers(30, 40)},
        (0, slice(None), slice(25)),
    ),
    "packed": (
        LOW | {"window": (1, 0), "cu_seqlens": starts(2, 0, 7), "cu_seqlens_kv": starts(9, 5, 8)},
        [*range(6), *range(9, 14)],
    ),
}


def with_unseen_keys(case, filling, dtype):
    options, unseen = UNSEEN[case]
    arguments = arguments_of(options | {"heads": 2}, dtype, features=32)
    for name in ("key", "value"):
        arguments[name].detach()[unseen] = filling
    return arguments


@pytest.mark.parametrize("recipe", [None, "block", "delayed"])
@pytest.mark.parametrize("case", UNSEEN)
def test_keys_that_no_query_sees_may_hold_nan(ranks, case, recipe):
    make = partial(with_unseen_keys, case, dtype=torch.bfloat16 if recipe else torch.float32)
    clean, dirty = (ranks(2).run(on_rank, partial(make, x), recipe) for x in (0, torch.nan))
    torch.testing.assert_close(dirty, clean, rtol=0, atol=0)
    if recipe is None:
        cases.assert_as_good(summed(dirty), make(0))


def with_odd_gradients(recipe):
    parallel = sg.ContextParallel()
    attend = module_of(recipe, context_parallel=parallel) if recipe else parallel.attention
    torch.manual_seed(dist.get_rank())
    x = torch.randn(1, 1, 2, 16, dtype=torch.bfloat16, requires_grad=True)

    attend(x, x, x).sgn().sum().backward()
    assert not x.grad.any()
    lazy = torch._efficientzerotensor(x.shape, dtype=x.dtype)
    assert not attend(x, x, lazy).any()
    assert torch.equal(attend(x, x, torch._neg_view(x)), attend(x, x, -x))

    def first_features(x):
        return attend(x, x, x)[..., :2]

    jacobians = (jacobian(first_features, x, vectorize=each) for each in (True, False))
    assert torch.equal(*jacobians)

    freed = x.detach().clone()
    if dist.get_rank() == 1:
        freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"rank 1 met ValueError: key .* has been freed"):
        attend(x, freed, x)


@pytest.mark.parametrize("recipe", [None, "block", "current"])
def test_tensors_with_no_memory_and_batched_gradients(ranks, recipe):
    ranks(2).run(with_odd_gradients, recipe)


def counted(attend, x):
    with FlopCounterMode(display=False) as counter:
        attend(x, x, x).sum().backward()
    return counter.get_total_flops()


def counted_in_ring(recipe):
    parallel = sg.ContextParallel()
    attend = module_of(recipe, context_parallel=parallel) if recipe else parallel.attention
    return counted(attend, randn(1, 2, 8, 16))


@pytest.mark.parametrize("recipe", [None, "block", "current"])
def test_the_ranks_count_the_flops_of_one_process(ranks, recipe):
    whole = counted(sg.attention, randn(1, 2, 16, 16))
    assert sum(ranks(2).run(counted_in_ring, recipe)) == whole > 0


def dropping_with_no_memory(budget):
    """V is the identity, so O shows the weights that were kept."""
    parallel = sg.ContextParallel()
    torch.manual_seed(0)
    q, v = randn(1, 1, 8, 16, dtype=torch.float32), torch.eye(16)[None, None].requires_grad_()

    def attend(q, v):
        return parallel.attention(q.sin(), q.cos(), parallel.shard(v, 2), dropout_p=0.5).square()

    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        squares = torch.compile(attend, backend="aot_eager_decomp_partition")(q, v)
        squares.sum().backward()
    return squares.detach().sqrt(), v.grad


def test_dropout_keeps_its_mask_under_a_memory_budget(ranks):
    outputs, terms = zip(*ranks(2).run(dropping_with_no_memory, 0), strict=True)
    torch.testing.assert_close(sum(terms), sum(o.mT @ (2 * o) for o in outputs))


def by_head(query, key, value, **options):
    """Whole tensors in and out, as from `through`."""
    mesh = mesh_of((2,))
    own = (x.chunk(2, 1)[dist.get_rank()] for x in (query, key, value))
    found = sg.attention(*(DTensor.from_local(x, mesh, [BY_HEAD]) for x in own), **options)
    return [x.full_tensor() for x in found]


def on_dtensors(make, backend="auto"):
    return cases.results(partial(by_head, return_lse=True, backend=backend), make())


def test_rows_of_huge_scores_on_dtensors(ranks):
    found = summed(ranks(2).run(on_dtensors, partial(with_lost_rows, LEAST)))
    torch.testing.assert_close(found, eager(with_lost_rows(LEAST)), rtol=1e-4, atol=1e-4)


def test_unseen_keys_may_hold_nan_on_dtensors(ranks):
    make = partial(with_unseen_keys, "old", dtype=torch.float32)
    cases.assert_as_good(summed(ranks(2).run(on_dtensors, partial(make, torch.nan))), make(0))


def odd_gradients_of_dtensors():
    torch.manual_seed(0)
    x = randn(1, 2, 2, 4, dtype=torch.float32)
    out, _ = by_head(x, x, x, return_lse=True)
    out.sgn().sum().backward()
    assert not x.grad.any()
    own = spread(x, mesh_of((2,)), [BY_HEAD])
    assert counted(sg.attention, own) == counted(sg.attention, x) / 2

    q = spread(torch.zeros(1, 2, 16, 16), mesh_of((2,)), [BY_HEAD])
    v = spread(torch.eye(16).repeat(1, 2, 1, 1).requires_grad_(), mesh_of((2,)), [BY_HEAD])
    torch.compiler.reset()
    attend = torch.compile(
        lambda q, v: checkpoint(sg.attention, q, q, v, dropout_p=0.5, use_reentrant=False),
        backend="aot_eager_decomp_partition",
        fullgraph=True,
    )
    out = attend(q, v).to_local()
    out.square().sum().backward()
    torch.testing.assert_close(v.grad.to_local(), out.mT @ (2 * out))


def test_lazy_gradients_flop_counts_and_compiled_dropout_on_dtensors(ranks):
    ranks(2).run(odd_gradients_of_dtensors)


def in_blocks(as_lists):
    """Each head sees other blocks of 8 by 8 scores, which only the lists know."""
    arguments = arguments_of({"queries": 16, "batch": 1, "heads": 2})
    columns = torch.tensor([[[[1, 0], [0, 1]], [[0, 1], [0, 1]]]], dtype=torch.int32)
    if as_lists:
        blocks = BlockMask.from_kv_blocks(torch.ones_like(columns[..., 0]), columns, BLOCK_SIZE=8)
        return arguments | {"mask_mod": blocks}
    return arguments | {"mask_mod": lambda b, h, i, j: j // 8 == columns[0, h, i // 8, 0]}


@pytest.mark.parametrize("run", [on_rank, on_dtensors], ids=["ring", "dtensors"])
def test_a_block_mask_is_of_the_whole_call(ranks, run):
    cases.assert_as_good(summed(ranks(2).run(run, partial(in_blocks, True))), in_blocks(False))
