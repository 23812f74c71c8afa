"""Each verifier, on a pass that has been broken in one way."""

from dataclasses import replace

import pytest
import torch

from sdpa_graph.frontend import pygraph
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.nodes.dtypes import FLOAT, DataType
from sdpa_graph.nodes.elements import Load, scratch, slot, store
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.primitives import Input
from sdpa_graph.nodes.sizes import Tape
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.targets import TARGETS
from sdpa_graph.nodes.values import TRUE, ZERO, Pointwise, cast, walk
from sdpa_graph.passes import pipeline
from tests.passes.verifiers import VERIFIERS, BrokenPassError, verified
from tests.support.cases import rig_of
from tests.support.variants import Variant, add_backward

# Its work is the sums of dO * O, then dQ, then dK and dV.
CASE = Variant(torch.float8_e4m3fn, d=128, causal=True, deterministic=True)
SPARE = scratch("spare", FLOAT, (1,))
BREAKAGES = []


def breaks(name, message):
    """The function takes the result of the pass called `name`, and spoils it."""
    return lambda spoil: BREAKAGES.append(pytest.param(name, spoil, message, id=spoil.__name__))


def swapped(items, place, **changes):
    items = list(items)
    items[place] = replace(items[place], **changes)
    return tuple(items)


@breaks("infer", "lacks a dim or its strides")
def no_strides(graph):
    return replace(graph, tensors=swapped(graph.tensors, -1, stride=()))


@breaks("infer", "the declared data_type of tensor 'q' has changed")
def another_type(graph):
    return replace(graph, tensors=swapped(graph.tensors, 0, data_type=DataType.HALF))


@breaks("infer", "two tensors share a uid")
def one_uid_twice(graph):
    return replace(graph, tensors=swapped(graph.tensors, 0, uid=graph.tensors[1].uid))


def with_last_output(program, change):
    position = max(program.outputs)
    value = change(program.outputs[position])
    origins = {**program.origins, value: "added"}
    return replace(program, outputs={**program.outputs, position: value}, origins=origins)


@breaks("expand", "its outputs are not the graph's")
def an_output_is_lost(program):
    return replace(program, outputs=dict([*program.outputs.items()][1:]))


@breaks("expand", "is given as HALF")
def an_output_has_another_type(program):
    return with_last_output(program, lambda x: cast(x, DataType.HALF))


@breaks("expand", "a Pointwise of node 'added' needs the types that ADD takes")
def a_cast_is_missing(program):
    return with_last_output(program, lambda x: Pointwise(Op.ADD, x.dtype, (x, ZERO)))


@breaks("expand", "Slot is no primitive")
def an_element_among_primitives(program):
    return with_last_output(program, lambda x: x + slot("s"))


@breaks("expand", "which is no input")
def an_output_is_read(program):
    return with_last_output(program, lambda x: x + Input(max(program.outputs), x.shape, x.dtype))


@breaks("flatten", "it expands to another program")
def two_operands_change_places(graph):
    (node,) = graph.nodes
    at = max(n for n, step in enumerate(node.steps) if step.attributes.get("op") is Op.SUB)
    steps = swapped(node.steps, at, operands=node.steps[at].operands[::-1])
    return replace(graph, nodes=(replace(node, steps=steps),))


def with_dk(fused, change):
    """`change` gives new fields for dK's accumulation, from the region that has it."""
    work = swapped(fused.work, -1, dk=replace(fused.work[-1].dk, **change(fused.work[-1])))
    return replace(fused, work=work, node_names=dict.fromkeys(work, ("node",)))


def also_storing(fused, write):
    return with_dk(fused, lambda region: {"stores": (*region.dk.stores, write(region))})


@breaks("fuse", "reads '.*' before it is written")
def work_out_of_order(fused):
    return replace(fused, work=fused.work[::-1])


@breaks("fuse", "output 'dK' is never written")
def no_epilogue(fused):
    return with_dk(fused, lambda region: {"stores": ()})


@breaks("fuse", "'dK' is written 2 times")
def two_writers(fused):
    def again(region):
        (write,) = (x for x in region.dk.stores if x.buffer.name == "dK")
        return store(write.buffer, write.indices, write.value, mask=region.domain.j.in_range)

    return also_storing(fused, again)


@breaks("fuse", "'spare' is written and never read")
def an_idle_buffer(fused):
    return also_storing(fused, lambda region: store(SPARE, [ZERO], region.dk.result))


@breaks("fuse", "'q' is written, and is no output")
def an_input_is_written(fused):
    def overwrite(region):
        (q,) = (x for x in walk([region.dk.operand]) if isinstance(x, Load))
        return store(q.buffer, [ZERO] * 4, cast(region.dk.result, q.dtype))

    return also_storing(fused, overwrite)


@breaks("fuse", "has 'i' in its epilogue")
def a_summed_axis_outlives_its_sum(fused):
    return also_storing(fused, lambda region: store(SPARE, [region.domain.i], region.dk.result))


@breaks("fuse", "has 'acc' in its weights")
def a_sum_is_read_in_its_own_loop(fused):
    return with_dk(fused, lambda region: {"weight": region.dk.weight * region.dk.result})


@breaks("fuse", "Input is no element expression")
def a_primitive_among_elements(fused):
    return with_dk(fused, lambda region: {"weight": region.dk.weight * Input(0, (), FLOAT)})


@breaks("fuse", "'spare' has 1 axes, and 2 indices")
def too_many_indices(fused):
    return with_dk(fused, lambda region: {"operand": Load(SPARE, (ZERO, ZERO), TRUE)})


@breaks("fuse", "'spare' holds FLOAT, and is given INT32")
def a_store_of_another_type(fused):
    return also_storing(fused, lambda region: store(SPARE, [ZERO], ZERO))


def with_stage(plan, name, change):
    """`change` gives new fields for the spec of the stage called `name`, from that spec."""
    at = [stage.name for stage in plan.stages].index(name)
    spec = plan.stages[at].spec
    return replace(plan, stages=swapped(plan.stages, at, spec=replace(spec, **change(spec))))


def without(plan, name):
    return replace(plan, stages=tuple(stage for stage in plan.stages if stage.name != name))


@breaks("schedule", "stage 'bwd_dk_dv' reads 'rows', which no earlier stage writes")
def a_feed_is_not_filled(plan):
    return without(plan, "bwd_dot_do_o")


@breaks("schedule", "adds to 'amax_dK', which no earlier stage clears")
def nothing_is_cleared(plan):
    return without(plan, "clear")


@breaks("schedule", "no stage writes 'dQ'")
def a_stage_is_missing(plan):
    return without(plan, "bwd_dq")


@breaks("schedule", "hook 'loop.bounds' of stage 'bwd_dk_dv' mentions 'acc', which is no parameter")
def a_hook_reads_what_it_is_not_given(plan):
    hook = Hook(slot("acc"))
    return with_stage(plan, "bwd_dk_dv", lambda spec: {"loop": replace(spec.loop, bounds=hook)})


@breaks("schedule", "hook 'loop.bounds' .* has an interior, and is not told of edges")
def an_interior_is_never_chosen(plan):
    hook = Hook(ZERO, interior=ZERO)
    return with_stage(plan, "bwd_dk_dv", lambda spec: {"loop": replace(spec.loop, bounds=hook)})


@breaks("schedule", r"stage 'bwd_dk_dv' takes \d+ bytes of shared memory")
def a_ring_is_too_deep(plan):
    def deeper(spec):
        return {"feeds": replace(spec.feeds, q=spec.feeds.q.with_depth(64))}

    return with_stage(plan, "bwd_dk_dv", deeper)


@breaks("schedule", "TMA refuses the map 'feeds.q.source.map'")
def a_box_is_too_large(plan):
    def larger(spec):
        source = spec.feeds.q.source
        tensor_map = replace(source.map, box=(512, *source.map.box[1:]))
        feed = replace(spec.feeds.q, source=replace(source, map=tensor_map))
        return {"feeds": replace(spec.feeds, q=feed)}

    return with_stage(plan, "bwd_dk_dv", larger)


@breaks("schedule", "overlap in workspace, and are in use together")
def one_place_for_all(plan):
    vars(plan)["workspace_offsets"] = dict.fromkeys(plan.workspace_offsets, 0)
    return plan


@breaks("schedule", "stage 'clear' has 0 programs")
def an_empty_launch(plan):
    return replace(plan, stages=swapped(plan.stages, 0, programs=0))


def through_every_pass():
    graph = rig_of(add_backward, CASE).graph
    graph.to_json(expanded=True)
    pipeline.make_plan(pipeline.lower(compilation_of(graph).declared), TARGETS["sm_90"])


@pytest.mark.parametrize(("name", "spoil", "message"), BREAKAGES)
def test_a_broken_pass_is_caught(name, spoil, message, monkeypatch):
    module = pygraph if name == "flatten" else pipeline
    sound = getattr(module, name).__wrapped__  # which also shows that every test verifies it

    def broken(*arguments):
        return spoil(sound(*arguments))

    monkeypatch.setattr(module, name, verified(broken, VERIFIERS[module, name]))
    with pytest.raises(BrokenPassError, match=message):
        through_every_pass()


def test_sound_passes_are_let_through():
    through_every_pass()


def test_verifying_leaves_no_mark_on_a_plan_of_traced_sizes(monkeypatch):
    def guards():
        tape = Tape([CASE.b, CASE.s_q, CASE.s_kv])
        sizes = dict(zip((CASE.b, CASE.s_q, CASE.s_kv), tape.inputs, strict=True))
        graph = compilation_of(rig_of(add_backward, CASE).graph).inferred
        dims = [[sizes.get(n, n) for n in x.dim] for x in graph.tensors]
        tensors = (
            replace(x, dim=(dim[0], x.dim[1], *dim[2:]))
            for x, dim in zip(graph.tensors, dims, strict=True)
        )
        program = pipeline.lower(replace(graph, tensors=tuple(tensors)))
        pipeline.make_plan(program, TARGETS["sm_90"])
        return len(tape._guards)

    with_verifiers = guards()
    for module, name in VERIFIERS:
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
    assert guards() == with_verifiers > 0
