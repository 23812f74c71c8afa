"""What only a GPU can show: index width, grid limits, streams and CUDA graphs."""

from contextlib import contextmanager

import pytest
import torch

import sdpa_graph
from tests.frontend.graphs import doubling
from tests.support.cases import add_backward, add_forward, rig_of
from tests.support.kinds import FP8_PADDED, FP8_PLAIN, ONE_TOKEN, PADDED, PLAIN
from tests.support.runners import ALL, GPU, cases_on, on
from tests.support.trial import Trial

either_direction = pytest.mark.parametrize(
    "add_nodes", [add_forward, add_backward], ids=["forward", "backward"]
)


@contextmanager
def handle_on(stream):
    handle = sdpa_graph.create_handle()
    sdpa_graph.set_stream(handle=handle, stream=stream.cuda_stream)
    yield handle
    sdpa_graph.destroy_handle(handle)


@on(*GPU)
def test_offsets_past_two_to_the_31(runner):
    case = PLAIN.but(s_q=130, s_kv=130, layout="far_rows")
    Trial(case.but(laid_out=("k", "O")), runner).forward()
    Trial(case.but(laid_out=("v", "dQ")), runner).backward()


@cases_on((GPU, [ONE_TOKEN.but(b=65536), ONE_TOKEN.but(heads=(65536,) * 3)]))
def test_more_batches_or_heads_than_a_grid_axis_holds(runner, case):
    trial = Trial(case, runner)
    assert torch.equal(trial.forward()["O"], trial.data["v"])
    assert torch.equal(trial.run(add_backward)["dV"], trial.data["dO"])


@cases_on((GPU, [PADDED.but(s_q=2048, s_kv=2048), FP8_PADDED.but(s_q=2048, s_kv=2048)]))
@either_direction
def test_the_first_call_is_captured_and_replays_at_other_lengths(runner, case, add_nodes):
    # With seed 0, a weight that makes a quarter of amax_dV lies on a tie between two FP8 numbers.
    short, long = (Trial(case.but(lengths=((n, n - 7),) * 2), runner, seed=1) for n in (16, 2000))
    rig = rig_of(add_nodes, short.case, runner)
    rig.load(short.inputs())
    captured, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with handle_on(stream) as handle, torch.cuda.graph(captured, stream=stream):
        rig.launch(handle)
    assert all(x.isnan().all() for x in rig.results().values()), "a stage ran during capture"
    for trial in (long, short):
        rig.load(trial.inputs())
        captured.replay()
        trial.check(rig.results())


@on(*GPU)
@either_direction
def test_every_stage_runs_on_the_stream_of_the_handle(runner, add_nodes):
    trial = Trial(PLAIN, runner)
    rig, inputs = rig_of(add_nodes, PLAIN, runner), trial.inputs()
    rig.load({name: torch.full_like(x, torch.nan) for name, x in inputs.items()})
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with handle_on(stream) as handle, torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # a stage on another stream would run before its inputs come
        rig.load(inputs)
        rig.launch(handle)
    torch.cuda.synchronize()
    trial.check(rig.results())


@pytest.mark.gpu
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_kernel_that_starts_early_sees_all_that_came_before_it(is_captured):
    """Each kernel reads what the last one wrote, and overwrites what that one read."""
    graph, x, y = doubling((2**12, 2**10), backend="triton")
    graph.build()
    buffers, links = [torch.ones(2**22, device="cuda") for _ in range(2)], 40

    def chain():
        for link in range(links):
            source, result = buffers[link % 2], buffers[1 - link % 2]
            graph.execute({x: source, y: result}, None)
            result.copy_(result.flip(0))  # a kernel that knows nothing of early starts
            graph.execute({x: result, y: source}, None)
            graph.execute({x: source, y: result}, None)

    if is_captured:
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            chain()
        captured.replay()
    else:
        torch.cuda._sleep(20_000_000)  # so that the launches queue up
        chain()
    assert (buffers[0] == 8.0**links).all()


@cases_on((ALL, [FP8_PLAIN.but(s_q=20, s_kv=40)]))
@either_direction
def test_a_second_call_owes_nothing_to_the_first(runner, case, add_nodes):
    """The sums and amaxes of the first call are still in memory, and are larger."""
    trial = Trial(case, runner)
    rig, inputs = rig_of(add_nodes, case, runner), trial.inputs()
    rig.run(inputs | {"descale_q": 3 * inputs["descale_q"], "descale_v": 9 * inputs["descale_v"]})
    rig.load(inputs, poison=False)
    rig.launch()
    trial.check(rig.results())
