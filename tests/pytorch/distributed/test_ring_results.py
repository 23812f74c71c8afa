"""Context parallel gives what one process gives."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import sdpa_graph as sg
from tests.pytorch.distributed import cases
from tests.pytorch.distributed.cases import CASES, arguments_of, assert_as_good, summed, through
from tests.support.sweeps import slow

ON_KERNELS = ["grouped", "shifted lengths", "both mods", "packed causal", "packed with everything"]


def in_ring(case, settings=(), backend="auto", group=None):
    parallel = sg.ContextParallel(group)
    attend = partial(through, parallel, parallel.attention, backend=backend)
    return cases.results(attend, arguments_of(case, *settings))


def assert_ring_matches(processes, case, *settings, backend="auto"):
    found = summed(processes.run(in_ring, case, settings, backend))
    assert_as_good(found, arguments_of(case, *settings), backend)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("size", [2, slow(4)])
def test_results_and_gradients(ranks, size, case):
    assert_ring_matches(ranks(size), case)


@pytest.mark.parametrize(
    "case",
    [
        {"is_causal": True, "sinks": torch.tensor([0.5, -1.0], requires_grad=True)},
        {"is_causal": True, "cu_seqlens": cases.starts(9, 2), "window": (3, None), "alibi": True},
    ],
    ids=["dense", "packed"],
)
def test_on_the_generated_kernels(ranks, case):
    small = case | {"heads": 2, "key_heads": 1, "batch": 1}
    assert_ring_matches(ranks(2), small, torch.bfloat16, backend="interpreter")


@pytest.mark.parametrize("case", ["full", "grouped"])
def test_sixteen_bit_results_are_rounded_once(ranks, case):
    assert_ring_matches(ranks(4), case, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["full", "window", "bias", *ON_KERNELS])
def test_two_ranks_on_one_gpu(ranks, case):
    assert_ring_matches(ranks(2), case, torch.bfloat16, "cuda", 64)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"window": (700, None)}], ids=str)
def test_four_ranks_with_many_tiles(ranks, options):
    case = options | {"is_causal": True, "queries": 8 * 300, "batch": 1, "heads": 4, "key_heads": 2}
    assert_ring_matches(ranks(4), case, torch.bfloat16, "cuda", 128)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["grouped", "packed causal"])
def test_nccl_with_one_rank(ranks, case):
    assert_ring_matches(ranks(1, "nccl"), case, torch.bfloat16, "cuda", 64)


def passed_to_itself():
    sent = [torch.randn(3, 40, device="cuda").to(x) for x in (torch.float8_e4m3fn, torch.float32)]
    received = sg.ContextParallel()._ring.pass_on(sent).wait()
    return [[x.float().cpu() for x in tensors] for tensors in (sent, received)]


@pytest.mark.gpu
def test_nccl_carries_a_transfer(ranks):
    ((sent, received),) = ranks(1, "nccl").run(passed_to_itself)
    torch.testing.assert_close(received, sent, rtol=0, atol=0)


def in_mesh(shape, case):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("context", "data"))
    return in_ring(case, group=mesh["context"])


@pytest.mark.parametrize("case", ["causal", "window", "packed causal"])
def test_a_group_of_one(ranks, case):
    for found in ranks(2).run(in_mesh, (1, 2), case):
        assert_as_good(found, arguments_of(case))


def test_a_dimension_of_a_mesh(ranks):
    found = ranks(4).run(in_mesh, (2, 2), "grouped")
    for ring in (found[0::2], found[1::2]):
        assert_as_good(summed(ring), arguments_of("grouped"))


def in_last_three(case):
    group = dist.new_group([1, 2, 3])
    if dist.get_rank() > 0:
        return in_ring(case, group=group)
    with pytest.raises(ValueError, match="group does not include this process"):
        sg.ContextParallel(group)
    return None


def test_a_subgroup_of_three(ranks):
    case = {"is_causal": True, "queries": 6}
    assert_as_good(summed(ranks(4).run(in_last_three, case)[1:]), arguments_of(case))


def with_sharded_mask():
    parallel = sg.ContextParallel()

    def attend(*operands, attn_mask, **options):
        return parallel.attention(*operands, parallel.shard(attn_mask, -2), **options)

    return cases.results(partial(through, parallel, attend), arguments_of("bias"))


def test_a_mask_may_have_only_the_rank_s_own_rows(ranks):
    assert_as_good(summed(ranks(4).run(with_sharded_mask)), arguments_of("bias"))


def only(wanted):
    arguments = arguments_of("softcap and sinks")
    frozen = {"query", "key", "value", "sinks"} - {wanted}
    return arguments | {name: arguments[name].detach() for name in frozen}


def with_one_gradient(wanted):
    parallel = sg.ContextParallel()
    return cases.results(partial(through, parallel, parallel.attention), only(wanted))


@pytest.mark.parametrize("wanted", ["query", "key", "sinks"])
def test_one_gradient_alone(ranks, wanted):
    assert_as_good(summed(ranks(4).run(with_one_gradient, wanted)), only(wanted))


def with_nan_in_padding():
    parallel, arguments = sg.ContextParallel(), arguments_of("packed causal")
    ones = torch.ones(len(arguments["query"]), 1, 1)
    is_padding = parallel.shard(ones, 0, cu_seqlens=arguments["cu_seqlens"]) == 0

    def attend(*operands, **options):
        poisoned = (x.masked_fill(is_padding, torch.nan) for x in operands)
        o, lse = parallel.attention(*poisoned, **options)
        assert (o[is_padding.flatten()] == 0).all()
        return o, lse

    return cases.results(partial(through, parallel, attend), arguments)


def test_padding_may_hold_nan(ranks):
    assert_as_good(summed(ranks(2).run(with_nan_in_padding)), arguments_of("packed causal"))


def plain_and_wrapped(wrapper):
    parallel = sg.ContextParallel()
    arguments = arguments_of("grouped") | {"dropout_p": 0.25}

    def halved(*operands, **options):
        return parallel.attention(*(x.bfloat16() for x in operands), **options)

    def checkpointed(*operands, **options):
        attend = partial(halved, **options)
        return checkpoint(attend, *operands, use_reentrant=False)

    wrapped = {
        "autocast": torch.autocast("cpu", torch.bfloat16)(parallel.attention),
        "checkpoint": checkpointed,
        "compile": torch.compile(halved, backend="aot_eager"),
    }
    found = []
    for attend in (halved, wrapped[wrapper]):
        torch.manual_seed(5)
        found.append(cases.results(partial(through, parallel, attend), arguments))
    return found


@pytest.mark.parametrize("wrapper", ["autocast", "checkpoint", "compile"])
def test_it_repeats_bit_for_bit_under(ranks, wrapper):
    for plain, wrapped in ranks(2).run(plain_and_wrapped, wrapper):
        torch.testing.assert_close(wrapped, plain, rtol=0, atol=0)


def with_dropout(options):
    """V is the identity, so O shows the weights that were kept."""
    arguments = arguments_of({"queries": 64, "heads": 2, **options}, features=64)
    return arguments | {"value": torch.eye(64).expand(2, 2, 64, 64).requires_grad_()}


def dropping(options):
    parallel = sg.ContextParallel()
    attend = partial(through, parallel, parallel.attention, dropout_p=0.5)
    return cases.results(attend, with_dropout(options))


@pytest.mark.parametrize("options", [{}, {"alibi": True}], ids=["joined", "chunk by chunk"])
def test_dropout_repeats_in_backward_but_not_between_blocks(ranks, options):
    found = summed(ranks(4).run(dropping, options))
    kept = found["o"] != 0
    blocks = kept.view(4, 8, 8, 8, 8).permute(1, 3, 0, 2, 4).reshape(64, -1)
    assert len(blocks.unique(dim=0)) == 64
    assert abs(kept.float().mean() - 0.5) < 0.02

    def with_that_mask(value, **arguments):
        weights, lse = cases.plain_attention(value=value.detach(), **arguments)
        return (2 * weights * kept) @ value, lse

    exact = cases.results(with_that_mask, with_dropout(options), torch.float64)
    torch.testing.assert_close(found, exact, check_dtype=False, rtol=1e-5, atol=1e-5)
