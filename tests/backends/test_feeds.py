"""Paged and listed keys in the Hopper forward kernel. Memory that is not live holds NaN."""

import math

import pytest
import torch

from sdpa_graph import attention, cudnnGraphNotSupportedError, diagonal_alignment
from sdpa_graph.backends.triton.compiler import compile_plan
from sdpa_graph.explain import explain
from tests.backends.test_hopper_code import innermost_matmul_loops
from tests.support.cases import BF16, E4M3, E5M2, FP16, rig_of
from tests.support.machine_code import assembler_log, instructions
from tests.support.rig import Rig
from tests.support.runners import FASTEST, FASTEST_MODELLED, HOPPER, MODELLED, cases_on, on
from tests.support.sweeps import slow
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant, add_backward, add_forward

CHUNK = Variant(
    BF16,
    b=3,
    heads=(2, 1, 1),
    s_q=90,
    s_kv=330,
    d=128,
    lengths=((90, 0, 33), (329, 50, 7)),
    causal=True,
    bottom_right=True,
    layout="bshd",
    sm_count=2,
)
PREFILL = Variant(
    BF16,
    b=4,
    heads=(8, 2, 2),
    s_q=700,
    s_kv=6000,
    d=128,
    lengths=((700, 1, 513, 129), (6000, 3001, 513, 4096)),
    causal=True,
    bottom_right=True,
    layout="bshd",
)


def kinds(case):
    feeds = rig_of(add_forward, case).plan.stages[-1].spec.feeds
    return feeds.s.columns.source.kind, feeds.operand.source.kind


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("dense", "dense")),
        ({"pages": (16, 256)}, ("paged", "paged")),
        ({"pages": (48, 0)}, ("paged", "dense")),
        ({"pages": (8, 24)}, ("paged", "paged")),
        ({"pages": (1, 100)}, ("listed", "listed")),
        ({"pages": (16, 16), "dtype": E4M3}, ("paged", "staged")),
        # One copy may not have dead rows at both ends, and a band has only 8.
        ({"pages": (16, 64), "left": 40, "d": 64}, ("paged", "listed")),
        ({"pages": (16, 64), "left": 40}, ("paged", "paged")),
    ],
    ids=str,
)
def test_pages_take_tma_if_they_hold_whole_boxes(options, expected):
    assert kinds(PREFILL.but(**options)) == expected


SHORT = {"s_kv": 800, "lengths": ((700,) * 4, (800,) * 4)}


@pytest.mark.parametrize(
    ("size", "options", "producers", "k_slots"),
    [
        (0, {}, 1, 2),
        (16, {}, 4, 3),
        (32, {}, 2, 3),
        (256, {}, 2, 3),
        (16, {"dtype": E4M3}, 2, 3),
        (64, {"dtype": E4M3}, 1, 3),
        # These loops leave less of the instruction cache.
        (16, {"alibi": "built_in"}, 2, 3),
        (16, {"d": 64}, 2, 4),
        (16, SHORT, 2, 3),
        (32, SHORT, 1, 2),
        (16, SHORT | {"dtype": E4M3}, 1, 4),
    ],
    ids=str,
)
def test_small_pages_get_more_producers_and_slots(size, options, producers, k_slots):
    case = PREFILL.but(pages=(size, size), **options)
    spec = rig_of(add_forward, case).plan.stages[-1].spec
    assert (spec.roles.producers, spec.feeds.s.columns.depth) == (producers, k_slots)


@pytest.mark.parametrize(
    ("size", "d", "elements"),
    [(16, 128, 16 * 128), (48, 256, 16 * 128), (16, 96, 16 * 64), (256, 128, 128 * 64)],
)
def test_one_copy_takes_both_strips_of_a_small_page_if_the_head_fills_them(size, d, elements):
    spec = rig_of(add_forward, PREFILL.but(pages=(size, size), d=d)).plan.stages[-1].spec
    for feed in (spec.feeds.s.columns, spec.feeds.operand):
        assert math.prod(feed.source.whole_map.box) == elements


@pytest.mark.parametrize("s_kv", [800, 6000])
@pytest.mark.parametrize("d", [64, 128, 192, 256])
@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_listed_keys_take_the_tile_of_dense_ones(dtype, d, s_kv):
    case = PREFILL.but(dtype=dtype, d=d, s_kv=s_kv, lengths=((700,) * 4, (s_kv,) * 4))
    dense, listed = (rig_of(add_forward, x).plan for x in (case, case.but(pages=(1, 1))))
    assert listed.family == dense.family
    if dense.family == "hopper":
        assert listed.stages[-1].spec.keys == dense.stages[-1].spec.keys


PAGE_SIZES = [CHUNK.but(pages=pages) for pages in [(1, 16), (16, 7), (48, 128), (256, 24)]]
HEADS = [
    CHUNK.but(pages=(32, 2), d=64, dtype=FP16, layout="bhsd"),
    CHUNK.but(pages=(3, 16), d=72, d_v=40),
    CHUNK.but(pages=(16, 5), d=192, d_v=256),
    CHUNK.but(pages=(4, 64), d=256, d_v=192),
    CHUNK.but(pages=(16, 32), d=256, dtype=FP16, layout="bhsd"),
    CHUNK.but(pages=(16, 16), d=96),
]
FP8 = [
    CHUNK.but(pages=(16, 16), dtype=E4M3),
    CHUNK.but(pages=(1, 1), dtype=E5M2, d=64, per_head=True),
    CHUNK.but(pages=(64, 6), dtype=E4M3, d=64, has_totals=True),
    CHUNK.but(pages=(2, 32), dtype=E4M3, d=256, left=70),
    CHUNK.but(pages=(8, 8), dtype=E4M3, d=64),
    CHUNK.but(pages=(1, 1), dtype=E4M3),
]
OPTIONS = [
    CHUNK.but(pages=(16, 1), left=20, sink=True),
    CHUNK.but(pages=(8, 24), left=9),
    CHUNK.but(pages=(64, 32), left=11, s_q=5, lengths=((5, 0, 1), (300, 50, 30))),
    CHUNK.but(pages=(48, 256), left=130, alibi="built_in"),
    CHUNK.but(pages=(1, 16), ragged="packed", prefix_sums=True, score_mod="softcap"),
    CHUNK.but(pages=(16, 1), mask="document", dropout="random"),
    CHUNK.but(pages=(1, 32), bias="hij", s_kv=336, causal=False),
    CHUNK.but(pages=(16, 4), mask="blocks", score_mod="relative"),
    CHUNK.but(pages=(16, 1), lengths=None, causal=False, b=1),
    CHUNK.but(pages=(8, 16), s_q=3, lengths=((3, 0, 2), (329, 50, 7)), splits=3),
    CHUNK.but(pages=(512, 512), b=1, lengths=((90,), (200,))),
]
LARGE = [
    *(PREFILL.but(pages=(size, size)) for size in (1, 16, 24, 64, 100, 256)),
    *(PREFILL.but(pages=(size, size), d=64) for size in (1, 8, 16)),
    *(PREFILL.but(pages=(size, size), dtype=E4M3) for size in (1, 8, 16, 64)),
    PREFILL.but(pages=(1, 1), dtype=E4M3, d=256),
    PREFILL.but(pages=(16, 16), d=256),
    PREFILL.but(pages=(16, 16), left=1000),
]


@cases_on(([MODELLED, HOPPER], [*PAGE_SIZES, *HEADS, *FP8, *OPTIONS]), ([HOPPER], LARGE))
def test_paged_forward(runner, case):
    VariantTrial(case, runner, is_strict=True).forward()


@on(MODELLED, HOPPER)
def test_a_window_narrower_than_a_tile_is_copied_row_by_row(runner):
    case = CHUNK.but(left=9, ragged="gaps")
    assert kinds(case) == ("listed", "listed")
    VariantTrial(case, runner, is_strict=True).forward()


@on(FASTEST_MODELLED, FASTEST)
def test_a_pass_for_dq_reads_pages_too(runner):
    case = CHUNK.but(pages=(16, 1), deterministic=True)
    (dq,) = (x for x in rig_of(add_backward, case).plan.stages if x.name == "bwd_dq")
    assert dq.spec.feeds.dp.columns.source.kind == "listed"
    VariantTrial(case, runner, is_strict=True).backward()


@on(MODELLED, HOPPER)
def test_keys_that_a_graph_gathers_by_itself_are_listed(runner):
    rig, generator = Rig(runner), torch.Generator().manual_seed(0)
    q, pool = rig.input("q", (1, 1, 70, 64), BF16), rig.input("pool", (500, 64), BF16)
    chosen = rig.input("chosen", (1, 1, 150), torch.int32)
    d = rig.graph.gen_index(rig.input("like", (1, 1, 1, 64)), 3)
    keys = pool[rig.graph.reshape(chosen).set_dim((1, 1, 150, 1)), d]
    rig.output("O", rig.graph.sdpa(q, keys, keys, generate_stats=False)[0], (1, 1, 70, 64))
    assert rig.plan.stages[-1].spec.feeds.s.columns.source.kind == "listed"

    values = {
        "q": torch.randn(1, 1, 70, 64, generator=generator).to(BF16).double() / 8,
        "pool": torch.randn(500, 64, generator=generator).to(BF16).double(),
        "chosen": torch.randint(500, (1, 1, 150), generator=generator),
        "like": torch.zeros(1, 1, 1, 64),
    }
    rows = values["pool"][values["chosen"]]
    exact = (values["q"] @ rows.mT).softmax(-1) @ rows
    torch.testing.assert_close(rig.run(values)["O"].cpu(), exact, rtol=0, atol=4e-3)


@on(MODELLED, HOPPER)
@pytest.mark.parametrize(
    "live", [lambda j, n: j < n, lambda j, n: n < 0], ids=["from a row on", "all"]
)
@pytest.mark.parametrize("is_paged", [False, True])
def test_values_that_the_graph_zeroes_are_zero_where_a_window_begins(runner, live, is_paged):
    rig, shape = Rig(runner), (25, 1, 16, 64) if is_paged else (1, 1, 400, 64)
    graph, q = rig.graph, rig.input("q", (1, 1, 70, 64), BF16)
    k, v = (rig.input(name, shape, BF16) for name in "kv")
    count, queries, keys = (rig.input(x, dtype=torch.int32) for x in ("count", "queries", "keys"))
    table = rig.input("table", (1, 1, 25, 1), torch.int32) if is_paged else None
    is_live = live(graph.gen_index(v, 2), count)
    o, _ = graph.sdpa(
        q,
        k,
        graph.binary_select(v, graph.tensor_scalar(0.0), is_live).set_data_type(BF16),
        generate_stats=False,
        diagonal_alignment=diagonal_alignment.BOTTOM_RIGHT,
        diagonal_band_left_bound=200,
        diagonal_band_right_bound=0,
        use_padding_mask=True,
        seq_len_q=queries,
        seq_len_kv=keys,
        paged_attention_k_table=table,
        paged_attention_v_table=table,
    )
    rig.output("O", o, (1, 1, 70, 64))

    number, last = 9 if is_paged else 150, torch.arange(330, 400)[:, None]
    values = {"q": 0.0, "k": 0.0, "v": 1.0, "count": number, "queries": 70, "keys": 400}
    values |= {"table": torch.arange(25).view(1, 1, 25, 1)} if is_paged else {}
    rows = (last - torch.arange(200)) % shape[2]
    exact = (torch.ones(70, 200) * live(rows, number)).mean(1, keepdim=True).double()
    found = rig.run(values)["O"][0, 0].cpu()
    torch.testing.assert_close(found, exact.expand(70, 64), rtol=0, atol=4e-3)


@pytest.mark.parametrize("has_totals", [False, True])
def test_a_table_far_larger_than_its_fp8_cache_takes_no_workspace_or_grid_to_match(has_totals):
    rig, case = Rig(), PREFILL.but(dtype=E4M3, pages=(16, 16), s_kv=2**20, has_totals=has_totals)
    pages = {name: rig.input(name, (1000, 2, 16, 128), E4M3) for name in "kv"}
    add_forward(rig, case)
    assert pages["v"].get_dim()[0] == 1000
    assert rig.plan.workspace_bytes < 2**24
    assert max(stage.programs for stage in rig.plan.stages) < 2**12
    assert "would outgrow the cache" in explain(rig.plan)


@pytest.mark.parametrize("dtype", [BF16, E4M3])
@pytest.mark.parametrize("pages", [(1, 1), (16, 16)])
def test_with_parts_of_a_given_size_the_batch_chooses_no_kernel_and_no_tile(dtype, pages):
    def choice(b, s_kv):
        rig, lengths = Rig(), ((700,) * b, (100,) * b)
        for name in "kv":
            rig.input(name, (1000, 2, pages[0], 128), dtype)
        case = PREFILL.but(b=b, s_kv=s_kv, lengths=lengths, left=120, split_size=2**15)
        add_forward(rig, case.but(dtype=dtype, pages=pages))
        (spec,) = (x.spec for x in rig.plan.stages if x.name == "fwd_splitkv")
        return rig.plan.family, spec.keys if rig.plan.family == "hopper" else spec.block_j

    assert choice(1, 112) == choice(1, 2**16) == choice(33, 2**16)


def test_a_table_with_room_for_more_keys_than_an_axis_may_have_is_refused():
    q, cache = torch.zeros(1, 1, 1, 8), torch.zeros(1, 1, 2**16, 8)
    given = {"page_table": torch.zeros(1, 2**14 + 1).int(), "seqlens_kv": torch.tensor([5])}
    with pytest.raises(cudnnGraphNotSupportedError, match=r"(?s)limit is 1073741824.*max_seqlen"):
        attention(q, cache, cache, **given, backend="interpreter")
    assert not attention(q, cache, cache, **given, max_seqlen_kv=9, backend="interpreter").any()


@pytest.mark.offline
@pytest.mark.parametrize(
    ("size", "instruction"), [slow(16, "REDUX.SUM"), slow(1, "LDGSTS.E.BYPASS.128")]
)
def test_pages_leave_the_loop_as_it_is(size, instruction, tmp_path):
    def loops(case):
        binary = compile_plan(rig_of(add_forward, case).plan)[-1]
        assert "Performance Loss" not in assembler_log(binary, tmp_path)
        code = instructions(binary, tmp_path)
        return innermost_matmul_loops(code), code.values()

    (dense, dense_code), (paged, code) = loops(PREFILL), loops(PREFILL.but(pages=(size, size)))
    assert [any(instruction in text for text in x) for x in (dense_code, code)] == [False, True]
    for ours, theirs in zip(paged, dense, strict=True):
        assert len(ours) <= 1.05 * len(theirs)
        assert not any("LDL" in text or "STL" in text for text in ours)


@pytest.mark.offline
@pytest.mark.slow
def test_pages_add_little_code_to_a_short_loop(tmp_path):
    """It is bound by the instruction cache."""
    cases = (PREFILL.but(pages=(size, size), **SHORT) for size in (0, 16))
    binaries = (compile_plan(rig_of(add_forward, case).plan)[-1] for case in cases)
    dense, paged = (len(instructions(binary, tmp_path)) for binary in binaries)
    assert paged <= 1.1 * dense
