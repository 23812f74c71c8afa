import numpy as np
import pytest
import torch

import sdpa_graph as sg
from sdpa_graph import data_type
from tests.frontend.graphs import (
    DIM,
    attention,
    doubling,
    new_graph,
    required_ports,
)

X = torch.arange(32.0).view(4, 8)


def built():
    graph, x, y = doubling()
    graph.build([sg.heur_mode.A])
    return graph, x, y


@pytest.mark.parametrize("keys", ["tensors", (0, 7), ("x", "y")], ids=str)
@pytest.mark.parametrize(
    "passed_as",
    [torch.flatten, torch.Tensor.numpy, torch.Tensor.data_ptr],
    ids=lambda f: f.__name__,
)
def test_every_kind_of_key_and_buffer(keys, passed_as):
    graph, *tensors = built()
    result = torch.full_like(X, torch.nan)
    x, y = tensors if keys == "tensors" else keys
    surplus = {None: None, 99: X}
    assert graph.execute({x: passed_as(X), y: passed_as(result), **surplus}, None) is None
    assert torch.equal(result, 2 * X)


def test_only_the_start_of_a_buffer_counts():
    graph, x, y = built()
    result = torch.zeros(40)
    graph.execute({x: X[0], y: result[4:].view(torch.uint8)}, torch.empty(0))
    assert torch.equal(result, torch.cat([torch.zeros(4), 2 * X.flatten(), torch.zeros(4)]))


def test_a_read_only_array_can_be_an_input():
    graph, x, y = built()
    source, result = X.numpy().copy(), np.zeros((4, 8), np.float32)
    source.flags.writeable = False
    graph.execute({x: source, y: result}, None)
    assert (result == 2 * source).all()


@pytest.mark.parametrize(
    ("buffer", "error", "message"),
    [
        (None, ValueError, r"no buffer for tensor 'x' \(uid 0\)"),
        (torch.zeros(31), ValueError, "'x' has 124 bytes, .* spans 128"),
        (torch.zeros(1).expand(4, 8), ValueError, "'x' has 4 bytes"),
        (torch.zeros(0), ValueError, "'x' has 0 bytes"),
        (np.zeros(31, np.float32), ValueError, "'x' has 124 bytes"),
        (torch.zeros(33)[1:], ValueError, r"not aligned to 16 bytes.*set_alignment\(4\)"),
        (0, ValueError, "no address"),
        (torch.zeros(32, device="meta"), ValueError, "'x' is on meta"),
        ([1.0], TypeError, "'x' must be a torch tensor"),
    ],
)
def test_an_unfit_buffer_is_refused_before_anything_is_written(buffer, error, message):
    graph, x, y = built()
    result = torch.zeros(32)
    with pytest.raises(error, match=message):
        graph.execute({x: buffer, y: result}, None)
    assert not result.any()


@pytest.mark.parametrize("other", ["k", "dQ"])
def test_an_output_may_not_share_its_buffer(other):
    graph, tensors = attention("sdpa_backward")
    buffers = {port: torch.ones(DIM, dtype=torch.bfloat16) for port in tensors}
    buffers |= {"stats": torch.ones(*DIM[:3], 1), "dK": buffers[other]}
    for port, tensor in tensors.items():
        tensor.set_name(port)
    message = f"'dK' is an output, and would overwrite tensor '{other}'"
    with pytest.raises(ValueError, match=message):
        graph(**buffers)
    with pytest.raises(ValueError, match=message):
        graph.execute(buffers, None)
    assert all((buffer == 1).all() for buffer in buffers.values())


def test_inputs_may_share_a_buffer():
    graph, _ = attention()
    ones = torch.ones(DIM, dtype=torch.bfloat16)
    assert torch.equal(graph(q=ones, k=ones, v=ones)["sdpa.0::O"], ones)


def test_a_declared_alignment_is_accepted():
    graph, x, _ = doubling([32])
    x.set_alignment(4)
    assert torch.equal(graph(x=torch.ones(33)[1:])["y"], torch.full([32], 2.0))


def test_a_scalar_needs_only_the_alignment_of_its_type():
    graph, _, _ = doubling([1, 1, 1, 1])
    assert graph(x=X.flatten()[3])["y"].item() == 6


def test_a_changed_graph_does_not_run_its_old_plan():
    graph, x, y = built()
    pack = {x: X, y: torch.zeros(4, 8)}
    x.set_name("x")  # no change
    graph.execute(pack, None)
    y.set_stride([1, 4])
    with pytest.raises(RuntimeError, match="again after any change"):
        graph.execute(pack, None)
    rebuilt = graph(x=X)["y"]
    assert rebuilt.stride() == (1, 4)
    assert torch.equal(rebuilt, 2 * X)


def test_execute_does_not_build():
    graph, x, y = doubling()
    graph.check_support()
    with pytest.raises(RuntimeError, match=r"call build\(\)"):
        graph.execute({x: X, y: torch.zeros(4, 8)}, None)


def test_a_call_knows_unnamed_inputs_by_their_ports():
    graph, _ = attention(options={"attn_scale": 0.125, "use_causal_mask": True})
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, *DIM, generator=generator).bfloat16()
    outputs = graph(q=q, k=k, v=v)
    assert list(outputs) == ["sdpa.0::O", "sdpa.0::Stats"]
    scores = q.double() @ k.double().mT / 8 + torch.full((16, 16), -torch.inf).triu(1)
    expected = scores.logsumexp(-1, keepdim=True).float()
    torch.testing.assert_close(outputs["sdpa.0::Stats"], expected)


def test_a_call_writes_into_an_output_that_is_passed_in():
    graph, _, _ = doubling()
    result = torch.zeros(4, 8)
    assert graph(x=X, y=result)["y"] is result
    assert torch.equal(result, 2 * X)


def test_a_host_scalar_is_read_on_each_call():
    graph = new_graph()
    x, factor = graph.tensor_like(X, "x"), graph.tensor_like(torch.ones(1), "factor")
    (x * factor).set_output(True).set_name("y")
    assert torch.equal(graph(x=X, factor=3)["y"], 3 * X)
    assert torch.equal(graph(x=X, factor=torch.tensor(5.0))["y"], 5 * X)


def test_strides_of_axes_of_size_one_are_free():
    graph, x, _ = doubling([4, 1, 8])
    x.set_stride([8, 99990001, 1])
    assert torch.equal(graph(x=X[:, None])["y"], 2 * X[:, None])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X.double()}, "x has dtype torch.float64, but is declared as torch.float32"),
        ({"x": X.view(8, 4)}, r"x has shape \(8, 4\), but is declared with dim \(4, 8\)"),
        ({"x": X.flatten()}, r"x has shape \(32,\)"),
        ({"x": X.T.contiguous().T}, r"x has strides \(1, 4\), but .* stride \(8, 1\)"),
        ({"x": X.to("meta")}, "x is on meta"),
        ({"x": X, "y": X.half()}, "y has dtype torch.float16"),
        ({"z": X}, "no input or output 'z'; it has x, y\nthe input 'x' is missing"),
    ],
)
def test_a_call_checks_each_tensor(arguments, message):
    with pytest.raises(ValueError, match=message):
        doubling()[0](**arguments)


def test_a_shared_name_binds_neither_tensor():
    graph, x, y = doubling()
    y.set_name("x")
    with pytest.raises(ValueError, match="name of its own"):
        graph(x=X)
    graph.build()
    with pytest.raises(ValueError, match="share a name"):
        graph.execute({"x": X}, None)
    result = torch.zeros(4, 8)
    graph.execute({x: X, y: result}, None)
    assert torch.equal(result, 2 * X)


def test_lengths_may_be_a_vector():
    graph = new_graph()
    lengths = graph.tensor([3, 1, 1, 1], data_type=data_type.INT32, name="lengths")
    (lengths + 1).set_output(True).set_name("y")
    result = graph(lengths=torch.tensor([1, 2, 3], dtype=torch.int32))["y"]
    assert result.flatten().tolist() == [2, 3, 4]


@pytest.mark.gpu
def test_a_call_runs_in_order_on_the_stream_of_its_handle():
    graph, _, _ = doubling(backend="triton")
    stream, handle = torch.cuda.Stream(), sg.create_handle()
    sg.set_stream(handle, stream.cuda_stream)
    with torch.cuda.stream(stream):
        x = X.cuda() + 1
    y = graph(x=x, handle=handle)["y"]
    stream.synchronize()
    sg.destroy_handle(handle)
    assert torch.equal(y.cpu(), 2 * (X + 1))


@pytest.mark.parametrize(("name", "dtype"), [("scale_s", torch.float64), ("amax", torch.float16)])
def test_a_scale_or_an_amax_of_another_type_is_refused_before_the_launch(name, dtype):
    graph, tensors = attention("sdpa_fp8")
    tensors["amax_o"].set_name("amax")
    arguments = {port: torch.ones(1) for port in required_ports("sdpa_fp8")}
    arguments |= {port: torch.zeros(DIM).to(torch.float8_e4m3fn) for port in "qkv"}
    with pytest.raises(
        ValueError, match=f"^{name} has dtype {dtype}, but is declared as torch.float32$"
    ):
        graph(**arguments | {name: torch.ones(1, dtype=dtype)})


def packed_attention():
    graph = new_graph()
    offsets = graph.tensor([3], data_type=data_type.INT32, name="tokens")
    layout = {"stride": (0, 8, 16, 1), "ragged_offset": offsets, "ragged_offset_multiplier": 16}
    x = graph.tensor((2, 2, 5, 8), **layout, name="x")
    lengths = {"cu_seq_len_q": offsets, "cu_seq_len_kv": offsets, "use_padding_mask": True}
    o, _ = graph.sdpa(x, x, x, is_inference=True, **lengths)
    o.set_output(True).set_name("o").set_uid(7).set_stride(layout["stride"])
    o.set_ragged_offset(offsets).set_ragged_offset_multiplier(16)
    return graph


def test_a_call_takes_packed_tensors_in_their_own_shape():
    x, tokens = torch.randn(7, 2, 8), torch.tensor([0, 2, 7], dtype=torch.int32)
    o = packed_attention()(x=x, tokens=tokens, o=torch.empty_like(x))["o"]
    for got, sequence in zip(o.split([2, 5]), x.transpose(0, 1).split([2, 5], 1), strict=True):
        torch.testing.assert_close(
            got.transpose(0, 1), (sequence @ sequence.mT).softmax(-1) @ sequence
        )
    with pytest.raises(ValueError, match="'o' is ragged, so its size is not known"):
        packed_attention()(x=x, tokens=tokens)
    with pytest.raises(ValueError, match=r"x has shape .* which is not how stride"):
        packed_attention()(x=x.transpose(0, 1).contiguous(), tokens=tokens, o=o)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_call_runs_where_its_tensors_are():
    graph, _, _ = doubling(backend="triton")
    with torch.cuda.device(0):
        assert torch.equal(graph(x=X.to("cuda:1"))["y"], 2 * X.to("cuda:1"))


def test_ragged_tensors_with_offsets_of_their_own_may_share_a_buffer():
    graph, memory = packed_attention(), torch.randn(14, 2, 8)
    later = graph.tensor([3], data_type=data_type.INT32, name="later")
    o = graph.query_tensor_attributes_of_uid(7)
    tokens = torch.tensor([0, 2, 7], dtype=torch.int32)
    apart = graph(x=memory, tokens=tokens, o=torch.empty(7, 2, 8))["o"]
    with pytest.raises(ValueError, match="same address"):
        graph(x=memory, tokens=tokens, o=memory)
    o.set_ragged_offset(later)
    assert torch.equal(graph(x=memory, tokens=tokens, later=tokens + 7, o=memory)["o"][7:], apart)
