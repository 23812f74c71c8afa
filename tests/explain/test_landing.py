"""Where primitives are said to have landed, beside what the plan's hooks hold."""

from random import Random

import pytest
import torch

from sdpa_graph import from_json
from sdpa_graph.explain.landing import Fate, landings
from sdpa_graph.explain.sites import Kind
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.nodes import provenance
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.primitives import Gather, Input, Matmul
from sdpa_graph.nodes.targets import TARGETS
from sdpa_graph.nodes.values import Pointwise
from sdpa_graph.passes.pipeline import lower, make_plan
from tests.fuzz.random_primitives import RandomGraph
from tests.passes.test_fuse_variants import add_sigmoid_attention
from tests.support import by_hand
from tests.support.cases import rig_of
from tests.support.runners import REFERENCE
from tests.support.sweeps import slow
from tests.support.variants import Variant, add_backward, add_forward

FP8 = torch.float8_e4m3fn
LENGTHS = (50, 70), (100, 150)
DECODING = {"s_q": 1, "s_kv": 4096, "heads": (8, 2, 2), "lengths": ((1, 1), (100, 4000))}
PREFILL = Variant(d=128, s_q=300, s_kv=512, lengths=((200, 300), (100, 500)))
GRAPHS = {
    "fp8 forward": (add_forward, Variant(FP8, d=128, causal=True)),
    "fp8 backward": (add_backward, Variant(FP8, d=128, heads=(4, 2, 2))),
    "by hand": (by_hand.add_forward_by_hand, Variant(causal=True, lengths=LENGTHS)),
    "fp8 backward by hand": (by_hand.add_backward_by_hand, Variant(FP8, d=128, causal=True)),
    "no softmax": (add_sigmoid_attention, Variant(causal=True)),
    "unfusable": (by_hand.add_squashed_weights, Variant()),
    "paged and split": (add_forward, Variant(pages=(16, 16), **DECODING)),
    "pages by TMA": (add_forward, PREFILL.but(pages=(64, 64))),
    "pages by cp.async": (add_forward, PREFILL.but(pages=(1, 1))),
    "fp8 cache": (add_forward, Variant(cache_dtype=FP8, score_mod="softcap", **DECODING)),
    "ragged": (add_backward, Variant(ragged="packed", lengths=LENGTHS, has_totals=True)),
    "block map": (add_forward, Variant(mask="document", score_mod="relative", dropout="random")),
    "sweep": (add_backward, Variant(score_mod="softcap", bias="hij", deterministic=True, left=9)),
    "scatter": (add_backward, Variant(score_mod="relative", sink=True, alibi="built_in")),
    "dStats": (add_backward, Variant(lengths=LENGTHS, row_outputs=True, bias="bhij")),
    "row bias": (add_backward, Variant(bias="bhi")),
    "gated": (add_backward, Variant(score_mod="gated", dropout="random", causal=True)),
}
# No rewrite makes or removes these, so a hook has one exactly if such a primitive landed there.
TELLING = Op.TANH, Op.SIGMOID, Op.RANDOM_BITS, Op.RANDOM_KEY, Op.LOG

pytestmark = pytest.mark.filterwarnings("ignore:.*queries times keys")


def inferred(name):
    return compilation_of(rig_of(*GRAPHS[name]).graph).inferred


def has(op, values):
    return any(isinstance(x, Pointwise) and x.op is op for x in values)


def places(landed, is_wanted):
    found = (sites for value, sites in landed.fates.items() if is_wanted(value))
    return {
        (landed.plan.stages[site.stage].name, site.name, fate)
        for sites in found
        for site, fate in sites.items()
    }


def of_op(landed, op):
    return places(landed, lambda value: has(op, [value]))


@pytest.mark.parametrize("portable", [False, slow(True)])
@pytest.mark.parametrize("name", GRAPHS)
def test_the_landings_agree_with_the_hooks(name, portable):
    assert_agreement(inferred(name), portable)


def assert_agreement(graph, portable):
    landed = landings(graph, TARGETS["sm_90"], portable)
    plan = make_plan(lower(graph), TARGETS["sm_90"], portable=portable)
    assert [x.name for x in landed.plan.stages] == [x.name for x in plan.stages]
    # A value's repr can take minutes, so no assertion here mentions one.
    lost = [type(x) for x in landed.program.values if x.operands and not landed.fates[x]]
    assert lost == []

    for site in (site for site in landed.sites if site.kind is Kind.HOOK):
        there = [x for x, at in landed.fates.items() if at.get(site, Fate.DROPPED) != Fate.DROPPED]
        said, held = ([op for op in TELLING if has(op, values)] for values in (there, site.values))
        assert said == held, site.name
        # What a primitive reads is read by its stage, or was gathered for it, a number a row.
        stages = [x for x in landed.plan.stages[: site.stage] if x.name == "bwd_dot_do_o"]
        stages = stages * (site.name in ("loop.first", "loop.second")) + [
            landed.plan.stages[site.stage]
        ]
        addressed = {buffer.position for stage in stages for buffer in stage.buffers}
        inputs = {x.position for value in there for x in value.operands if isinstance(x, Input)}
        assert inputs <= addressed, site.name

    for number, stage in enumerate(plan.stages):
        matmuls = (x for x, at in landed.fates.items() if any(s.stage == number for s in at))
        flop = sum(2 * x.depth * torch.Size(x.shape).numel() for x in matmuls if type(x) is Matmul)
        assert flop == stage.flop


@pytest.mark.parametrize("seed", range(6))
def test_those_of_random_graphs_agree_too(seed):
    graph = RandomGraph(Random(seed), REFERENCE).rig.graph
    assert_agreement(compilation_of(graph).inferred, portable=False)


def test_a_primitive_is_in_each_stage_that_computes_it():
    landed = landings(inferred("sweep"), TARGETS["sm_90"])
    stages = {stage for stage, _, _ in of_op(landed, Op.TANH)}
    assert stages == {"sweep", "bwd_dq", "bwd_dk_dv"}


def test_split_keys_leave_the_exponential_in_the_loop_and_the_logarithm_after_it():
    landed = landings(inferred("paged and split"), TARGETS["sm_90"])
    assert of_op(landed, Op.EXP) == {("fwd_splitkv", "online softmax", Fate.KEPT)}
    assert of_op(landed, Op.LOG) == {("fwd_splitkv_combine", "finish", Fate.KEPT)}


@pytest.mark.parametrize("name", ["pages by TMA", "pages by cp.async"])
def test_paging_lands_in_the_feeds(name):
    gathers = places(landings(inferred(name), TARGETS["sm_90"]), lambda x: isinstance(x, Gather))
    assert {(site, fate) for _, site, fate in gathers} == {("feeds", Fate.FOLDED)}


def test_a_saved_expansion_lands_as_its_graph_does():
    graph = rig_of(*GRAPHS["fp8 backward"]).graph
    saved = compilation_of(from_json(graph.to_json(expanded=True))).inferred
    original, expanded = (landings(x, TARGETS["sm_90"]) for x in (inferred("fp8 backward"), saved))
    assert len(original.fates) == len(expanded.fates)
    for op in (Op.MUL, Op.EXP, Op.CAST):
        assert of_op(original, op) == of_op(expanded, op) != set()


def test_nothing_is_recorded_afterwards():
    graph = inferred("fp8 forward")
    record = landings(graph, TARGETS["sm_90"]).record
    count = len(record.rewrites)
    make_plan(lower(graph), TARGETS["sm_80"])
    assert provenance.current() is None
    assert len(record.rewrites) == count > 0
