import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import sdpa_graph as cudnn
from tests.frontend.graphs import required_ports

TYPES = dict.fromkeys(
    ("io_data_type", "intermediate_data_type", "compute_data_type"), torch.float32
)
SCALE = 0.25


def wrapper(**options):
    return cudnn.Graph(**TYPES | {"handle": "auto", "backend": "reference"} | options)


def random_bshd(count, length=24, features=16, **options):
    torch.manual_seed(0)
    return [torch.randn(2, length, 2, features, **options).transpose(1, 2) for _ in range(count)]


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=SCALE)


def forward(q, k, v, **options):
    with wrapper(inputs=["f::q", "f::k", "f::v"], outputs=["out", "f::Stats"], **options) as graph:
        o, stats = graph.sdpa(
            q=q, k=k, v=v, name="f", attn_scale=SCALE, use_causal_mask=True, generate_stats=True
        )
        o.set_output(True).set_name("out").set_dim(q.shape).set_stride(q.stride())
        stats.set_output(True)
    return graph


def backward(*operands, **options):
    with wrapper(**options) as graph:
        gradients = graph.sdpa_backward(*operands, attn_scale=SCALE, use_causal_mask=True)
        graph.set_io_tuples(operands, [gradient.set_output(True) for gradient in gradients])
    return graph


def subtraction(**options):
    """a - b, which is named "c" and has uid 0."""
    a, b = torch.arange(8.0), torch.ones(8)
    with wrapper(**options) as graph:
        c = graph.sub(a, b=b).set_output(True).set_name("c").set_uid(0)
    return graph, a, b, c


def check_training_step(q, k, v, dO, tolerance, **options):
    o, stats = forward(q, k, v, **options)(q, k, v)
    gradients = backward(q, k, v, o, dO, stats, **options)(q, k, v, o, dO, stats)
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    expected = causal(*exact)
    assert (o.stride(), o.dtype, stats.dtype) == (q.stride(), q.dtype, torch.float32)
    assert isinstance(gradients, list)
    torch.testing.assert_close(
        [result.double() for result in (o, *gradients)],
        [expected, *torch.autograd.grad(expected, exact, dO.double())],
        atol=tolerance,
        rtol=tolerance,
    )


@pytest.mark.parametrize("backend", ["reference", "interpreter"])
def test_attention_runs_forward_and_backward(backend):
    check_training_step(*random_bshd(4), tolerance=1e-4, backend=backend)


@pytest.mark.gpu
def test_attention_runs_forward_and_backward_on_the_gpu():
    operands = random_bshd(4, 256, 64, device="cuda", dtype=torch.float16)
    options = {"backend": "auto", "io_data_type": torch.float16, "handle": cudnn.create_handle()}
    check_training_step(*operands, tolerance=1e-2, **options)


@pytest.mark.gpu
def test_the_automatic_handle_follows_torch_s_stream_into_a_capture():
    q, k, v = random_bshd(3, 256, 64, device="cuda", dtype=torch.float16)
    graph = forward(q, k, v, backend="auto", io_data_type=torch.float16)
    with torch.cuda.graph(capture := torch.cuda.CUDAGraph()):
        o, _ = graph(q, k, v)
    v.neg_()
    capture.replay()
    torch.testing.assert_close(o, causal(q, k, v), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("key", ["sub.0::OUT_0", "sub.0::output", "sub.0::0", "c", 0])
@pytest.mark.parametrize("inputs", [["sub.0::1", "sub.0::0"], ("sub.0::b", "sub.0::a")])
def test_tensors_go_by_keyword_position_name_or_uid(inputs, key):
    graph, a, b, _ = subtraction(inputs=inputs, outputs=[key])
    assert torch.equal(graph(a, b), b - a)


def test_the_order_can_be_set_and_changed_after_the_block():
    graph, a, b, c = subtraction()
    graph.set_io_tuples([a, b], [c])
    assert torch.equal(graph(a, b), a - b)
    c.set_name("renamed")
    graph.set_io_tuples([b, a], ["renamed"])
    assert torch.equal(graph(a, b), b - a)


def test_a_result_among_the_inputs_is_written_in_place():
    graph, a, b, _ = subtraction(inputs=["sub.0::a", "sub.0::b", "c"])
    out = torch.empty(8)
    assert graph(a, b, out) == []
    assert torch.equal(out, a - b)


def test_outputs_take_the_overridden_shapes():
    graph, *_ = subtraction(inputs=["sub.0::a", "sub.0::b"], outputs=["c"])
    a, b = torch.randn(2, 32)
    overrides = {"override_shapes": [[32]] * 2, "override_strides": [[1]] * 2}
    assert torch.equal(graph(a, b, override_uids=[1, 2], **overrides), a - b)


def test_a_serialized_graph_is_called_by_uid():
    original, a, b, _ = subtraction()
    with wrapper(inputs=[1, 2], outputs=[0]) as graph:
        graph.deserialize(original.serialize())
    assert torch.equal(graph(a, b), a - b)


def test_a_dict_gains_the_outputs_that_it_lacks():
    graph, a, b, c = subtraction()
    buffers = {"sub.0::a": a, "sub.0::1": b, "surplus": 3, None: b}
    assert graph(buffers) is buffers
    assert torch.equal(buffers["sub.0::OUT_0"], a - b)
    for key in (c, "c", 0, "sub.0::OUT_0"):
        out = torch.empty(8)
        assert len(graph({"sub.0::a": a, "sub.0::b": b, key: out})) == 3
        assert torch.equal(out, a - b)


def test_nodes_are_numbered_by_method_and_results_have_cudnn_s_ports():
    x = torch.randn(4, 4)
    with wrapper() as graph:
        graph.exp(x, name="first")
        graph.exp(graph.matmul(x, x).set_output(True)).set_output(True)
        graph.transpose(x, [1, 0], cudnn.data_type.FLOAT, "flip").set_output(True)
    results = graph({"first::input": x})
    assert list(results) == ["first::input", "matmul.0::C", "exp.1::OUT_0", "flip::Y"]
    torch.testing.assert_close(results["exp.1::OUT_0"], (x @ x).exp())


def test_amaxes_have_cudnn_s_ports():
    x, one = torch.ones(1, 1, 16, 16).to(torch.float8_e4m3fn), torch.ones(1, 1, 1, 1)
    operands = {port: one if "scale" in port else x for port in required_ports("sdpa_fp8")}
    with wrapper(inputs=[x, one], outputs=["f::Amax_O", "f::Amax_S", "f::O"]) as graph:
        o, _, amax_s, amax_o = graph.sdpa_fp8(**operands, is_inference=True, name="f")
        for result in (o, amax_s, amax_o):
            result.set_output(True)
    amax_o, amax_s, _ = graph(x, one)
    assert (amax_o.item(), amax_s.item()) == (1, 1 / 16)


def test_a_tuple_s_items_and_a_declared_result_have_labels():
    q, k, v = random_bshd(3)
    seed, offset = torch.tensor([[[[7]]]]), torch.tensor([[[[0]]]])
    inputs = [q, k, v, "sdpa.0::dropout::1", "sdpa.0::dropout::2"]
    with wrapper(inputs=inputs, outputs=["sdpa.0::O", "sdpa.0::rng_dump"]) as graph:
        dump = graph.tensor((2, 2, 24, 24))
        o, _ = graph.sdpa(q, k, v, True, dropout=(0.5, seed, offset), rng_dump=dump)
        o.set_output(True)
    out, kept = graph(q, k, v, seed, offset)
    torch.testing.assert_close(out, 2 * kept * (q @ k.mT).softmax(-1) @ v)
    assert not torch.equal(kept, graph(q, k, v, seed + 1, offset)[1])


def test_a_ragged_output_has_room_whatever_its_batch_stride():
    tokens = torch.randn(7, 1, 8)
    lengths = torch.tensor([4, 3], dtype=torch.int32).view(2, 1, 1, 1)
    with wrapper(inputs=["x", "starts", lengths], outputs=["sdpa.0::O"]) as graph:
        starts = graph.tensor((3, 1, 1, 1), data_type=torch.int32, name="starts")
        x = graph.tensor((2, 1, 4, 8), (0, 8, 8, 1), ragged_offset=starts, name="x")
        padding = {"use_padding_mask": True, "seq_len_q": lengths, "seq_len_kv": lengths}
        o, _ = graph.sdpa(x, x, x, True, SCALE, use_causal_mask=True, **padding)
        o.set_output(True).set_stride((0, 8, 8, 1)).set_ragged_offset(starts)
    out = graph(tokens, torch.tensor([0, 32, 56], dtype=torch.int32), lengths)
    expected = [causal(part, part, part) for part in tokens[:, 0].split([4, 3])]
    torch.testing.assert_close(out.as_strided((7, 8), (8, 1)), torch.cat(expected))


def test_temporaries_are_distinct_inputs_and_are_not_kept_alive():
    x = torch.ones(4)
    alive = weakref.ref(x)
    with wrapper(inputs=[x, *(f"add.{n}::b" for n in range(8))], outputs=["add.7::0"]) as graph:
        total = x
        for _ in range(8):
            total = graph.add(total, torch.ones(4))
        total.set_output(True)
    del x
    assert alive() is None
    assert graph(*(torch.full((4,), float(n)) for n in range(9))).tolist() == [36] * 4


def test_parameters_and_numpy_arrays_are_operands():
    weight, array = torch.ones(4, requires_grad=True), np.arange(4, dtype=np.float32)
    with wrapper(inputs=[weight, array], outputs=["add.0::OUT_0"]) as graph:
        graph.add(weight, array).set_output(True)
    assert graph(weight, array).tolist() == [1, 2, 3, 4]


def test_a_call_needs_a_handle_from_somewhere():
    graph, a, b, _ = subtraction(handle=None)
    buffers = {"sub.0::a": a, "sub.0::b": b}
    with pytest.raises(RuntimeError, match="no handle"):
        graph(buffers)
    assert len(buffers) == 2
    handle = cudnn.create_handle()
    assert torch.equal(graph(buffers, handle=handle)["sub.0::OUT_0"], a - b)
    cudnn.destroy_handle(handle)
    with pytest.raises(RuntimeError, match="destroyed"):
        graph(buffers, handle=handle)


def test_the_caller_may_own_the_workspace():
    q, k, v, dO = random_bshd(4)
    o, stats = forward(q, k, v)(q, k, v)
    operands = q, k, v, o, dO, stats
    graph = backward(*operands, backend="interpreter", workspace_alloc=False)
    with pytest.raises(RuntimeError, match="needs a workspace"):
        graph(*operands)
    workspace = torch.zeros(graph.get_workspace_size(), dtype=torch.uint8)
    with pytest.raises(ValueError, match="the workspace has 16 bytes"):
        graph(*operands, workspace=torch.zeros(16, dtype=torch.uint8))
    gradients = graph(*operands, workspace=workspace)
    assert workspace.any()
    torch.testing.assert_close(gradients, backward(*operands)(*operands), atol=1e-4, rtol=1e-4)


def test_the_block_builds_with_the_heuristics(monkeypatch):
    builds, build = [], cudnn.pygraph.build
    monkeypatch.setattr(cudnn.pygraph, "build", lambda g, m: builds.append(m) or build(g, m))
    subtraction()
    graph, a, b, _ = subtraction(heuristics=[cudnn.heur_mode.B])
    graph({a: a, b: b})
    assert builds == [(cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK), (cudnn.heur_mode.B,)]


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ("sub.0::a", ["c"], "inputs must be a list or a tuple"),
        (["sub.0::a", "b"], ["c"], r"inputs\[1\], 'b', does not .* sub.0::a, sub.0::b"),
        (["sub.0::a", torch.ones(8)], ["c"], r"inputs\[1\] does not"),
        (["sub.0::a", "sub.0::b"], [99], r"outputs\[0\], 99,"),
        (["sub.0::a", "sub.0::b", "sub.0::0"], ["c"], "listed twice: sub.0::a$"),
        (["sub.0::a"], [], "in neither inputs nor outputs: sub.0::b, sub.0::OUT_0$"),
        (["sub.0::a"], ["c", "sub.0::b"], "computed by no node: sub.0::b$"),
    ],
)
def test_a_wrong_order_names_the_entry(inputs, outputs, message):
    with pytest.raises(ValueError, match=message):
        subtraction(inputs=inputs, outputs=outputs)


def test_a_virtual_result_cannot_be_an_output():
    graph = wrapper(inputs=["exp.0::input"], outputs=["exp.0::0", "neg.0::0"])
    with pytest.raises(ValueError, match=r"'exp\.0::0', is virtual"), graph:
        graph.neg(graph.exp(torch.ones(4))).set_output(True)


def test_wrong_calls_raise_cudnn_s_classes():
    graph, a, b, c = subtraction()
    with pytest.raises(ValueError, match="set_io_tuples"):
        graph(a, b)
    graph.set_io_tuples([a, b], [c])
    with pytest.raises(ValueError, match="takes 2 inputs, but was given 1"):
        graph(a)
    with pytest.raises(RuntimeError, match=r"no entry for sub\.0::b$"):
        graph({"sub.0::a": a})
    with pytest.raises(RuntimeError, match=r"sub\.0::b must be a torch tensor"):
        graph({"sub.0::a": a, "sub.0::b": [1.0] * 8})
    with pytest.raises(RuntimeError, match="use a pygraph"):
        graph.execute({}, None)
    with pytest.raises(RuntimeError, match="make a new one"), graph:
        pass


def test_mistakes_inside_the_block_leave_it_usable():
    x = torch.ones(4)
    with wrapper() as graph:
        with pytest.raises(RuntimeError, match="after its with block"):
            graph(x)
        with pytest.raises(TypeError):
            graph.neg("x")
        graph.neg(x).set_output(True)
        with pytest.raises(ValueError, match=r"already has a node named 'neg\.0'"):
            graph.exp(x, name="neg.0")
        assert not hasattr(graph, "conv_fprop")
    assert torch.equal(graph({"neg.0::input": x})["neg.0::OUT_0"], -x)


def test_an_error_in_the_block_is_not_swallowed_and_builds_nothing():
    with pytest.raises(KeyError), wrapper() as graph:
        raise KeyError
    with pytest.raises(RuntimeError, match="after its with block"):
        graph({})


def test_an_invalid_graph_raises_on_exit():
    with pytest.raises(ValueError, match=r"add\.0.*do not broadcast"), wrapper() as graph:
        graph.add(torch.ones(4), torch.ones(3)).set_output(True)
