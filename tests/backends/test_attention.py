"""The 16-bit nodes: at most twice the error of plain attention in the same type."""

import torch

from tests.support.cases import BF16, FP16, Case, add_backward, add_forward
from tests.support.kinds import CAUSAL_GQA, CAUSAL_PADDED_MQA, ONE_TOKEN, PADDED, PLAIN
from tests.support.runners import ALL, CPU, GPU, NOT_HOPPER, cases_on
from tests.support.trial import Trial

EVERYWHERE = [
    PLAIN,
    PLAIN.but(s_q=129, s_kv=2, layout="bshd"),
    PLAIN.but(s_q=3, s_kv=129, layout="gapped"),
    PLAIN.but(s_q=64, s_kv=128, layout="packed"),
    PLAIN.but(s_q=1, s_kv=200),
    ONE_TOKEN,
    CAUSAL_GQA,
    CAUSAL_GQA.but(s_q=131, s_kv=37, layout="sbhd"),
    CAUSAL_GQA.but(s_q=37, s_kv=131, layout="packed"),
    PADDED,
    PADDED.but(b=4, s_q=40, s_kv=70, lengths=((0, 40, 1, 17), (70, 0, 1, 64)), layout="bshd"),
    CAUSAL_PADDED_MQA,
    CAUSAL_PADDED_MQA.but(s_q=130, s_kv=130, lengths=((129, 0), (65, 130)), layout="gapped"),
]

# The Hopper kernels take neither these head sizes nor these strides.
PORTABLE_ONLY = [
    Case(FP16, heads=(6, 2, 3), s_q=45, s_kv=70, d=40, d_v=72, causal=True, layout="odd"),
    Case(BF16, b=1, heads=(1, 1, 1), s_q=70, s_kv=70, d=256),
]

# The rest of the cross product, which would take too long to compile.
CPU_ONLY = [
    Case(FP16, b=1, s_q=70, s_kv=1),
    Case(FP16, b=1, heads=(1, 1, 1), s_q=1, s_kv=1, causal=True),
    Case(FP16, b=1, heads=(1, 1, 1), s_q=300, s_kv=300, causal=True),
    Case(BF16, b=1, heads=(4, 2, 2), d=128, causal=True, sm_count=1),
    Case(BF16, b=1, heads=(4, 1, 1), lengths=((50,), (129,))),
    Case(BF16, b=1, s_q=20, s_kv=30, d=192, d_v=128),
    Case(FP16, s_q=20, s_kv=30, d=8, d_v=1),
    Case(FP16, s_q=20, s_kv=30, d=17, layout="bhds"),
]

# Several tiles a side, and in the last two more tiles than a GPU has processors.
LARGE = [
    PLAIN.but(s_q=1024, s_kv=2048),
    CAUSAL_GQA.but(s_q=1100, s_kv=1100, layout="bshd"),
    CAUSAL_GQA.but(s_q=1500, s_kv=700),
    CAUSAL_PADDED_MQA.but(b=3, s_q=900, s_kv=1300, lengths=((900, 513, 0), (1025, 384, 1300))),
    PADDED.but(
        b=4, heads=(12,) * 3, s_q=800, s_kv=900, lengths=((800, 0, 257, 5), (129, 9, 900, 0))
    ),
    PLAIN.but(b=5, heads=(16,) * 3, s_q=650, s_kv=650, layout="packed"),
]

every_case = cases_on((ALL, EVERYWHERE), (NOT_HOPPER, PORTABLE_ONLY), (CPU, CPU_ONLY), (GPU, LARGE))


@every_case
def test_forward(runner, case):
    Trial(case, runner).forward()


@every_case
def test_backward(runner, case):
    Trial(case, runner).backward()


@cases_on((CPU, [PLAIN.but(b=1)]))
def test_forward_without_stats(runner, case):
    def add_inference(rig, case):
        q, k, v = (rig.input(name, case.dim(name), case.dtype) for name in "qkv")
        o, stats = rig.graph.sdpa(q, k, v, is_inference=True, attn_scale=case.scale)
        assert stats is None
        rig.output("O", o, case.dim("o"), case.dtype)

    trial = Trial(case, runner)
    trial.check(trial.run(add_inference))


@cases_on((CPU, [PLAIN.but(b=1, result_dtype=torch.float32)]))
def test_results_in_fp32_are_not_rounded_to_the_input_type(runner, case):
    trial = Trial(case, runner)
    results = trial.forward() | trial.backward()
    for name in ("O", "dQ", "dK", "dV"):
        assert not torch.equal(results[name], results[name].to(case.dtype).double())


@cases_on((ALL, [CAUSAL_PADDED_MQA]))
def test_backward_takes_what_forward_saved(runner, case):
    trial = Trial(case, runner)
    saved = trial.run(add_forward)
    trial.check(trial.run(add_backward, o=saved["O"], stats=saved["Stats"]))
