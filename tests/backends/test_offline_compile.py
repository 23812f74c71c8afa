"""Kernels compile for each target with no GPU present."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from sdpa_graph.backends import SharedMemoryError
from sdpa_graph.backends.triton import compiler
from sdpa_graph.backends.triton.compiler import compile_plan
from sdpa_graph.frontend.planning.plans import ExecutionPlan
from sdpa_graph.frontend.planning.targeting import Backend
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.nodes.targets import TARGETS
from sdpa_graph.passes.pipeline import lower
from tests.frontend.graphs import doubling
from tests.support import variants
from tests.support.cases import BF16, E4M3, E5M2, FP16, Case, add_backward, add_forward, rig_of
from tests.support.plans import settings_of
from tests.support.rig import Rig
from tests.support.sweeps import slow
from tests.support.variants import Variant

pytestmark = pytest.mark.offline

LENGTHS = ((1, 1), (1, 1))


def compiled(plan):
    """Each stage's binary by name, once it is clear that all of them fit the target."""
    binaries = dict(zip((stage.name for stage in plan.stages), compile_plan(plan), strict=True))
    for name, binary in binaries.items():
        assert binary.image.startswith(b"\x7fELF"), name
        assert binary.shared_bytes <= plan.target.shared_memory, name
    return binaries


def attention_kernel(binaries):
    return binaries.get("fwd") or binaries["bwd_dq_dk_dv"]


# The widest heads go to the targets with the least shared memory.
PORTABLE_SAMPLE = [
    ("sm_80", add_backward, Case(BF16, d=128, causal=True)),
    ("sm_86", add_backward, Case(FP16, d=256)),
    ("sm_89", add_forward, Case(E4M3, d=256, lengths=LENGTHS)),
    ("sm_90", add_backward, Case(E4M3, d=96, heads=(4, 2, 2))),
    ("sm_100", add_forward, Case(E5M2, d=128, causal=True)),
    ("sm_120", add_forward, Case(BF16, d=256)),
    ("gfx942", add_backward, Case(BF16, d=128, causal=True)),
    ("gfx942", add_forward, Case(E4M3, d=64)),
    ("gfx950", add_forward, Case(FP16, d=40, d_v=72, layout="odd")),
    ("gfx950", add_forward, Case(BF16, d=128)),
]


def test_the_sample_covers_every_target():
    assert {target for target, _, _ in PORTABLE_SAMPLE} == TARGETS.keys()


@pytest.mark.parametrize(
    ("target", "add_nodes", "case"),
    PORTABLE_SAMPLE,
    ids=[f"{target}-{add.__name__}-{case}" for target, add, case in PORTABLE_SAMPLE],
)
def test_portable_kernels_fit_their_target_and_use_its_matrix_units(target, add_nodes, case):
    plan = rig_of(add_nodes, case).plan_for(target, portable=True)
    assembly = attention_kernel(compiled(plan)).assembly
    assert target in assembly
    assert ("mma" if plan.target.is_nvidia else "v_mfma") in assembly


EVERY_OPTION = Variant(
    heads=(4, 2, 2),
    lengths=LENGTHS,
    ragged="gaps",
    has_totals=True,
    layout="bshd",
    left=9,
    mask="document",
    bias="hij",
    alibi="built_in",
    sink=True,
    dropout="random",
    score_mod="relative",
)


@pytest.mark.parametrize("add_nodes", [variants.add_forward, slow(variants.add_backward)])
def test_the_hopper_kernels_compile_with_every_option(add_nodes):
    plan = rig_of(add_nodes, EVERY_OPTION).plan
    assert "wgmma.mma_async" in attention_kernel(compiled(plan)).assembly


@pytest.mark.parametrize(
    ("target", "add_nodes", "case"),
    [
        slow("sm_86", variants.add_backward, Variant(torch.float32, d=512, deterministic=True)),
        ("gfx942", variants.add_forward, Variant(s_q=2, d=576, d_v=512, pages=(16, 16), splits=2)),
    ],
    ids=["sm_86", "gfx942"],
)
def test_the_widest_heads_fit_the_smallest_targets(target, add_nodes, case):
    assert compiled(rig_of(add_nodes, case).plan_for(target))


@pytest.mark.parametrize("add_nodes", [variants.add_forward, slow(variants.add_backward)])
def test_a_gather_by_the_scores_compiles(add_nodes):
    def by_sign(g, s):
        return s + rig.input("table", (2,))[g.identity(s > 0.0).set_data_type(torch.int32)]

    rig = Rig()
    add_nodes(rig, Variant(s_q=16, d=32), score_mod=by_sign)
    assert compiled(rig.plan)


def test_tiles_shrink_if_the_estimate_of_shared_memory_was_too_low():
    graph = rig_of(add_forward, Case(BF16, s_q=128, d=128)).graph
    hopeful = replace(TARGETS["gfx942"], shared_memory=2**14, tile_fraction=4.0)
    plan = ExecutionPlan(
        lower(compilation_of(graph).declared), hopeful, Backend.TRITON, portable=True
    )
    with pytest.raises(SharedMemoryError, match="and gfx942 has 16384"):
        compile_plan(plan.kernels)
    plan.compile()
    assert compiled(plan.kernels)


def test_a_hopper_kernel_that_does_not_fit_leaves_the_portable_tiles_their_size():
    rig = rig_of(add_forward, Case(BF16, s_q=4096, s_kv=4096, d=128))
    plan = ExecutionPlan(
        lower(compilation_of(rig.graph).declared), TARGETS["sm_90"], Backend.TRITON, False
    )

    def only_portable(kernels):
        if kernels.family == "hopper":
            raise SharedMemoryError("too large")
        return settings_of(kernels.stages[-1])

    with pytest.warns(RuntimeWarning, match="too large"):
        settings = plan._with_fallback(only_portable)
    assert settings == settings_of(rig.plan_for(portable=True).stages[-1])


def test_a_fresh_process_compiles_its_stages_side_by_side(tmp_path):
    """Each stage's thread is then the first to import some part of Triton."""
    script = """
from sdpa_graph.backends.triton.compiler import compile_plan
from tests.support.cases import E4M3, Case, add_forward, rig_of
assert len(compile_plan(rig_of(add_forward, Case(E4M3)).plan)) > 1
"""
    empty_store = {"SDPA_GRAPH_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | empty_store, check=True)


@pytest.mark.parametrize("targets", ["gfx950 gfx942", slow("gfx942 gfx950")])
def test_each_amd_target_converts_fp8_its_own_way_in_one_process(targets, tmp_path):
    script = """
import sys
from sdpa_graph.backends.triton.compiler import compile_plan
from tests.support.cases import E4M3, Case, add_forward, rig_of
for target in sys.argv[1:]:
    binaries = compile_plan(rig_of(add_forward, Case(E4M3, d=64)).plan_for(target))
    assert any("v_cvt_scalef32" in x.assembly for x in binaries) == (target == "gfx950")
"""
    empty_store = {"SDPA_GRAPH_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", script, *targets.split()]
    subprocess.run(command, env=os.environ | empty_store, check=True)


def test_a_build_from_the_store_imports_nothing_slow(tmp_path):
    script = """
import sys
from tests.frontend.graphs import doubling
doubling()[0].compile()
print(*sorted({"networkx", "torch", "triton"} & sys.modules.keys()))
"""
    command, own_store = [sys.executable, "-c", script], {"SDPA_GRAPH_CACHE_DIR": str(tmp_path)}
    imported = [subprocess.check_output(command, env=os.environ | own_store) for _ in range(2)]
    assert [names.split() for names in imported] == [[b"triton"], []]


@pytest.mark.parametrize("target", [name for name, x in TARGETS.items() if x.is_nvidia])
def test_a_kernel_that_may_start_early_first_waits_for_the_one_before_it(target):
    (binary,) = compile_plan(compilation_of(doubling(target=target)[0]).plan.kernels)
    first = binary.assembly.partition(".entry")[2].partition("{")[2].split()[0]
    assert (first == "griddepcontrol.wait;") == (target in ("sm_90", "sm_100", "sm_120"))
    assert TARGETS[target].overlaps_launches == ("griddepcontrol" in binary.assembly)


@pytest.mark.parametrize(
    ("add_nodes", "case"),
    [
        (add_forward, Case(E4M3, d=128)),
        (variants.add_forward, Variant(BF16, d=64, lengths=LENGTHS)),
    ],
)
def test_each_role_of_the_hopper_forward_waits_before_it_touches_memory(add_nodes, case):
    plan = rig_of(add_nodes, case).plan_for("sm_90")
    kernel = attention_kernel(compiled(plan)).assembly.partition(".entry")[2].partition("{")[2]
    assert kernel.count("griddepcontrol.wait") == len(plan.stages[-1].spec.roles.warps) + 1
    for part in kernel.split("setmaxnreg"):  # a role begins by taking its registers
        assert not re.search(r"\w\.global\b", part.partition("griddepcontrol.wait")[0])


def test_a_large_batch_of_paged_caches_leaves_each_thread_all_its_registers():
    case = Variant(BF16, b=64, heads=(8, 8, 8), s_q=1, s_kv=2048, d=128, pages=(16, 16))
    plan = rig_of(variants.add_forward, case.but(lengths=((1,) * 64,) * 2)).plan
    assert ".maxnreg 255" in attention_kernel(compiled(plan)).assembly


def test_a_kernel_must_also_fit_the_tensor_memory_of_sm_100(monkeypatch):
    plan = rig_of(add_forward, Case(E5M2, d=128, causal=True)).plan_for("sm_100")
    columns = compiled(plan)["fwd"].tensor_memory_columns
    assert 0 < columns <= 512
    monkeypatch.setattr(compiler, "_TENSOR_MEMORY_COLUMNS", columns - 1)
    with pytest.raises(SharedMemoryError, match=f"needs {columns} columns of tensor memory"):
        compile_plan(plan)
