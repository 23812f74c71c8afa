import math

import pytest

from sdpa_graph.nodes.dtypes import INT32
from sdpa_graph.nodes.sizes import Tape, as_traced, gcd, least, length_of, never_one, run_of
from sdpa_graph.nodes.values import Parameter


def formula(a, b):
    tiles = -(-a // 128)
    return [tiles * b + 3, 1000 // b % 7, 5 - a, math.prod([a, b]), gcd(a, 48, b), least(a, b, 99)]


def test_a_replay_repeats_the_arithmetic():
    tape = Tape([300, 12])
    results = formula(*tape.inputs)
    assert [*map(as_traced, results)] == formula(300, 12)
    assert [*map(tape.replay([64, 40]), results)] == formula(64, 40)


@pytest.mark.parametrize(
    ("use", "alike", "unlike"),
    [
        (lambda n: n > 100, 101, 100),
        (lambda n: max(n, 64), 64, 63),
        (lambda n: n % 8 == 4, 12, 16),
        (lambda n: bool(n - 7), 8, 7),
        (lambda n: n.bit_length(), 511, 512),
        (lambda n: n in {300}, 300, 301),
        (lambda n: range(n), 300, 301),
        (lambda n: math.gcd(n, 8), 300, 308),
        (lambda n: n * 0.5, 300, 301),
        (lambda n: math.ceil(n / 128), 300, 301),
        (repr, 300, 301),
    ],
)
def test_whatever_could_steer_the_passes_becomes_a_condition(use, alike, unlike):
    tape = Tape([300])
    use(*tape.inputs)
    assert tape.replay([alike]) is not None
    assert tape.replay([unlike]) is None


def test_a_condition_guards_the_division_after_it():
    tape = Tape([4])
    (n,) = tape.inputs
    assert n
    assert as_traced(12 // n) == 3
    assert tape.replay([0]) is None


@pytest.mark.parametrize(("traced", "replayed"), [(1, 9), (9, 1)])
def test_a_size_that_is_never_one_is_no_broadcast(traced, replayed):
    tape = Tape([traced])
    n = never_one(*tape.inputs)
    assert all([n != 1, n > 1, n >= 2])
    assert not any([n == 1, n <= 1, n < 2])
    assert max(1, n) is length_of(run_of(3, n)) is n
    product = n * 5
    assert tape.replay([replayed])(product) == replayed * 5


def test_plans_do_not_share_values_that_hold_traced_sizes():
    (first,), (second,) = Tape([8]).inputs, Tape([8]).inputs
    values = [Parameter("rows", size, INT32) for size in (first, second, 8, first)]
    assert len(set(values)) == 3
    assert type(values[2].number) is int
