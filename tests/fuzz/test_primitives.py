"""Random graphs of primitives: the fused kernels against the reference, which fuses nothing."""

import torch
from hypothesis import strategies as st

from tests.fuzz.draws import drawn
from tests.fuzz.random_primitives import RandomGraph
from tests.support.runners import FASTEST, INTERPRETER, REFERENCE


@drawn(st.randoms(use_true_random=True), {INTERPRETER: 2, FASTEST: 2}, effort=4)
def test_fusing_changes_no_result(runner, random):
    state, results = random.getstate(), []
    for each in (REFERENCE, runner):
        random.setstate(state)
        graph = RandomGraph(random, each)
        results.append({name: x.cpu() for name, x in graph.rig.run(graph.values).items()})
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
