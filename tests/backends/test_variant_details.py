"""What the options promise beyond a small error: exact bits, statistics and rarer arguments."""

import math
from functools import partial

import pytest
import torch

from sdpa_graph.backends.reference_philox import philox
from tests.support import checks
from tests.support.cases import BF16, E4M3, FP16, rig_of
from tests.support.memory import Sequences
from tests.support.runners import ALL, CPU, GPU, INTERPRETER, NOT_HOPPER, cases_on, on
from tests.support.variant_trial import VariantTrial, random_mask
from tests.support.variants import Variant, add_backward, add_forward, variant_arguments

SMALL = Variant(BF16, b=1, s_q=40, s_kv=70)
PACKED = Variant(FP16, s_q=40, s_kv=70, lengths=((40, 9), (33, 70)), ragged="gaps", layout="bshd")


# Repeatable bits.

BUSY = Variant(BF16, 3, (8, 2, 2), 700, 900, deterministic=True, sink=True, causal=True)


@cases_on(
    (GPU, [BUSY.but(bias="ij"), BUSY.but(dtype=E4M3, bias="hj", score_mod="relative", sm_count=1)])
)
def test_a_deterministic_backward_repeats_bit_for_bit(runner, case):
    trial = VariantTrial(case, runner)
    rig, inputs = rig_of(add_backward, case, runner), trial.inputs()
    first = trial.check(rig.run(inputs))
    for _ in range(8):
        assert all(torch.equal(x, first[name]) for name, x in rig.run(inputs).items())


@on(INTERPRETER, *GPU)
def test_with_a_fixed_split_size_a_sequence_owes_nothing_to_its_batch(runner):
    together = Variant(
        BF16, 3, (4, 1, 1), 1, 1500, lengths=((1, 1, 1), (1500, 333, 90)), split_size=80
    )
    together = together.but(result_dtype=torch.float32)
    trial = VariantTrial(together, runner)
    batched = trial.forward()
    for s_kv in (333, 900):
        alone = together.but(b=1, s_kv=s_kv, lengths=((1,), (333,)))
        own = {name: trial.values[name][1:2, :, :s_kv] for name in "qkv"}
        results = VariantTrial(alone, runner, **own).forward()
        assert all(torch.equal(x[0], batched[name][1]) for name, x in results.items())


# Dropout's random bits.


def test_philox_gives_the_published_answer():
    """Random123's known answer for Philox4x32-7, with the digits of pi as counter and key."""
    counter = torch.tensor([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344])
    words = philox(torch.tensor(0x299F31D0_A4093822), *counter)
    assert [word.item() for word in words] == [0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A]


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_a_score_is_dropped_with_its_probability_and_by_itself(p):
    mask = random_mask((2, 2, 512, 512), p)
    noise = 4.5 / math.sqrt(mask.numel())
    assert abs(mask.mean().item() - (1 - p)) < noise * math.sqrt(p * (1 - p))
    centred = (mask - (1 - p)) / math.sqrt(p * (1 - p))
    neighbours = [(0, 1), (1, 1), (2, 1), (2, 8), (3, 1), (3, 8), (3, 9), (3, 16)]
    others = [centred.roll(step, axis) for axis, step in neighbours]
    others.append((random_mask(mask.shape, p, offset=1) - (1 - p)) / math.sqrt(p * (1 - p)))
    # Scores that share a word are correlated by less than 1 / 256.
    assert all(abs((centred * other).mean().item()) < noise + 1 / 256 for other in others)


def test_the_mask_owes_nothing_to_the_shape():
    assert torch.equal(random_mask((1, 2, 5, 40)), random_mask((2, 3, 33, 70))[:1, :2, :5, :40])


@on(*CPU)
def test_a_probability_of_zero_drops_nothing(runner):
    def add_nodes(rig, case):
        add_forward(rig, case, dropout=(0.0, *[rig.input("seed", dtype=torch.int64)] * 2))

    trial = VariantTrial(SMALL, runner)
    trial.check(trial.run(add_nodes, seed=1))


@on(*CPU)
def test_backward_takes_the_inverse_of_the_dropout_scale(runner):
    def add_nodes(rig, case):
        mask = rig.input("dropout_mask", case.dim("scores"), FP16)
        add_backward(rig, case, dropout=(mask, rig.input("dropout_scale"), rig.input("inverse")))

    trial = VariantTrial(SMALL.but(dropout="given"), runner)
    trial.check(trial.run(add_nodes, inverse=1 / trial.values["dropout_scale"]))


# Rarer arguments.


@on(*ALL)
def test_stats_in_base_two_and_an_unfused_multiply(runner):
    trial = VariantTrial(SMALL.but(causal=True), runner)
    add_nodes = partial(add_forward, stats_use_log2=True, unfuse_fma=True)
    results = trial.run(add_nodes)
    trial.check(results | {"Stats": results["Stats"] * math.log(2)})
    assert not rig_of(add_nodes, trial.case).plan.stages[-1].spec.loop.softmax.has_plain_scores


@on(*ALL)
def test_a_given_score_mod_bprop_replaces_the_derived_one(runner):
    trial, saved = VariantTrial(SMALL.but(score_mod="unit_cap", causal=True), runner), []

    def cap(g, s):
        saved[:] = [s]
        return g.tanh(s)

    def run(bprop):
        return trial.run(partial(add_backward, score_mod=cap, score_mod_bprop=bprop))

    right = trial.check(run(lambda g, ds: g.tanh_backward(ds, saved[0])))
    negated = run(lambda g, ds: -g.tanh_backward(ds, saved[0]))
    trial.check({"dQ": -negated["dQ"], "dK": -negated["dK"], "dV": negated["dV"]})
    assert checks.largest_error(run(lambda g, ds: ds)["dQ"], right["dQ"]) > 0.1


@on(*CPU)
def test_lengths_beside_a_score_mod_act_as_padding(runner):
    trial = VariantTrial(PACKED.but(score_mod="softcap"), runner)
    trial.check(trial.run(partial(add_forward, use_padding_mask=False)))


@on(*NOT_HOPPER)
@pytest.mark.parametrize("dim", [(70,), (40, 70), (2, 2, 40, 70), (1, 1, 1, 1)], ids=str)
def test_dbias_may_have_a_shape_of_its_own(runner, dim):
    def add_nodes(rig, case):
        add_backward(rig, case, dBias=rig.output("sum", rig.graph.tensor(dim), dim))

    trial = VariantTrial(SMALL.but(b=2, dtype=torch.float32, causal=True), runner)
    whole = VariantTrial(trial.case.but(bias="bhij"), runner, bias=0).exact["d_bias"]
    torch.testing.assert_close(
        trial.run(add_nodes)["sum"], whole.sum_to_size(dim), rtol=0, atol=1e-4
    )


# More tensors that may be ragged.


@on(*ALL)
def test_a_ragged_bias_and_its_gradient(runner):
    case, sequences = PACKED.but(bias="bhij"), Sequences(PACKED.lengths[0], gap=6)

    def add_nodes(rig, case):
        bias = rig.input("bias", case.dim("scores"), FP16, sequences=sequences)
        gradient = rig.output(
            "d_bias",
            rig.graph.tensor(bias.get_dim()),
            case.dim("scores"),
            FP16,
            sequences=sequences,
        )
        add_backward(rig, case.but(bias=None), bias=bias, dBias=gradient)

    trial = VariantTrial(case, runner)
    results = trial.run(add_nodes)
    assert results["d_bias"][0, :, :, 33:].isnan().all(), "keys past the length were written"
    results["d_bias"][0, :, :, 33:] = 0
    trial.check(results)


@on(*NOT_HOPPER)
def test_ragged_page_tables(runner):
    def add_nodes(rig, case):
        for name in ("k_table", "v_table"):
            rig.input(name, (2, 1, 5, 1), torch.int32, sequences=Sequences((3, 5), gap=1))
        add_forward(rig, case)

    trial = VariantTrial(PACKED.but(pages=(16, 16)), runner)
    trial.check(trial.run(add_nodes))


@on(*ALL)
def test_ragged_tensors_before_and_after_attention_take_its_lengths(runner):
    def add_nodes(rig, case):
        arguments = variant_arguments(rig, case, "qkv", ())
        arguments |= {name: (arguments[name] * -1.0).set_data_type(FP16) for name in "qk"}
        o, _ = rig.graph.sdpa(**arguments, is_inference=True)
        gate = rig.input("gate", case.dim("o"), FP16, sequences=case.sequences("gate"))
        rig.output("O", o * gate, case.dim("o"), FP16, sequences=case.sequences("O"))

    trial = VariantTrial(PACKED, runner)
    trial.check(trial.run(add_nodes, gate=1.0))


def test_the_reference_refuses_a_misaligned_start():
    rig = rig_of(add_forward, PACKED)
    inputs = VariantTrial(PACKED, rig.runner).inputs()
    with pytest.raises(ValueError, match=r"'q' a start that is no multiple of 8 .* at sequence 1"):
        rig.run(inputs | {"q_offsets": torch.tensor([0, 3, 0]).view(3, 1, 1, 1)})
