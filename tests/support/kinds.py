"""The cases that GPU tests start from.

Each compiles its own kernels, which takes seconds. Lengths, batch, strides and scales are run-time
arguments, so a test that changes only those compiles nothing.
"""

from tests.support.cases import BF16, E4M3, E5M2, FP16, Case

_LENGTHS = ((70, 33), (101, 150))

PLAIN = Case(BF16)
CAUSAL_GQA = Case(BF16, heads=(4, 2, 2), s_q=150, d=128, causal=True)
PADDED = Case(FP16, d=128, lengths=_LENGTHS)
CAUSAL_PADDED_MQA = Case(FP16, heads=(3, 1, 1), causal=True, lengths=_LENGTHS, sm_count=1)
ONE_TOKEN = Case(BF16, s_q=1, s_kv=1)

FP8_PLAIN = Case(E4M3, d=128)
FP8_CAUSAL_GQA = Case(E4M3, heads=(4, 2, 2), s_q=150, d=128, causal=True, sm_count=1)
FP8_PADDED = Case(E4M3, lengths=_LENGTHS, result_dtype=BF16)
FP8_CAUSAL_PADDED_MQA = Case(E5M2, heads=(3, 1, 1), causal=True, lengths=_LENGTHS)
