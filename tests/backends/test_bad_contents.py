"""What a graph does with wrong offsets, lengths and page ids, and what checking them costs."""

import re
from dataclasses import replace

import pytest
import torch

import sdpa_graph as sg
from sdpa_graph.backends.triton.interpreter import InterpretedExecutable
from sdpa_graph.backends.triton.interpreter_bounds import OutOfBoundsError
from sdpa_graph.passes.expand import placement
from tests.support.cases import BF16, E4M3, rig_of
from tests.support.reports import outcome
from tests.support.rig import Rig
from tests.support.runners import ALL, FASTEST, INTERPRETER, MODELLED, REFERENCE, on
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant, add_backward, add_forward

PACKED = Variant(BF16, 2, (1, 1, 1), 70, 70, lengths=((30, 10), (30, 10)), ragged="packed")
ROW = 64


def column(*numbers):
    return torch.tensor(numbers).view(-1, 1, 1, 1)


def launched(runner, case, add_nodes, **changed):
    """The rig, once it has run on sound inputs with some changed, and its message."""
    rig = rig_of(add_nodes, case, runner)
    rig.load(VariantTrial(case, runner).inputs() | changed)
    return rig, outcome(rig.launch)[1] or ""


@on(*ALL)
@pytest.mark.parametrize(
    ("name", "start", "message"),
    [
        ("k", 30 * ROW + 3, "'k' a start that is no multiple of 8 elements"),
        ("v", -ROW, "'v' a negative start"),
        ("q", 300 * ROW, "'q' runs out of its buffer"),
        ("O", 29 * ROW, "two sequences of the output tensor 'O' overlap"),
    ],
)
def test_a_bad_offset_is_named(runner, name, start, message):
    rig, found = launched(runner, PACKED, add_forward, **{f"{name}_offsets": column(0, start, 0)})
    assert message in found
    if runner.device == "cuda" and name != "q":
        assert rig.buffer("O")[30 * ROW : 39 * ROW].isnan().all()


@on(*ALL, MODELLED)
def test_lengths_must_keep_to_the_bound_on_their_total(runner):
    case = PACKED.but(ragged=None, has_totals=True)
    rig, found = launched(runner, case, add_backward, seq_len_q=column(30, 11))
    assert "the queries add up to more than max_total_seq_len_q" in found
    assert runner.device == "cpu" or rig.buffer("dK").isnan().all()


@pytest.mark.parametrize("backend", ["reference", "interpreter"])
def test_a_ragged_view_ends_where_it_does_and_not_where_its_storage_does(backend):
    graph = sg.pygraph(
        io_data_type=torch.float32, intermediate_data_type=torch.float32, backend=backend
    )
    starts = graph.tensor([3], data_type=torch.int32, name="starts")
    x = graph.tensor((2, 1, 40, 16), ragged_offset=starts, ragged_offset_multiplier=16, name="x")
    lengths = {"use_padding_mask": True, "cu_seq_len_q": starts, "cu_seq_len_kv": starts}
    graph.sdpa(x, x, x, generate_stats=False, **lengths)[0].set_output(True)
    with pytest.raises(ValueError, match="'x' runs out of its buffer"):
        graph(x=torch.randn(100, 1, 16)[:40], starts=torch.tensor([0, 30, 70]).int())


DECODING = Variant(BF16, 4, (8, 2, 2), 1, 4096, 128, lengths=((1,) * 4, (9,) * 4), pages=(16, 16))


@pytest.mark.parametrize(
    "case",
    [
        DECODING,
        DECODING.but(pages=None),
        DECODING.but(ragged="packed", has_totals=True),
        DECODING.but(dtype=E4M3, splits=1),
        DECODING.but(s_q=64, pages=None),
    ],
    ids=str,
)
def test_decoding_takes_no_launch_for_its_checks(case):
    plan = rig_of(add_forward, case).plan
    assert plan.messages
    assert "check" not in [stage.name for stage in plan.stages]


def test_a_stage_that_checks_also_clears():
    case = PACKED.but(heads=(32, 8, 8), s_q=2048, s_kv=2048, causal=True)
    assert rig_of(add_forward, case).stage_names == ["check", "fwd"]


@pytest.mark.parametrize(("page_size", "warps"), [(16, 2), (1, 32)])
def test_a_long_page_table_is_checked_by_many_warps(page_size, warps):
    case = Variant(BF16, 1, (8, 2, 2), 700, 4096, lengths=((700,), (4096,)), pages=(page_size,) * 2)
    check = rig_of(add_forward, case).plan.stages[0]
    assert (check.name, check.warps) == ("check", warps)


@pytest.mark.parametrize(("short", "access"), [("x", "reads"), ("y", "writes")])
def test_the_interpreter_fails_an_access_outside_its_buffers(short, access):
    rig = Rig(INTERPRETER)
    rig.output("y", rig.graph.neg(rig.input("x", (1, 1, 1, 8))), (1, 1, 1, 8))
    executable, memory = InterpretedExecutable(rig.plan), torch.zeros(2, 8)
    (buffer,) = (each for each in rig.plan.buffers if each.name == short)
    executable._spans[buffer] = replace(buffer, shape=(1, 1, 1, 7)).span_bytes
    message = f"{access} bytes 0 to 32 of '{short}', which has 28"
    with pytest.raises(OutOfBoundsError, match=re.escape(message)):
        executable.run({0: memory[0].data_ptr(), 1: memory[1].data_ptr()}, 0, 0)


@on(REFERENCE, INTERPRETER, FASTEST)
def test_lengths_that_the_graph_computes_are_checked(runner):
    rig = Rig(runner)
    graph, x = rig.graph, rig.input("x", (2, 1, 8, 16))
    count = graph.reduction(rig.input("weights", (2, 1, 1, 8)), sg.reduction_mode.ADD)
    lengths = graph.identity(count.set_dim((2, 1, 1, 1))).set_data_type(torch.int32)
    padding = {"use_padding_mask": True, "seq_len_q": lengths, "seq_len_kv": lengths}
    rig.output("o", graph.sdpa(x, x, x, generate_stats=False, **padding)[0], (2, 1, 8, 16))
    assert rig.run({"x": 1.0, "weights": 0.5})["o"].sum() == 2 * 4 * 16
    rig.load({"x": 1.0, "weights": 2.0})
    assert "gives more queries than tensor 'x' has rows for" in outcome(rig.launch)[1]


@on(REFERENCE, INTERPRETER)
def test_an_output_may_begin_in_the_gap_after_another_s_last_row(runner):
    case, end = PACKED.but(layout="gapped"), 29 * 80 + ROW
    assert rig_of(add_forward, case).tensor("O").get_stride()[2] == 80
    assert not launched(runner, case, add_forward, O_offsets=column(0, end, 0))[1]
    assert "overlap" in launched(runner, case, add_forward, O_offsets=column(0, end - 8, 0))[1]


@on(REFERENCE, INTERPRETER)
def test_a_large_batch_compares_each_output_with_its_neighbours(runner, monkeypatch):
    monkeypatch.setattr(placement, "_NEIGHBOURS", 3)
    case = Variant(BF16, 5, (1, 1, 1), 2, 2, lengths=((2,) * 5,) * 2, ragged="packed")
    VariantTrial(case, runner).forward()
    starts = column(0, 2, 4, 5, 8, 10) * ROW
    assert "overlap, at sequence 3" in launched(runner, case, add_forward, O_offsets=starts)[1]


@pytest.mark.parametrize("backend", ["reference", "interpreter"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_without_attention_a_sequence_reaches_the_next_start_or_is_reported(backend, dtype):
    graph = sg.pygraph(io_data_type=torch.float32, backend=backend)
    starts = graph.tensor([3], data_type=torch.int32, name="starts")
    x = graph.tensor((2, 1, 4, 1), ragged_offset=starts, name="x")
    graph.block_amax(x, 2, axis=2).set_output(True).set_data_type(dtype).set_name("y")

    def amaxes(*numbers):
        found = graph(x=torch.arange(1.0, 9), starts=torch.tensor(numbers).int())
        return found["y"].flatten().tolist()

    assert amaxes(0, 3, 5) == [2, 3, 5, 0]
    with pytest.raises(ValueError, match="'x' more rows than its dim has, at sequence 1"):
        amaxes(0, 3, 8)
    with pytest.raises(ValueError, match="'starts' decreases, at sequence 0"):
        amaxes(4, 1, 5)


@pytest.mark.parametrize("backend", ["reference", "interpreter"])
@pytest.mark.parametrize("mode", [sg.reduction_mode.AMAX, sg.reduction_mode.ADD], ids=str)
def test_bad_starts_are_reported_where_the_only_output_is_of_the_whole_batch(backend, mode):
    graph = sg.pygraph(io_data_type=torch.float32, backend=backend)
    starts = graph.tensor([3], data_type=torch.int32, name="starts")
    x = graph.tensor((2, 1, 4, 1), ragged_offset=starts, name="x")
    graph.reduction(x, mode).set_dim((1, 1, 1, 1)).set_output(True).set_name("y")

    def reduced(*numbers):
        return graph(x=torch.arange(1.0, 9), starts=torch.tensor(numbers).int())["y"].item()

    assert reduced(0, 3, 5) == (5 if mode is sg.reduction_mode.AMAX else 15)
    with pytest.raises(ValueError, match="'starts' decreases, at sequence 0"):
        reduced(4, 1, 5)
