"""The commands take the graphs that `record` gives of block scaling."""

import pytest
import torch

import sdpa_graph
from tests.cli.running import cli


def recorded(is_packed):
    """The quantiser of the operands, forward, that of the gradient, and backward."""
    shape = (40, 2, 32) if is_packed else (2, 2, 20, 32)
    leaves = [
        torch.empty(shape, dtype=torch.bfloat16, device="meta").requires_grad_() for _ in "qkv"
    ]
    starts = torch.empty(3, dtype=torch.int32, device="meta")
    options = {"cu_seqlens": starts, "max_seqlen": 30} if is_packed else {}
    with sdpa_graph.record("sm_90") as graphs:
        o = sdpa_graph.Fp8Attention("block")(*leaves, is_causal=True, **options)
        o.backward(torch.empty_like(o))
    assert len(graphs) == 4
    return graphs


@pytest.mark.parametrize("is_packed", [False, True])
def test_they_run_as_the_reference_does(saved, is_packed):
    for graph in recorded(is_packed):
        result = cli("run", saved(graph), "--backend interpreter --check")
        assert result.exit_code == 0, result.output


def test_they_are_drawn_and_are_not_in_cudnn(saved, tmp_path):
    for graph in recorded(is_packed=False):
        path = saved(graph)
        assert sdpa_graph.from_json(path.read_text()).to_json() == graph.to_json()
        for view in ("nodes", "primitives"):
            result = cli("explain", path, "--svg", tmp_path / "graph.svg", f"--view {view}")
            assert result.exit_code == 0, result.output
        assert "is not in cuDNN" in cli("validate", path, "--rules cudnn").output
