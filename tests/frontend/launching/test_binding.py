"""What `execute` may be given: each buffer's type, and its place among the others."""

import random

import numpy as np
import pytest
import torch

from sdpa_graph import data_type
from sdpa_graph.frontend.launching.overlap import Footprint, ragged_limits
from sdpa_graph.frontend.pygraph import executor_of
from sdpa_graph.nodes.checks import UNKNOWN_BYTES
from sdpa_graph.nodes.tensor import Tensor
from tests.frontend.graphs import DIM, attention, doubling
from tests.frontend.launching.test_execute import X, built, packed_attention


@pytest.mark.parametrize("passed_as", [torch.flatten, torch.Tensor.numpy, torch.Tensor.data_ptr])
@pytest.mark.parametrize("start", [4, 28, 36, 60])
def test_an_output_may_not_overlap_part_of_an_input(passed_as, start):
    graph, x, y = built()
    memory = torch.ones(96)
    with pytest.raises(ValueError, match=r"'y' is an output, .* 'x', which starts \d+ bytes"):
        graph.execute({x: passed_as(memory[32:]), y: passed_as(memory[start:])}, None)
    assert (memory == 1).all()


def test_an_output_may_touch_an_input():
    graph, x, y = built()
    memory = torch.cat([X, 0 * X])
    graph.execute({x: memory, y: memory[4:]}, None)
    assert torch.equal(memory, torch.cat([X, 2 * X]))


def test_an_overlap_is_judged_by_the_overridden_shapes():
    graph, x, y = built()
    memory = torch.ones(32, 8)
    pack = {x: memory, y: memory[4:]}
    graph.execute(pack, None)
    with pytest.raises(ValueError, match="would overwrite"):
        graph.execute(pack, None, None, [0], [[8, 8]], [[8, 1]])


def test_gradients_may_be_packed_into_one_buffer():
    graph, tensors = attention("sdpa_backward")
    given = {port: torch.randn(DIM).bfloat16() for port in ("q", "k", "v", "o", "dO")}
    given["stats"] = torch.full((*DIM[:3], 1), 30.0)
    packed = torch.zeros(DIM[0], DIM[2], 3, DIM[1], DIM[3], dtype=torch.bfloat16)
    views = dict(zip(("dQ", "dK", "dV"), packed.permute(2, 0, 3, 1, 4), strict=True))
    for port, tensor in tensors.items():
        tensor.set_name(port).set_stride((given | views)[port].stride())
    apart = graph(**given)
    graph.execute(given | views, None)
    assert all(torch.equal(views[port], apart[port]) and apart[port].any() for port in views)
    with pytest.raises(ValueError, match="'dK' is an output, and would overwrite tensor 'dQ'"):
        graph.execute(given | views | {"dK": views["dQ"][:, 1:]}, None)


def test_the_workspace_may_not_overlap_a_tensor():
    graph, tensors = attention("sdpa_backward", backend="interpreter")
    graph.build()
    pack = {x: torch.ones(DIM, dtype=torch.bfloat16) for x in tensors.values()}
    memory = torch.ones(graph.get_workspace_size() + pack[tensors["k"]].numel()).bfloat16()
    pack |= {tensors["stats"]: torch.ones(*DIM[:3], 1), tensors["k"]: memory[8:]}
    with pytest.raises(ValueError, match=r"workspace is scratch memory, .* overwrite tensor 'k'"):
        graph.execute(pack, memory)


def test_exactly_those_layouts_are_refused_that_share_a_byte():
    rng, refusals = random.Random(0), 0

    def drawn(position):
        dtype = rng.choice([data_type.HALF, data_type.FLOAT])
        dim = tuple(rng.randint(1, 4) for _ in range(3))
        stride = tuple(rng.choice([1, 2, 3, 8, 12, 24]) for _ in dim)
        address = 4096 + 2 * rng.randrange(24)
        starts = address + dtype.itemsize * np.tensordot(stride, np.indices(dim), 1).flatten()
        covered = {start + byte for start in starts for byte in range(dtype.itemsize)}
        return (
            address,
            Footprint(Tensor("", dim, stride, dtype), position, "x", "an output"),
        ), covered

    for _ in range(500):
        (first, first_bytes), (second, second_bytes) = drawn(0), drawn(1)
        if first_bytes & second_bytes:
            refusals += 1
            with pytest.raises(ValueError, match="would overwrite"):
                ragged_limits([first, second])
        else:
            assert not ragged_limits([first, second])
    assert 100 < refusals < 400


def test_a_ragged_tensor_has_its_buffer_up_to_whatever_it_must_not_overlap():
    signature = executor_of(packed_attention()).signature
    memory, tokens = torch.zeros(20, 2, 8), torch.tensor([0, 2, 7], dtype=torch.int32)

    def rows(x, o):
        addresses, _ = signature.bind({"x": x, "tokens": tokens, "o": o})
        return [addresses[~signature.by_name[name].position] // 64 for name in "xo"]

    assert rows(memory[2:], torch.zeros(7, 2, 8)) == [18, 7]
    assert rows(memory, memory[3:]) == [3, 17]
    assert rows(memory[9:], memory[1:]) == [11, 8]
    assert rows(1 << 60, 1 << 61) == [1 << 54, UNKNOWN_BYTES // 64]


def test_a_ragged_output_may_follow_an_input_but_not_start_among_its_tokens():
    graph, memory = packed_attention(), torch.ones(14, 2, 8)
    tokens = torch.tensor([0, 2, 7], dtype=torch.int32)
    torch.testing.assert_close(graph(x=memory, tokens=tokens, o=memory[7:])["o"], memory[:7])
    with pytest.raises(ValueError, match="buffer"):
        graph(x=memory, tokens=tokens, o=memory[6:])


def test_ragged_tensors_may_interleave():
    rows = Tensor("", (5, 2, 1, 8), (0, 8, 48, 1), data_type.FLOAT, ragged_offset=9)
    assert not ragged_limits(
        (4096 + 64 * n, Footprint(rows, n, "x", "an output")) for n in range(3)
    )


@pytest.mark.parametrize(
    "buffer",
    [X.bfloat16().repeat(2, 1), X.int(), X.double(), X.numpy().astype(np.int16).repeat(2)],
    ids=lambda buffer: str(buffer.dtype),
)
@pytest.mark.parametrize("name", "xy")
def test_a_buffer_of_another_type_is_refused_after_a_good_call_too(buffer, name):
    graph, _, _ = built()
    pack = {"x": X, "y": torch.zeros(32)}
    graph.execute(pack, None)
    found = str(buffer.dtype).removeprefix("torch.")
    with pytest.raises(ValueError, match=f"'{name}' has dtype {found}, but is declared as float32"):
        graph.execute(pack | {name: buffer}, None)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_bytes_stand_for_any_type(dtype):
    graph, x, y = doubling()
    graph.build()
    result = torch.zeros(4, 8)
    graph.execute({x: X.view(dtype), y: result.view(dtype).numpy()}, None)
    assert torch.equal(result, 2 * X)


def test_a_read_only_array_cannot_be_an_output():
    graph, x, y = built()
    with pytest.raises(ValueError, match="'y' is an output, but its array is read-only"):
        graph.execute({x: X, y: np.frombuffer(bytes(128), np.float32)}, None)
