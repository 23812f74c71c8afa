"""Random combinations of options, shapes, strides and types, against the float64 oracle."""

from random import Random

import pytest
from hypothesis import settings
from hypothesis import strategies as st

from tests.fuzz.draws import drawn
from tests.fuzz.random_attention import extreme_bias, random_variant
from tests.fuzz.random_mods import LONGEST, random_options
from tests.pytorch.support import GPU, on
from tests.pytorch.support import INTERPRETER as INTERPRETED
from tests.support.eager import assert_matches_eager
from tests.support.runners import FASTEST, FASTEST_MODELLED, INTERPRETER, PORTABLE
from tests.support.variant_trial import VariantTrial

# Hypothesis leans toward each list's first entry, which would leave most options off.
RANDOMS = st.randoms(use_true_random=True)


@drawn(RANDOMS, {INTERPRETER: 2, FASTEST_MODELLED: 1, FASTEST: 10, PORTABLE: 4})
def test_any_combination_of_options(runner, random):
    case = random_variant(random)
    print("draw:", case)
    trial = VariantTrial(case, runner)
    if case.bias is not None and random.random() < 0.7:
        trial = VariantTrial(case, runner, bias=extreme_bias(random, trial))
    trial.forward()
    trial.backward()


@on(INTERPRETED, GPU)
@pytest.mark.parametrize("seed", range(2 * settings().max_examples))
def test_mods_and_biases_of_extreme_numbers(backend, device, seed):
    random = Random(seed)
    shape = 2, 1, random.choice([1, 70, 70, 140]), random.choice([70, 140, LONGEST])
    assert_matches_eager(shape, backend, device, **random_options(random, shape, device))
