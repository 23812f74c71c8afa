"""A skeleton reads all of its spec and nothing else, and allocates what that describes."""

from collections import defaultdict
from dataclasses import fields
from functools import reduce

import pytest
import torch

from sdpa_graph import reduction_mode
from sdpa_graph.backends.triton import hook_module, toolchain
from sdpa_graph.backends.triton.compiler import compile_plan
from sdpa_graph.backends.triton.emit import emit
from sdpa_graph.backends.triton.request import request_for
from sdpa_graph.frontend.planning.plans import ExecutionPlan
from sdpa_graph.frontend.planning.targeting import Backend
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.nodes.specs.feeds import shared_bytes
from sdpa_graph.nodes.specs.spec import KernelSpec, Spec
from sdpa_graph.nodes.targets import TARGETS
from sdpa_graph.passes.pipeline import lower
from sdpa_graph.passes.schedule.hopper.limits import RESERVED_BYTES
from tests.backends.test_hopper_code import LLAMA, MAIN
from tests.support import int8_nodes
from tests.support.cases import BF16, E4M3, rig_of
from tests.support.sweeps import sweep
from tests.support.variants import Variant, add_backward, add_forward

pytestmark = pytest.mark.offline

SMALL = Variant(BF16, s_q=128, s_kv=256, d=64)
PADDED = SMALL.but(lengths=((1, 1), (1, 1)))
PAGED = LLAMA.but(pages=(16, 1))
FP8 = SMALL.but(dtype=E4M3)


def matmul_and_sums(rig, _case):
    product = rig.graph.matmul(*(rig.input(name, (2, 40, 40)) for name in "ab"))
    rig.output(
        "sums", rig.graph.reduction(product, reduction_mode.ADD).set_dim((2, 40, 1)), (2, 40, 1)
    )


def side_by_side(rig, _case):
    for name in "ab":
        rig.output(f"twice_{name}", rig.input(name, (40, 40)) * 2.0, (40, 40))


def ragged_blocks(rig, _case):
    graph, dim = rig.graph, (2, 1, 40, 8)
    starts = rig.input("starts", (3,), torch.int32)
    x = rig.input("x", dim)
    blocks = rig.output("blocks", graph.block_amax(x, 16, 2), (2, 1, 3, 8))
    b, h, row, column = (graph.gen_index(x, axis) for axis in range(4))
    for tensor in (x, rig.output("y", x / blocks[b, h, row // 16, column], dim)):
        tensor.set_ragged_offset(starts).set_ragged_offset_multiplier(8)


# Each is (nodes, case, whether portable). Between them, they take every branch on a setting.
SAMPLE = [
    (matmul_and_sums, SMALL, True),
    (side_by_side, SMALL, True),
    (ragged_blocks, SMALL, True),
    (add_forward, PADDED.but(pages=(16, 0), bias="ij", mask="document"), False),
    (add_forward, FP8.but(pages=(1, 1)), False),
    (add_backward, FP8.but(s_q=4096, bias="hij"), False),
    (add_backward, FP8.but(s_q=4096, d=256), False),
    (int8_nodes.add_forward, int8_nodes.Int8Case(), False),
    (add_forward, PADDED.but(s_q=1, cache_dtype=E4M3, pages=(16, 16), splits=2), True),
    (add_forward, SMALL.but(dtype=torch.float32), True),
    (add_backward, SMALL.but(dtype=torch.float32, bias="hi"), True),
]


def kinds_of(base):
    return {kind for child in base.__subclasses__() for kind in (child, *kinds_of(child))}


def parts_of(spec, path=()):
    yield path, spec
    for name, member in vars(spec).items():
        if isinstance(member, Spec):
            yield from parts_of(member, (*path, name))


def test_nothing_is_emitted_that_no_skeleton_reads(monkeypatch):
    asked = set()

    def noting(view, name):
        asked.add((id(view), name))
        return object.__getattribute__(view, name)

    read = defaultdict(set)
    monkeypatch.setattr(hook_module.SpecView, "__getattribute__", noting)
    for add_nodes, case, portable in SAMPLE:
        plan = rig_of(add_nodes, case).plan_for(portable=portable)
        for stage in plan.stages:
            request = request_for(stage, emit(stage), plan.target)
            module = hook_module.load_hooks(request.hook_source)
            asked.clear()
            toolchain.translate(request)
            names = set(asked)
            for path, part in parts_of(stage.spec):
                view = reduce(lambda view, name: getattr(view, name).value, path, module)
                read[type(part)] |= {name for owner, name in names if owner == id(view)}

    assert read.keys() >= {kind for kind in kinds_of(Spec) if not kind.__subclasses__()}
    unread = {kind: {x.name for x in fields(kind)} - names for kind, names in read.items()}
    assert {kind: names for kind, names in unread.items() if names} == {}


def test_a_setting_that_the_spec_lacks_is_an_error_and_no_fallback(monkeypatch):
    def misspelt(stage):
        source = emit(stage)
        return type(source)(source.text.replace("has_lower_edge", "has_edge"), source.arguments)

    monkeypatch.setattr("sdpa_graph.backends.triton.compiler.emit", misspelt)
    program = lower(compilation_of(rig_of(add_forward, SMALL).graph).declared)
    plan = ExecutionPlan(program, TARGETS["sm_90"], Backend.TRITON, portable=False)
    with pytest.raises(TypeError, match="reads 'has_lower_edge', which ForwardSpec does not have"):
        plan.compile()


def test_each_skeleton_has_a_spec_of_its_own():
    kinds = [kind for kind in kinds_of(KernelSpec) if "skeleton" in vars(kind)]
    for kind in kinds:
        kernel = hook_module.load_skeleton(kind.skeleton)
        assert kernel.fn.__annotations__["K"] == kind.__name__


@pytest.mark.parametrize("add_nodes", [add_forward, add_backward])
@pytest.mark.parametrize("case", sweep([*MAIN, PAGED], quick=[LLAMA]), ids=str)
def test_a_kernel_takes_the_shared_memory_that_its_spec_describes(case, add_nodes):
    plan = rig_of(add_nodes, case).plan
    for stage, binary in zip(plan.stages, compile_plan(plan), strict=True):
        if stage.tensor_maps:
            assert 0 <= binary.shared_bytes - shared_bytes(stage.spec) <= RESERVED_BYTES
