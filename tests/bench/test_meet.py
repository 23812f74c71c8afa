import os
from functools import partial

import pytest

from sdpa_graph.bench import meet
from sdpa_graph.bench.cases import Case, Mask, Pass, Shape
from sdpa_graph.bench.crew import Crew
from sdpa_graph.bench.entrants import Launch
from sdpa_graph.bench.machine import Machine
from sdpa_graph.bench.race import Race
from sdpa_graph.bench.results import CUDNN, FLASH, OURS, Entry
from sdpa_graph.harness.launch import Engine
from tests.bench.stand_ins import library

SHAPE = Shape(1, 2, 2, 16, 16, Mask.NONE, 0.25)
FORWARD, BACKWARD = (Case(kind, SHAPE) for kind in (Pass.BF16_FORWARD, Pass.BF16_BACKWARD))
ENGINE = Engine("reference", "cpu")


class DiesInForward:
    def build(self, case):
        return (
            [lambda _: Launch(partial(os._exit, 9))] if case == FORWARD else library().build(case)
        )


def new_race(faulty, turn):
    entrants = {name: library() for name in (OURS, CUDNN, FLASH)} | {faulty: DiesInForward()}
    return Race(Machine(ENGINE, "none", entrants), turn)


@pytest.mark.parametrize(("faulty", "survivors"), [(CUDNN, {OURS, FLASH}), (OURS, set())])
def test_a_crash_is_pinned_on_its_entrant_and_costs_no_other_row(faulty, survivors):
    entries = [Entry(case, (CUDNN, FLASH)) for case in (FORWARD, BACKWARD)]
    with Crew(partial(new_race, faulty), {meet._RACING: 1}) as crew:
        rows = meet.Meet(Machine(ENGINE, "none", {}), crew, with_stages=False).rows(entries, 0)
        forward, backward = sorted(rows, key=lambda row: row.case.kind.is_backward)
    assert forward.results.keys() == survivors
    assert forward.refusals[faulty].reason == "it crashed: its process died with status 9"
    assert bool(forward.failures) == (faulty == OURS)
    assert (len(backward.results), backward.failures) == (3, [])
