"""Random combinations of options, shapes, strides and types, against the float64 oracle."""

from hypothesis import strategies as st

from tests.fuzz.draws import drawn
from tests.fuzz.random_attention import random_variant
from tests.support.runners import FASTEST, FASTEST_MODELLED, INTERPRETER, PORTABLE
from tests.support.variant_trial import VariantTrial

# Hypothesis leans toward each list's first entry, which would leave most options off.
VARIANTS = st.randoms(use_true_random=True).map(random_variant)


@drawn(VARIANTS, {INTERPRETER: 2, FASTEST_MODELLED: 1, FASTEST: 10, PORTABLE: 4})
def test_any_combination_of_options(runner, case):
    print("draw:", case)
    trial = VariantTrial(case, runner)
    trial.forward()
    trial.backward()
