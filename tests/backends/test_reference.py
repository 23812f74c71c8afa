"""What the reference back end promises beyond the numbers that every back end must give."""

import weakref

import pytest
import torch

from sdpa_graph.backends import reference
from sdpa_graph.backends.reference import ReferenceExecutable
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.passes.pipeline import lower
from tests.support.cases import add_backward, add_forward, rig_of
from tests.support.kinds import CAUSAL_PADDED_MQA, FP8_CAUSAL_PADDED_MQA
from tests.support.rig import Rig
from tests.support.runners import REFERENCE, Runner
from tests.support.trial import Trial


def test_a_long_chain_holds_only_a_few_values_at_a_time(monkeypatch):
    alive, counts, compute = weakref.WeakValueDictionary(), [], reference._compute

    def watched(value, operands):
        counts.append(len(alive))
        alive[len(counts)] = result = compute(value, operands)
        return result

    monkeypatch.setattr(reference, "_compute", watched)
    rig = Rig()
    x = rig.input("x", (4, 4))
    for _ in range(50):
        x = x + 1.0
    rig.output("y", x, (4, 4))
    assert (rig.run({"x": 0.0})["y"] == 50).all()
    assert len(counts) >= 50
    assert max(counts) <= 3


def test_autocast_does_not_narrow_an_fp32_matmul():
    rig = Rig()
    rig.output("c", rig.graph.matmul(rig.input("a", (8, 8)), rig.input("b", (8, 8))), (8, 8))
    with torch.autocast("cpu", torch.bfloat16):
        assert (rig.run({"a": 1 + 2.0**-15, "b": 1.0})["c"] == 8 + 2.0**-12).all()


def test_it_needs_no_workspace():
    rig = rig_of(add_backward, FP8_CAUSAL_PADDED_MQA)
    REFERENCE.build(rig.graph)
    assert rig.graph.get_workspace_size() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("add_nodes", [add_forward, add_backward])
@pytest.mark.parametrize("case", [CAUSAL_PADDED_MQA, FP8_CAUSAL_PADDED_MQA], ids=str)
def test_it_runs_on_gpu_memory_and_on_the_given_stream(case, add_nodes):
    runner = Runner("reference", "reference", "cuda", "reference")
    trial = Trial(case.but(layout="gapped"), runner)
    rig = rig_of(add_nodes, trial.case, runner)
    rig.load(trial.inputs())
    program = lower(compilation_of(rig.graph).declared)
    addresses = {
        position: rig.buffer(tensor.name).data_ptr()
        for position, tensor in enumerate(program.tensors)
        if tensor.needs_buffer
    }
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    executable = ReferenceExecutable(program, f"cuda:{torch.cuda.current_device()}")
    executable.run(addresses, 0, stream.cuda_stream)
    stream.synchronize()
    trial.check(rig.results())
