"""Each function of examples/variants.py, against the same thing in plain torch."""

import math

import pytest
import torch

from examples import variants
from examples.variants import CAP, EXAMPLES, FEATURES, LENGTH, MAX_DISTANCE, SCALE
from sdpa_graph.frontend.pygraph import compilation_of
from tests.support import checks
from tests.support.runners import GPU, INTERPRETER, on

every_example = pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.__name__)


def rotated(x, cos, sin):
    left, right = x.split(FEATURES // 2, -1)
    return (x * cos + torch.cat([-right, left], -1) * sin).to(x.dtype)


def in_torch(name, tensors, dtype):
    t = {
        n: x.to(dtype).requires_grad_() if x.is_floating_point() else x for n, x in tensors.items()
    }
    q, k, v = t["q"], t["k"], t["v"]
    j = torch.arange(LENGTH, device=q.device)
    i = j.view(-1, 1)
    if name == "rope":
        q, k = (rotated(x, tensors["cos"], tensors["sin"]) for x in (q, k))
    s = q @ k.mT * SCALE
    if name == "sigmoid_attention":
        return {"o": (s - math.log(LENGTH)).sigmoid() @ v}
    if name == "softcap":
        s = CAP * (s / CAP).tanh()
    if name == "relative_position":
        s = s + t["table"][:, (i - j).abs().clamp(max=MAX_DISTANCE - 1)]
    keep = {
        "document_mask": (t["documents"][:, None, :, None] == t["documents"][:, None, None])
        & (j <= i),
        "prefix_lm": (j <= i) | (j < t["prefixes"].view(-1, 1, 1, 1)),
        "rope": j <= i,
    }.get(name, j >= 0)
    o = s.masked_fill(~keep, -math.inf).softmax(-1) @ v
    leaves = {"dq": t["q"], "dk": t["k"], "dv": v, "d_table": t["table"]}
    gradients = torch.autograd.grad(o, list(leaves.values()), t["dO"], materialize_grads=True)
    gate = t["gate"].sigmoid() if name == "output_gate" else 1
    return {"o": o * gate, **dict(zip(leaves, gradients, strict=True))}


@on(INTERPRETER, *GPU)
@every_example
def test_it_is_within_twice_the_error_of_plain_torch(runner, example):
    tensors = variants.random_inputs(runner.device)
    graph, inputs = variants.build(example, tensors, runner.backend)
    runner.build(graph)
    results = graph(**inputs)
    exact, plain = (in_torch(example.__name__, tensors, t) for t in (torch.float64, torch.bfloat16))
    for name, got in results.items():
        checks.assert_within_twice_plain(name, got.double(), exact[name], plain[name].double())


@every_example
def test_it_takes_the_hopper_kernel_and_keeps_no_scores(example):
    graph, _ = variants.build(example, variants.random_inputs("cpu"), "reference")
    plan = compilation_of(graph).plan.kernels
    assert all(
        s.skeleton.family == "hopper" for s in plan.stages if s.name in ("fwd", "bwd_dq_dk_dv")
    )
    assert "fwd" in [stage.name for stage in plan.stages]
    # A table of distances is read as a square, but its rows overlap.
    squares = (buffer for buffer in plan.buffers if buffer.shape[-2:] == (LENGTH, LENGTH))
    assert all(buffer.span_bytes < LENGTH * LENGTH for buffer in squares)


def test_the_script_prints_each_plan(capsys):
    variants.main()
    assert capsys.readouterr().out.count(" plan for ") == len(EXAMPLES)
