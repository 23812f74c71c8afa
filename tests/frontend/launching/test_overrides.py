"""Shapes that a call gives in place of the declared ones, and workspaces that are too small."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import sdpa_graph as sg
from tests.frontend.graphs import doubling, new_graph
from tests.support.recording_driver import RecordingDriver
from tests.support.runners import CPU, FASTEST, INTERPRETER, on

UIDS = Q, K, V, OUT = range(4)


def attention_graph(runner, b=1, s_q=8, s_kv=16, h=2, d=64, **options):
    graph = new_graph(torch.float16, backend=runner.backend, **options)
    q, k, v = (graph.tensor((b, h, s, d), uid=n) for n, s in enumerate((s_q, s_kv, s_kv)))
    o, _ = graph.sdpa(q, k, v, attn_scale=0.125, generate_stats=False)
    o.set_output(True).set_uid(OUT)
    graph.build()
    return graph


def buffers(runner, b, s_q, s_kv):
    """In BSHD memory, which is not the declared layout."""
    generator = torch.Generator().manual_seed(0)
    noise = (torch.randn(b, s, 2, 64, generator=generator) for s in (s_q, s_kv, s_kv, s_q))
    return [x.half().to(runner.device).transpose(1, 2) for x in noise]


def overrides_for(tensors):
    return {
        "override_uids": UIDS,
        "override_shapes": [x.shape for x in tensors],
        "override_strides": [x.stride() for x in tensors],
    }


def assert_is_attention(q, k, v, o):
    exact = scaled_dot_product_attention(q.double(), k.double(), v.double())
    torch.testing.assert_close(o.double(), exact, atol=2e-3, rtol=0)


def workspace_of(size, runner):
    return torch.full((size + 64,), 7, dtype=torch.uint8, device=runner.device)


@on(*CPU, FASTEST)
def test_each_call_runs_with_its_own_dims_and_strides(runner):
    graph = attention_graph(runner)
    for shape in ((2, 70, 33), (1, 3, 150), (2, 70, 33)):
        tensors = buffers(runner, *shape)
        overrides = overrides_for(tensors)
        workspace = workspace_of(graph.get_workspace_size(**overrides), runner)
        graph.execute(dict(enumerate(tensors)), workspace, **overrides)
        assert_is_attention(*tensors)
    declared = [x.contiguous() for x in buffers(runner, 1, 8, 16)]
    graph.execute(dict(enumerate(declared)), workspace)
    assert_is_attention(*declared)


@pytest.mark.gpu
def test_a_longer_sequence_compiles_nothing_and_is_captured_at_first_sight(compilations):
    graph = attention_graph(FASTEST, b=2, s_q=200, s_kv=200, is_override_shape_enabled=True)
    compilations.clear()
    tensors, captured = buffers(FASTEST, 3, 500, 333), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        graph.execute(tensors, None, tensor_uids=UIDS, **overrides_for(tensors))
    captured.replay()
    assert_is_attention(*tensors)
    assert not compilations


@on(*CPU, FASTEST)
def test_a_ragged_tensor_keeps_its_strides_when_it_is_given_three(runner):
    graph = new_graph(torch.float16, backend=runner.backend)
    offsets = graph.tensor((2, 1, 1, 1), data_type=torch.int64, uid=4)
    # INT64, as torch.randint makes them.
    lengths = [graph.tensor((1, 1, 1, 1), data_type=torch.int64, uid=uid) for uid in (5, 6)]
    q = graph.tensor((1, 2, 4, 64), (128, 64, 128, 1), ragged_offset=offsets, uid=Q)
    k, v = (graph.tensor((1, 2, 16, 64), (2048, 64, 128, 1), uid=uid) for uid in (K, V))
    padding = dict(zip(("seq_len_q", "seq_len_kv"), lengths, strict=True), use_padding_mask=True)
    o, _ = graph.sdpa(q, k, v, attn_scale=0.125, generate_stats=False, **padding)
    o.set_output(True).set_dim(q.get_dim()).set_stride(q.get_stride())
    o.set_ragged_offset(offsets).set_uid(OUT)
    graph.build()

    tensors = buffers(runner, 1, 150, 16)
    numbers = [torch.tensor(x, device=runner.device) for x in ([0, 150 * 128], [150], [16])]
    overrides = [Q, OUT], [(1, 2, 150, 64)] * 2, [(128, 64, 1)] * 2
    workspace = workspace_of(graph.get_workspace_size(None, *overrides), runner)
    graph.execute(dict(enumerate(tensors + numbers)), workspace, None, *overrides)
    assert_is_attention(*tensors)


@on(INTERPRETER, FASTEST)
def test_keys_are_not_split_into_a_workspace_that_cannot_hold_the_parts(runner):
    graph = attention_graph(runner, s_kv=1024)
    assert "fwd_splitkv" in graph.explain()
    tensors = [x.contiguous() for x in buffers(runner, 1, 8, 1024)]
    graph.execute(dict(enumerate(tensors)), None)
    assert_is_attention(*tensors)


@on(INTERPRETER, FASTEST)
def test_an_address_is_taken_to_hold_only_the_size_that_was_asked_for(runner):
    graph, tensors = attention_graph(runner), buffers(runner, 1, 8, 1024)
    assert graph.get_workspace_size() == 0
    guard = workspace_of(2**16, runner)
    graph.execute(dict(enumerate(tensors)), guard.data_ptr(), **overrides_for(tensors))
    assert_is_attention(*tensors)
    assert (guard == 7).all()

    assert 0 < graph.get_workspace_size(**overrides_for(tensors)) <= 2**16
    graph.execute(dict(enumerate(tensors)), guard.data_ptr(), **overrides_for(tensors))
    assert_is_attention(*tensors)
    assert (guard != 7).any()


def lengths(s_q, s_kv, b=2, h=2, d=64):
    dims = [(b, h, s, d) for s in (s_q, s_kv, s_kv, s_q)]
    return None, UIDS, dims, [(h * s * d, s * d, d, 1) for _, _, s, _ in dims]


def launched(gpu, graph, overrides=(None,)):
    size, gpu.launched = graph.get_workspace_size(*overrides), []
    graph.execute({uid: uid + 1 << 32 for uid in UIDS}, 1 << 50, *overrides)
    return size, gpu.launched


def test_a_growing_cache_is_planned_a_few_times_and_runs_as_if_it_were_declared(monkeypatch):
    gpu = RecordingDriver(monkeypatch)
    graph = attention_graph(FASTEST, b=2, s_q=1, s_kv=5000)
    found = {keys: launched(gpu, graph, lengths(1, keys)) for keys in range(600, 4000, 17)}
    assert gpu.plans <= 5
    for keys in (600, 1603, 3983):
        assert found[keys] == launched(gpu, attention_graph(FASTEST, b=2, s_q=1, s_kv=keys))


def test_another_head_size_keeps_the_kernels_that_it_would_have_if_declared(monkeypatch):
    gpu = RecordingDriver(monkeypatch)
    graph = attention_graph(FASTEST, b=2, s_q=200, s_kv=200)
    for h, d in ((2, 128), (6, 48), (6, 128)):
        declared = attention_graph(FASTEST, b=2, s_q=300, s_kv=400, h=h, d=d)
        assert launched(gpu, graph, lengths(300, 400, h=h, d=d)) == launched(gpu, declared)


@pytest.mark.parametrize("is_built", [False, True])
def test_each_shape_of_a_specialization_reports_its_own_workspace(is_built):
    def normalising(rows):
        graph = new_graph(backend="interpreter")
        x = graph.tensor((rows, 2000), uid=0)
        (x / graph.reduction(x, sg.reduction_mode.ADD).set_dim((rows, 1))).set_output(True)
        graph.validate()
        return graph

    graph = normalising(4)
    if is_built:
        graph.build()
    for rows in (35, 37, 90):
        overrides = [0, 1], [(rows, 2000), (rows, 1)], [(2000, 1), ()]
        size = graph.get_workspace_size(None, *overrides)
        assert size == normalising(rows).get_workspace_size() > 0


@on(INTERPRETER)
def test_a_shape_near_a_valid_one_is_still_checked(runner):
    graph, tensors = attention_graph(runner), buffers(runner, 2, 20, 33)
    overrides = overrides_for(tensors)
    graph.execute(dict(enumerate(tensors)), None, **overrides)
    overrides["override_shapes"][V] = 2, 2, 32, 64
    with pytest.raises(sg.InvalidGraphError, match=r"33.*32|32.*33"):
        graph.execute(dict(enumerate(tensors)), None, **overrides)
    with pytest.raises(ValueError, match=r"but dim \(2, 2, 34, 64\) with stride"):
        graph.execute(dict(enumerate(tensors)), None, **overrides_for(buffers(runner, 2, 20, 34)))


def test_overrides_may_be_arrays_or_empty():
    graph, x, y = doubling()
    graph.build()
    source, result = torch.arange(40.0), torch.zeros(40)
    graph.execute({x: source, y: result}, None, None, [], [], [])
    assert result.count_nonzero() == 31
    graph.execute({x: source, y: result}, None, None, np.array([0]), np.array([[5, 8]]), [[8, 1]])
    assert torch.equal(result, 2 * source)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        (([0], [[4, 8]], None), ValueError, "have 1, 1 and 0 entries"),
        (([3], [[4, 8]], [[8, 1]]), ValueError, "3, which is the uid of no tensor"),
        (([0, 0], [[4, 8]] * 2, [[8, 1]] * 2), ValueError, "names a tensor twice"),
        (([0], [4, 8], [8, 1]), TypeError, "each entry of override_shapes"),
        (([0], [[5, 8]], [[8, 1]]), ValueError, "has 128 bytes, but dim"),
        (([7], [[2, 8]], [[8, 1]]), sg.InvalidGraphError, r"the inputs give \(4, 8\)"),
        (([0], [[0, 8]], [[8, 1]]), sg.cudnnGraphNotSupportedError, "size below 1"),
    ],
)
def test_bad_overrides_are_refused_before_anything_is_written(overrides, error, message):
    graph, x, y = doubling()
    graph.build()
    result = torch.zeros(32)
    with pytest.raises(error, match=message):
        graph.execute({x: torch.ones(32), y: result}, None, None, *overrides)
    assert not result.any()


@pytest.mark.parametrize("uids", [[0], [0, 0], [0, 7, 9]])
def test_a_list_of_buffers_needs_a_uid_for_each(uids):
    graph, _, _ = doubling()
    graph.build()
    with pytest.raises(ValueError, match="each of 2 buffers needs its own uid"):
        graph.execute([torch.ones(32), torch.ones(32)], tensor_uids=uids)
