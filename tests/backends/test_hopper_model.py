"""The Hopper kernels' barriers, addressing and permutations, checked with no GPU."""

from tests.support import kinds
from tests.support.runners import MODELLED, cases_on, on
from tests.support.trial import Trial
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant

every_case = cases_on(
    (
        [MODELLED],
        [
            kinds.PLAIN.but(b=1, s_q=1, s_kv=200),
            kinds.CAUSAL_GQA.but(b=1, s_q=300, s_kv=400, layout="bshd", sm_count=3),
            kinds.PADDED.but(s_q=200, s_kv=300, lengths=((130, 0), (257, 9)), attn_scale=-0.1),
            kinds.CAUSAL_PADDED_MQA.but(layout="gapped"),
            kinds.FP8_PLAIN.but(b=1, s_q=270, s_kv=650, sm_count=1),
            kinds.FP8_CAUSAL_GQA.but(b=1, s_q=300, s_kv=300),
            kinds.FP8_PADDED,
            kinds.FP8_CAUSAL_PADDED_MQA,
        ],
    )
)


@every_case
def test_forward(runner, case):
    Trial(case, runner).forward()


@every_case
def test_backward(runner, case):
    Trial(case, runner).backward()


@on(MODELLED)
def test_a_bias_of_keys_is_not_read_past_the_last_key(runner):
    VariantTrial(Variant(b=1, s_q=130, s_kv=150, bias="j"), runner).backward()
