from pathlib import Path

import pytest

from tests.bench.ck.parsing import problem_of, request_of


def test_the_defaults_are_ck_s():
    (problem,), json_path = request_of("")
    assert f"{problem} {problem.options}" == (
        "b=2 s=3328 s_k=3328 fmha_bwd [fp16|batch|bhsd] h:8/8, d:128/128, scale:0.0883883, "
        "bias:n, dbias:0, p_drop:0, deterministic:0, mask:n, seed:11939"
    )
    assert (problem.warmup, problem.repeat, json_path) == (5, 20, None)


def test_rows_follow_the_padded_lengths_and_the_work_the_true_ones():
    problem = problem_of("-mode=1 -b=3 -h=1 -d=8 -s=5,7,2 -s_k=3,-1,4 -s_qpad=8 -s_kpad=4,9,4")
    assert (problem.s_qpad, problem.s_kpad) == ((8, 8, 8), (4, 9, 4))
    assert problem.flop == (5 * 3 + 7 * 7 + 2 * 4) * 80


def test_missing_lengths_are_drawn_about_the_last_one_within_the_padding():
    flags = "-mode=1 -b=20 -s=10,400 -s_qpad=16,410"
    first, *drawn = problem_of(flags).s
    assert (first, drawn[0], sum(drawn)) == (10, 400, 19 * 400)
    assert min(drawn) < 400 < max(drawn) <= 410
    assert problem_of(flags) == problem_of(flags)
    assert problem_of(f"{flags} -seed=2").s != problem_of(flags).s
    assert len({problem_of(f"{flags} -seed=0").seed for _ in range(3)}) > 1


def test_forward_counts_each_key_head_once():
    problem = problem_of("-b=1 -h=4 -h_k=1 -s=3 -s_k=5 -d=8 -d_v=2", is_forward=True)
    assert (problem.flop, problem.bytes_moved) == (2 * 4 * 3 * 5 * 10, 2 * 10 * (4 * 3 + 5))


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ("-d=256", 1e-2),
        ("-prec=fp32", 1e-4),
        ("-prec=bf16 -d=256", 3.2e-2),
        ("-prec=bf16 -d=256 -d_v=128", 1e-2),
    ],
)
def test_tolerances(flags, tolerance):
    assert problem_of(flags).tolerance == tolerance


def test_alibi_s_slopes_go_on_past_a_power_of_two():
    assert problem_of("-h=6").slopes == tuple(2.0**-n for n in (2, 4, 6, 8, 1, 3))


@pytest.mark.parametrize(
    ("flags", "name"),
    [("-json=1", "fmha_bwd.json"), ("-jsonfile=a.json", "a.json"), ("-json=0 -jsonfile=a", None)],
)
def test_where_the_json_goes(flags, name):
    assert request_of(flags)[1] == (name and Path(name))


@pytest.mark.parametrize(
    ("flags", "options", "cause"),
    [
        ("-h_k=3", {}, "cannot share"),
        ("-dbias=1 -bias=a", {}, "needs an elementwise bias"),
        ("-dbias=1 -bias=e", {"is_forward": True}, "backward pass"),
        ("-s=4,5", {}, "needs -mode=1"),
        ("-s_kpad=4000", {}, "add -mode=1"),
        ("-mode=1 -s=1,2,3", {}, "lists 3 sequences, but -b is 2"),
        ("-mode=1 -s=5,9 -s_qpad=8", {}, "gives sequence 1 8 rows, but its length is 9"),
        ("-b=2", {"batches": [1]}, "give only one"),
        ("-json=1", {"json_path": Path("a")}, "give only one"),
    ],
)
def test_contradictions_are_refused(flags, options, cause):
    with pytest.raises(ValueError, match=cause):
        request_of(flags, **options)
