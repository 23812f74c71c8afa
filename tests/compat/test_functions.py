import pytest
import torch

import sdpa_graph as cudnn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def doubling(handle, x):
    with cudnn.graph(handle, io_data_type=x.dtype) as (graph, tensors):
        tensors.append(graph.tensor_like(x))
        tensors.append(graph.mul(tensors[0], 2.0).set_output(True))
    return graph, tensors


def test_graph_has_cudnn_s_default_types_and_builds_nothing():
    with cudnn.graph(cudnn.create_handle()) as (graph, tensors):
        x = graph.tensor((4, 8))
        inner = graph.exp(x)
        graph.neg(inner).set_output(True)
    assert (tensors, graph.get_execution_plan_count()) == ([], 0)
    graph.validate()
    assert x.get_data_type() is cudnn.data_type.HALF
    assert inner.get_data_type() is cudnn.data_type.FLOAT


def test_graph_passes_its_handle_on():
    handle = cudnn.create_handle()
    cudnn.destroy_handle(handle)
    with pytest.raises(RuntimeError, match="destroyed"):
        doubling(handle, torch.ones(4))


@pytest.mark.parametrize("modes", [{}, {"heur_modes": [cudnn.heur_mode.A, cudnn.heur_mode.B]}])
def test_jit_returns_a_built_graph_and_uids(modes):
    x, y = torch.arange(8.0, device=DEVICE), torch.empty(8, device=DEVICE)
    graph, uids = cudnn.jit(**modes)(doubling)(cudnn.create_handle(), x)
    graph.execute(dict(zip(uids, (x, y), strict=True)), None)
    assert torch.equal(y, 2 * x)


def test_a_cached_graph_is_declared_and_built_once(monkeypatch):
    builds, build = [], cudnn.pygraph.build
    monkeypatch.setattr(cudnn.pygraph, "build", lambda g, m: builds.append(m) or build(g, m))
    cached = cudnn.graph_cache(key_fn=lambda handle, x: x.shape)(doubling)
    make = cudnn.jit(heur_modes=cudnn.heur_mode.FALLBACK)(cached)
    first, again, other = (make(None, x=torch.ones(size)) for size in (4, 4, 8))
    assert first == again
    assert first[0] is not other[0]
    assert builds == [[cudnn.heur_mode.FALLBACK]] * 2
    assert make.__name__ == "doubling"


@pytest.mark.parametrize(("maxsize", "made"), [(0, "abacab"), (2, "abcab"), (3, "abc")])
def test_the_cache_drops_its_oldest_entry_even_if_just_used(maxsize, made):
    calls = []
    make = cudnn.graph_cache(str.lower, maxsize)(calls.append)
    for key in "abacab":
        make(key)
    assert "".join(calls) == made


def test_a_failure_is_not_cached():
    divisors = [2, 0]
    make = cudnn.graph_cache(lambda: "key")(lambda: 1 / divisors.pop())
    with pytest.raises(ZeroDivisionError):
        make()
    assert (make(), make()) == (0.5, 0.5)


def test_misused_decorators_name_the_argument():
    with pytest.raises(TypeError, match="heur_modes"):
        cudnn.jit(doubling)
    with pytest.raises(TypeError, match="key_fn"):
        cudnn.graph_cache(256)
    with pytest.raises(ValueError, match="maxsize"):
        cudnn.graph_cache(id, maxsize=-1)
