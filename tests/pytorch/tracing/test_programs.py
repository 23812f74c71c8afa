"""What a trace compiles in, what it passes at launch, and what the mask analysis makes of it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sdpa_graph
from sdpa_graph.pytorch.tracing import callbacks, differentiable, trace
from sdpa_graph.pytorch.tracing.table import ALIASES, OPS
from tests.pytorch.support import GPU, INTERPRETER, on
from tests.pytorch.tracing.support import assert_matches

TABLE = torch.zeros(8, 512)

MASKS = {
    "causal": lambda n: lambda b, h, i, j: i + n >= j,
    "window": lambda n: lambda b, h, i, j: (i + n >= j) & (i + n - j < 3 * n),
    "two-sided window": lambda n: lambda b, h, i, j: (i - j).abs() <= n,
    "outside a window": lambda n: lambda b, h, i, j: ~(n < abs(j - i)),
    "prefix": lambda n: lambda b, h, i, j: (j < n) | (i >= j),
    "window by head": lambda n: lambda b, h, i, j: (i >= j) & (i - j < (h + 1) * n),
    "in int64": lambda n: lambda b, h, i, j: i.new_ones((), dtype=torch.bool) & (j.long() <= i + n),
    "length": lambda n: lambda b, h, i, j: j < torch.empty(n).shape[0],
}


def explained(mask_mod):
    """The plan of a forward and a backward node with this mask."""
    program, _, integers = trace(None, mask_mod)
    graph = sdpa_graph.pygraph(
        io_data_type=torch.bfloat16, intermediate_data_type=torch.float32, target="sm_90"
    )
    scalars = [graph.tensor_scalar(n, sdpa_graph.scalar_type.RUNTIME_PARAM) for n in integers]
    _, callback = callbacks(program, [], scalars)
    q, k, v, d_o = (graph.tensor((2, 8, 4096, 64)) for _ in range(4))
    o, stats = graph.sdpa(q, k, v, mask_mod=callback, generate_stats=True)
    o.set_output(True), stats.set_output(True)
    for gradient in graph.sdpa_backward(q, k, v, o, d_o, stats, mask_mod=callback):
        gradient.set_output(True)
    return graph.explain()


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_masks_with_run_time_integers_need_no_block_map(mask):
    first, second = trace(None, mask(5)), trace(None, mask(700))
    assert first.program == second.program
    assert first.integers != second.integers
    assert "classify_tiles" not in explained(mask(700))


def test_a_mask_that_is_no_interval_has_a_block_map():
    assert "fwd_classify_tiles" in explained(lambda b, h, i, j: (i - j) % 512 < 7)


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda n: lambda s, b, h, i, j: s * n + i * n - j / n,
        lambda n: lambda s, b, h, i, j: s + TABLE[n, (i - j).clamp(-n, n)],
        lambda n: lambda s, b, h, i, j: torch.where(i > n, s, -n) + s.new_full((), n),
        lambda n: lambda s, b, h, i, j: s + torch.zeros(n)[j] * torch.tensor(n / 3),
    ],
)
def test_other_ints_and_tensors_give_the_same_program(score_mod):
    assert trace(score_mod(3), None).program == trace(score_mod(7), None).program


@pytest.mark.parametrize(
    "operation",
    [
        lambda i: i // 7,
        lambda i: i % 7,
        lambda i: i**7,
        lambda i: i * 7,
        lambda i: i & 7,
        lambda i: i >> 7,
        lambda i: i + 1,
        lambda i: i + 2**31,
    ],
)
def test_ints_that_are_compiled_in(operation):
    assert trace(None, lambda b, h, i, j: operation(i) > j).integers == []


@on(INTERPRETER, GPU)
def test_a_moving_offset_gives_each_its_own_result_and_one_kernel(backend, device, compilations):
    for offset in (2, 40, -3, 16):

        def mask_mod(t, b, h, i, j, offset=offset):
            return (i + offset >= j) & (abs(i - j) < 2 * offset + 30)

        assert_matches(None, mask_mod, backend, device, queries=5, keys=70, batch=1)
        if offset == 2:
            compilations.clear()
    assert compilations == []


def test_a_tensor_is_captured_once_and_in_a_type_that_graphs_have():
    tensors = [
        torch.zeros(4, dtype=d) for d in (torch.int8, torch.int16, torch.float64, torch.half)
    ]
    mods = trace(
        lambda s, b, h, i, j: s + sum(x[i] * x[j] for x in tensors),
        lambda b, h, i, j: tensors[0][h] > 0,
    )
    assert [x.dtype for x in mods.tensors] == [torch.int32, torch.int32, torch.float32, torch.half]
    assert mods.tensors[3] is tensors[3]


def test_only_floats_that_reach_the_score_are_differentiable():
    added, compared, index, unused, in_mask = (torch.zeros(4) for _ in range(5))

    def score_mod(score, b, h, i, j):
        _ = unused[h]
        return torch.where(compared[h] > 0, score, added[index[h].long()])

    program, tensors, _ = trace(score_mod, lambda b, h, i, j: in_mask[h] > added[h])
    (position,) = differentiable(program)
    assert tensors[position] is added


def test_an_eager_trace_does_not_import_the_compiler_of_torch():
    script = (
        "import sys; from sdpa_graph.pytorch.tracing import trace;"
        "trace(lambda s, b, h, i, j: s * 0.5 + 3, None);"
        "sys.exit('sympy' in sys.modules or 'torch._dynamo' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_the_manual_lists_each_op_and_no_other():
    page = (Path(__file__).parents[3] / "docs/mods.md").read_text()
    section = page.split("## Ops")[1].split("A value also")[0]
    listed = set(re.findall(r"`(\w+)`", section)) - {"alpha", "rounding_mode"}
    ops = {name for name in OPS if name.isidentifier() and not name.startswith("_")}
    assert listed == ops - ALIASES.keys() - {"positive"}
