"""`record` sees each distinct call, and its graphs fill the store for the real ones."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounter

import sdpa_graph as sg
from sdpa_graph.pytorch.distributed.ring import Ring
from sdpa_graph.pytorch.ops.requirements import require
from sdpa_graph.pytorch.runtime import planning, recording
from sdpa_graph.pytorch.runtime.cache import LAUNCHES
from tests.pytorch.support import DEVICES, randn


def zeros(*shape, device="meta", dtype=torch.bfloat16, requires_grad=False):
    return torch.zeros(shape, dtype=dtype, device=device, requires_grad=requires_grad)


def operands(device="meta", batch=2, rows=128, requires_grad=False):
    return [zeros(batch, 2, rows, 64, device=device, requires_grad=requires_grad) for _ in "qkv"]


def ints(numbers, device):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def backward(results):
    results = results if isinstance(results, tuple) else (results,)
    torch.autograd.backward(results, [torch.ones_like(x) for x in results])


def names(graphs):
    return [graph.to_json().split('"name": "')[1].partition('"')[0] for graph in graphs]


@pytest.mark.parametrize("device", [*DEVICES, "meta"])
def test_each_distinct_call_is_listed_once_whether_cold_or_warm(device):
    inputs = operands(device, rows=8)
    sg.attention(*inputs)
    with sg.record() as graphs:
        sg.attention(*inputs)
        assert len(graphs) == 1
        sg.attention(*operands(device, rows=8), is_causal=False)
        sg.attention(*inputs, deterministic=True)  # which only a backward reads
        assert len(graphs) == 1
        sg.attention(*inputs, is_causal=True)
        sg.attention(*operands(device, rows=9))
    sg.attention(*inputs, scale=3.0)
    assert type(graphs) is list
    assert names(graphs) == ["attention"] * 3
    assert all(isinstance(graph, sg.pygraph) for graph in graphs)


@pytest.mark.parametrize("device", [*DEVICES, "meta"])
@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
def test_backward_is_listed_when_it_runs(device, compiler):
    def layer(*inputs):
        return sg.attention(*inputs, is_causal=True, dropout_p=0.1)

    torch._dynamo.reset()
    layer = torch.compile(layer, backend=compiler, fullgraph=True) if compiler else layer
    for _ in ("cold", "warm"):
        with sg.record() as graphs:
            o = layer(*operands(device, rows=8, requires_grad=True))
            assert names(graphs) == ["attention"]
            backward(o)
        assert names(graphs) == ["attention", "attention_backward"]


def _merging(*inputs):
    return sg.merge_attention(*zip(*[sg.attention(*inputs, return_lse=True)] * 2, strict=True))


@pytest.mark.parametrize("layer", [_merging, sg.Fp8Attention(device="meta")], ids=["merge", "fp8"])
def test_inductor_drops_no_call_on_meta_tensors_though_it_has_compiled_them_before(layer):
    def recorded(backend):
        torch._dynamo.reset()
        compiled = torch.compile(layer, backend=backend, fullgraph=True)
        compiled(*operands())
        with sg.record() as graphs:
            compiled(*operands())
            assert graphs
            backward(compiled(*operands(requires_grad=True)))
        return [graph.to_json() for graph in graphs]

    assert len(found := recorded("inductor")) >= 4
    assert found == recorded("aot_eager")


def test_real_tensors_keep_their_back_end_and_are_not_compiled_again():
    torch._dynamo.reset()
    counter = CompileCounter()
    layer = torch.compile(sg.attention, backend=counter, fullgraph=True)
    with sg.record() as graphs:
        layer(*operands("cpu", rows=8))
    layer(*operands("cpu", rows=8))
    assert (len(graphs), counter.frame_count) == (1, 1)


@pytest.mark.parametrize("strict", [False, True])
def test_a_trace_is_no_call(strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return sg.attention(q, k, v)

    with sg.record() as graphs:
        program = torch.export.export(Layer(), tuple(operands()), strict=strict)
        assert not graphs
        program.module()(*operands())
    assert len(graphs) == 1


def test_real_tensors_run_as_ever_under_any_target():
    inputs, layer = [randn(1, 2, 8, 16) for _ in "qkv"], sg.Fp8Attention()
    with sg.record("sm_80") as graphs:
        found = sg.attention(*inputs), layer(*inputs)
    assert all(map(torch.equal, found, (sg.attention(*inputs), layer(*inputs))))
    assert "plan for sm_80" in graphs[0].explain()
    with pytest.raises(sg.cudnnGraphNotSupportedError, match="sm_80"):  # which has no FP8
        graphs[-1].explain()


def test_a_saved_graph_computes_what_the_call_did():
    q, k, v = (randn(2, 2, 8, 16, requires_grad=False) for _ in "qkv")
    lengths, table = ints([5, 8], "cpu"), torch.randn(8)
    with sg.record() as graphs:
        o = sg.attention(q, k, v, seqlens_kv=lengths, score_mod=lambda s, b, h, i, j: s + table[j])
    given = {"seqlens_kv": lengths.view(2, 1, 1, 1), "captured_0": table}
    for graph in (graphs[0], sg.from_json(graphs[0].to_json(), backend="reference")):
        assert torch.equal(graph(query=q, key=k, value=v, **given)["o"], o)


@pytest.mark.parametrize("saved", [False, True])
def test_packed_sequences_are_ragged_tensors_that_stay_within_their_buffers(saved):
    q, k, v = (randn(12, 2, 16, requires_grad=False) for _ in "qkv")
    starts = ints([0, 5, 12], "cpu")
    with sg.record() as graphs:
        expected = sg.attention(q, k, v, cu_seqlens=starts, max_seqlen=8, backend="interpreter")
    graph = sg.from_json(graphs[0].to_json(), backend="interpreter") if saved else graphs[0]
    given = {"query": q, "key": k, "value": v, "cu_seqlens": starts, "cu_seqlens_kv": starts}
    given |= {"o": torch.empty_like(q), "lse": torch.empty(2, 12)}
    graph.build()
    graph.execute(given)
    assert torch.equal(given["o"], expected)
    with pytest.raises(ValueError, match="runs out of its buffer"):
        graph.execute(given | {"key": k[:10].clone()})


def test_a_graph_may_be_copied_and_changed():
    with sg.record("sm_90") as graphs:
        sg.attention(*operands(batch=1))
    (graph,), text = graphs, graphs[0].explain()
    assert text.startswith("hopper")
    assert copy.deepcopy(graph).explain() == pickle.loads(pickle.dumps(graph)).explain() == text
    graph.create_execution_plans([sg.heur_mode.FALLBACK])
    assert graph.explain().startswith("portable")
    extra = graph.tensor((4, 8), data_type=torch.float32)
    graph.exp(extra, name="added").set_output(True)
    assert "added" in graph.explain()


def test_blocks_nest_and_outlive_an_error():
    with sg.record("sm_80") as outer:
        sg.attention(*operands())
        with pytest.raises(ValueError, match="softcap"), sg.record("sm_90") as inner:  # noqa: PT012
            sg.attention(*operands(), is_causal=True)
            sg.attention(*operands(), softcap=-1.0)
        sg.attention(*operands(), scale=2.0)
    assert (len(outer), len(inner), recording.RECORDINGS) == (3, 1, [])
    assert "sm_80" in outer[1].explain()
    assert "sm_90" in inner[0].explain()


def test_calls_on_all_threads_are_listed_once():
    start = threading.Barrier(4)

    def call(number):
        start.wait()
        sg.attention(*operands(rows=8 + number % 2))

    with sg.record() as graphs, ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(4)))
    assert len(graphs) == 2


@pytest.mark.parametrize("target", ["sm_75", "H100", 90, ["sm_90"]])
def test_a_bad_target_is_refused_on_entry(target):
    with pytest.raises(ValueError, match="target must be one of sm_80"), sg.record(target):
        pytest.fail("the block ran")
    assert not recording.RECORDINGS


def test_the_default_target_is_the_gpu_of_the_call(fake_gpu, monkeypatch):
    fake_gpu.plug_in(processors=20)
    with sg.record() as graphs:
        sg.attention(*operands("cpu", batch=8, rows=1024))
    monkeypatch.undo()
    assert "20 programs" in graphs[0].explain()


def _training(device):
    x = zeros(1, 300, 3, 2, 128, device=device, requires_grad=True)
    o = sg.attention(*x.permute(2, 0, 3, 1, 4), is_causal=True, dropout_p=0.1)
    o.sum().backward()


def _packed(device):
    tokens = zeros(3, 300, 2, 64, device=device, requires_grad=True)
    sinks = zeros(2, device=device, requires_grad=True)
    starts = ints([0, 100, 300], device)
    backward(sg.attention(*tokens, cu_seqlens=starts, max_seqlen=200, sinks=sinks, return_lse=True))


def _decoding(device):
    pages = zeros(2, 400, 2, 16, 128, device=device)
    table, lengths = ints([[0] * 300], device), ints([4000], device)
    q = zeros(1, 8, 1, 128, device=device)
    sg.attention(q, *pages, page_table=table, seqlens_kv=lengths, enable_gqa=True)


def _without_backward(device):
    table = zeros(2, 32, device=device, dtype=torch.float32, requires_grad=True)
    sg.attention(
        *operands(device),
        score_mod=lambda s, b, h, i, j: s + table[h, (i - j).clamp(0, 31)],
        mask_mod=lambda b, h, i, j: i - j < 50,
    )


def _merged(device):
    parts = [sg.attention(*operands(device, 1, 40, True), return_lse=True) for _ in range(2)]
    backward(sg.merge_attention(*zip(*parts, strict=True)))


def _inference(device):
    with torch.device(device) if device == "meta" else nullcontext():
        sg.attention(*operands(device, batch=1), is_causal=True)
        parts = [sg.attention(*operands(device), return_lse=True) for _ in range(2)]
        sg.merge_attention(*zip(*parts, strict=True))


def _compiled_inference(device):
    torch._dynamo.reset()
    torch.compile(sg.attention)(*operands(device), is_causal=True)


def _two_steps_in_fp8(device):
    layer = sg.Fp8Attention("delayed", device=device)
    for _ in range(2):
        backward(layer(*operands(device, requires_grad=True), is_causal=True))
        layer.scale.fill_(1.0)  # for the fake GPU, which runs no kernel


def _a_step_in_blocks(device):
    backward(sg.Fp8Attention()(*operands(device, requires_grad=True), is_causal=True))


WORKLOADS = [
    _training,
    _packed,
    _decoding,
    _without_backward,
    _merged,
    _inference,
    _compiled_inference,
    _two_steps_in_fp8,
    _a_step_in_blocks,
]


def fill_store(workload, target):
    with sg.record(target) as graphs:
        workload("meta")
    for graph in graphs:
        assert graph.compile()
        assert sg.from_json(graph.to_json(), target=target).check().problems == ()


@pytest.mark.parametrize("workload", WORKLOADS)
def test_after_meta_tensors_the_real_calls_compile_nothing(workload, fake_gpu):
    fill_store(workload, "sm_90")
    assert fake_gpu.compiled
    fake_gpu.compiled.clear()
    fake_gpu.plug_in()
    workload("cpu")
    assert fake_gpu.launched
    assert fake_gpu.compiled == []


@pytest.mark.gpu
@pytest.mark.parametrize("workload", WORKLOADS)
def test_after_meta_tensors_a_gpu_compiles_nothing(workload, compilations, monkeypatch, tmp_path):
    monkeypatch.setenv("SDPA_GRAPH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(planning, "_binaries", {})
    monkeypatch.setattr(planning.Specializations, "find", _always_plans)
    LAUNCHES.clear()
    fill_store(workload, None)
    compilations.clear()
    workload("cuda")
    assert compilations == []


def _always_plans(_self, *arguments, find=planning.Specializations.find):
    return find(planning.Specializations(), *arguments)


@pytest.mark.offline
def test_a_check_on_contents_is_a_graph_too(monkeypatch, tmp_path):
    monkeypatch.setenv("SDPA_GRAPH_CACHE_DIR", str(tmp_path))
    with sg.record("sm_90") as graphs:
        require(zeros(3, dtype=torch.bool), "unsound")
    assert "check" in graphs[0].compile()
    assert "unsound" in graphs[0].to_json()
    assert any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("scaling", [None, "block", "current"])
def test_a_rank_of_a_ring_is_recorded_with_nothing_sent(scaling, monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda _: "cuda:nccl")
    parallel = object.__new__(sg.ContextParallel)
    parallel._ring = Ring(SimpleNamespace(rank=lambda: 1, size=lambda: 4))
    in_ring = sg.Fp8Attention(scaling, context_parallel=parallel, device="meta")
    with sg.record("sm_90") as graphs:
        o = (in_ring if scaling else parallel.attention)(
            *operands(requires_grad=True), is_causal=True
        )
        backward(parallel.unshard(o, 2))
    assert {"attention", "merge", "attention_backward"} <= set(names(graphs))
    assert ("fp8_measure" in names(graphs)) == (scaling == "current")
    assert graphs[-1].explain()
