"""The host never waits for the GPU, and it launches and plans little."""

import pytest
import torch

from sdpa_graph.backends.triton import interpreter
from sdpa_graph.nodes.elements import Load
from sdpa_graph.pytorch.fp8 import calibration
from tests.pytorch.fp8.support import (
    assert_same,
    batch_of,
    module_of,
    recipes,
    repeatable,
    state_of,
    step,
)


@pytest.mark.parametrize(("recipe", "passes"), [("current", 2), ("delayed", 1)])
def test_the_kernels_of_a_step(recipe, passes, monkeypatch):
    module, batch = module_of(recipe, backend="interpreter"), batch_of("cpu", shape=(1, 2, 48, 32))
    step(module, batch)
    stages = []
    monkeypatch.setattr(
        interpreter.InterpretedExecutable, "_launch", lambda _, stage, *rest: stages.append(stage)
    )
    step(module, batch)
    # In each direction, the passes over its tensors and its numbers. Then the new history.
    assert sum(stage.name == "pointwise" for stage in stages) == 5
    reads = [x for stage in stages for x in stage.accesses if isinstance(x, Load)]
    assert sum(x.buffer.name == "query" and x.dtype.itemsize == 2 for x in reads) == passes


@pytest.mark.parametrize("layout", ["dense", "padded", "masked", "packed", "packed_with_gaps"])
@recipes("block", "delayed")
def test_a_new_size_needs_no_new_plan(recipe, layout, monkeypatch):
    plans, make = [], interpreter.InterpretedExecutable.__init__
    monkeypatch.setattr(interpreter.InterpretedExecutable, "run", lambda *_: None)
    monkeypatch.setattr(calibration, "has_history", lambda *_: True)
    monkeypatch.setattr(
        interpreter.InterpretedExecutable, "__init__", lambda *x: plans.append(x) or make(*x)
    )
    module, counts = module_of(recipe, backend="interpreter"), []
    for batch, length in [(11, 190), (12, 210), (13, 230)]:
        options, shape = {}, (batch, 2, length, 32)
        if layout.startswith("packed"):
            options, shape = {"cu_seqlens": torch.arange(batch + 1) * 9}, (length, 2, 32)
        if layout in ("padded", "packed_with_gaps"):
            options |= dict.fromkeys(("seqlens_q", "seqlens_kv"), torch.arange(batch))
        if layout == "masked":
            options = {"attn_mask": torch.zeros(batch, 1, length, length), "is_causal": True}
        step(module, batch_of("cpu", shape=shape), **options)
        counts.append(len(plans))
    assert counts == [counts[0]] * 3


@pytest.mark.gpu
@recipes()
def test_no_step_synchronises(recipe):
    module, batch = module_of(recipe, "cuda"), batch_of("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(4):
            step(module, batch, dropout_p=0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    amax = 0 if "block" in recipe else batch["q"].abs().max()
    assert (module.amax_history[0, :4] == amax).all()


@pytest.mark.gpu
@recipes("block", "current", "current_e4m3", "delayed", "delayed_forward")
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_cuda_graph_advances_the_scales(recipe, steps_before):
    plain, module, inputs = module_of(recipe, "cuda"), module_of(recipe, "cuda"), batch_of("cuda")
    for each in (plain, module) * steps_before:
        step(repeatable(each), inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step(repeatable(module), inputs)
    for seed in range(1, 4):
        batch = batch_of("cuda", seed, v=seed, d_o=0.1**seed)
        for name, x in batch.items():
            inputs[name].copy_(x)
        graph.replay()
        assert_same(outputs | state_of(module), step(repeatable(plain), batch) | state_of(plain))


@pytest.mark.gpu
@recipes("block", "delayed")
def test_compiling_to_cuda_graphs(recipe):
    torch.compiler.reset()
    plain, module = module_of(recipe, "cuda"), module_of(recipe, "cuda")
    compiled = repeatable(torch.compile(module, mode="reduce-overhead", fullgraph=True))
    for seed in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        batch = batch_of("cuda", seed, v=1 + seed / 3)
        found = step(compiled, batch) | state_of(module)
        assert_same(found, step(repeatable(plain), batch) | state_of(plain))
