"""The inner API: a core graph is planned and launched with no pygraph, or is given one."""

import pytest
import torch

from sdpa_graph.backends.devices import CPU
from sdpa_graph.frontend.building.builder import Builder
from sdpa_graph.frontend.planning.compilation import Compilation
from sdpa_graph.frontend.planning.specializations import Specializations
from sdpa_graph.frontend.planning.targeting import Targeting
from sdpa_graph.frontend.pygraph import builder_of, compilation_of, pygraph_of
from sdpa_graph.nodes.attention import Sdpa
from sdpa_graph.nodes.dtypes import FLOAT, DataType
from sdpa_graph.nodes.errors import InvalidGraphError
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.tensor import Tensor
from tests.frontend.graphs import attention_inputs, doubling
from tests.support.recording_driver import RecordingDriver


def self_attention(length, dtype=FLOAT):
    """Its input is at position 0, and its output at 1."""
    builder = Builder(Graph("core", dtype, FLOAT, FLOAT, (), ()))
    x = builder.add_tensor(Tensor("x", (1, 2, length, 64)))
    results = builder.add_attention(Sdpa, dict.fromkeys("qkv", x), {}, {}, False, attn_scale=0.125)
    builder.update(results["O"], is_virtual=False, name="o")
    return builder.graph


def expected(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x)


def test_one_traced_plan_runs_other_lengths():
    targeting = Targeting.from_arguments(backend="interpreter")
    specializations, traced = Specializations(), []

    def plan(sizes):
        traced.append(sizes)
        return Compilation(self_attention(*sizes), targeting).plan.build()

    for length in (70, 75):
        executable, value_of = specializations.find("kind", [length], plan)
        x = torch.randn(1, 2, length, 64, generator=torch.Generator().manual_seed(length))
        o = torch.empty_like(x)
        executable = executable.resized(value_of)
        workspace = torch.empty(executable.workspace_bytes, dtype=torch.uint8)
        executable.run({0: x.data_ptr(), 1: o.data_ptr()}, workspace.data_ptr(), 0)
        torch.testing.assert_close(o, expected(x))
    assert len(traced) == 1


def test_a_core_graph_launches_what_its_pygraph_does(monkeypatch):
    gpu, targeting = RecordingDriver(monkeypatch), Targeting.from_arguments()
    core = self_attention(512, DataType.BFLOAT16)
    graph = pygraph_of(core, targeting)
    graph.build()
    alone = gpu.record(Compilation(core, targeting).plan.build(0), range(2))
    wrapped = gpu.record(compilation_of(graph).plan.executables[0], range(2))
    assert alone == wrapped
    assert graph.get_plan_name_at_index(0) == "hopper"


def test_a_pygraph_of_a_core_graph_has_its_target_and_runs():
    graph = pygraph_of(self_attention(9), Targeting.from_arguments("gfx942", "reference", 38))
    target = compilation_of(graph).plan.kernels.target
    assert (target.name, target.processors) == ("gfx942", 38)
    x = torch.randn(1, 2, 9, 64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(graph(x=x)["o"], expected(x))


def test_a_core_graph_is_validated_before_it_is_planned():
    compilation = Compilation(self_attention(-1), Targeting.from_arguments(backend="reference"))
    with pytest.raises(InvalidGraphError, match="size below 1"):
        compilation.plan.build(CPU)


def test_only_a_real_change_starts_a_new_compilation():
    graph, x, _ = doubling()
    first = compilation_of(graph)
    x.set_name("x")
    assert compilation_of(graph) is first
    x.set_name("z")
    assert compilation_of(graph).declared is builder_of(graph).graph is not first.declared


def test_a_tensor_that_a_failed_callback_made_stands_for_no_other():
    graph, arguments = attention_inputs()
    made = []

    def failing(_, score):
        made.append(score)
        raise KeyError

    with pytest.raises(KeyError):
        graph.sdpa(**arguments, score_mod=failing)
    graph.sdpa(**arguments, score_mod=lambda _, score: score)
    with pytest.raises(ValueError, match="belongs to another graph"):
        made[0].set_output(True)
