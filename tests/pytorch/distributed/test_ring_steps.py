"""What a rank does, and in which order. One process plays each rank, on tensors with no data."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sdpa_graph as sg
from sdpa_graph.pytorch.ops import dispatch, launches

CHUNK = 256


class Rank(sg.ContextParallel):
    """Its ring gives back whatever it is given."""

    def __init__(self, rank, size, events):
        def pass_on(tensors):
            what = "sums" if tensors[0].dtype == torch.float32 else "keys"
            events.append(f"post {what}")
            arrived = [torch.empty_like(x) for x in tensors]
            return SimpleNamespace(wait=lambda: events.append(f"wait {what}") or arrived)

        self._ring = SimpleNamespace(rank=rank, size=size, pass_on=pass_on)


def step(parallel, shape=(1, 4, 2 * CHUNK, 64), **options):
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)
    out = parallel.attention(x, x, x, **options)
    out.backward(torch.empty_like(out))


@pytest.fixture
def events_of(monkeypatch):
    """A transfer is a string, and a block is its call."""
    events, forward, backward = [], dispatch.forward, dispatch.backward
    monkeypatch.setattr(dispatch, "forward", lambda call: events.append(call) or forward(call))
    monkeypatch.setattr(
        dispatch, "backward", lambda *args: events.append(args[0]) or backward(*args)
    )

    def record(rank, size, **options):
        events.clear()
        step(Rank(rank, size, events), **options)
        return list(events)

    return record


def calls_in(events):
    return [event for event in events if not isinstance(event, str)]


def packed(*lengths):
    """For four ranks."""
    return {
        "cu_seqlens": torch.empty(len(lengths) + 1, dtype=torch.int32, device="meta"),
        "max_seqlen": max(lengths),
        "shape": (sum(lengths) // 4, 4, 64),
    }


@pytest.mark.parametrize("rank", range(3))
def test_transfers_are_posted_before_the_work_that_hides_them(events_of, rank):
    order = [x if isinstance(x, str) else "compute" for x in events_of(rank, 3, is_causal=True)]
    hidden = ["post keys", "compute", "wait keys"]
    assert order == [
        *(*hidden, *hidden, "compute"),
        *hidden,
        *("post keys", "compute", "post sums", "wait keys"),
        *("compute", "wait sums", "post sums"),
        "wait sums",
    ]


@pytest.mark.parametrize("size", [1, 2, 4, 7])
def test_causal_work_is_the_same_at_every_step_of_every_rank(events_of, size):
    def scores(call):
        area = call.tensors["q"].shape[2] * call.tensors["k"].shape[2]
        return area / 2 if call.options.right == 0 else area

    for rank in range(size):
        calls = calls_in(events_of(rank, size, is_causal=True))
        assert [scores(call) for call in calls] == [2 * CHUNK**2] * 2 * size


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({"alibi": True}, [16] * 4),
        ({"is_causal": True, "alibi": True}, [9] * 4),
        ({"is_causal": True, **packed(800, 64, 2048)}, [9] * 4),
        ({"window": (0, 0)}, [2] * 4),
        ({"window": (CHUNK, 0)}, [3, 4, 4, 4]),
        ({"window": (CHUNK + 1, 0)}, [4, 5, 6, 6]),
        ({"window": (0, 1)}, [3, 4, 4, 4]),
    ],
)
def test_hidden_blocks_are_skipped(events_of, options, blocks):
    assert [len(calls_in(events_of(rank, 4, **options))) / 2 for rank in range(4)] == blocks


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and id(storage := x.untyped_storage()) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def test_memory_follows_the_shard_and_not_the_sequence():
    def peak(size, rows):
        with PeakMemory() as memory:
            step(Rank(0, size, []), (1, 4, rows, 64))
        return memory.peak

    assert peak(16, 512) == peak(4, 512) == peak(4, 1024) / 2


@pytest.mark.parametrize(
    "options",
    [{}, {"window": (1500, None), "alibi": True}, packed(800, 64, 2048) | {"window": (99, 0)}],
    ids=["plain", "window and alibi", "packed"],
)
def test_blocks_take_the_hopper_kernels_and_need_no_block_map(events_of, options):
    forward, *_, backward = calls_in(events_of(1, 4, is_causal=True, **options))
    results = launches.empty_results(forward)
    for graph, call, outputs in (
        (launches._FORWARD, forward, results),
        (launches._BACKWARD, backward, launches.empty_gradients(backward, "qkv")),
    ):
        with sg.record("sm_90") as graphs:
            graph(call.options, call.tensors | outputs, call.integers)
        assert graphs[0].explain().startswith("hopper")
        assert "list_tiles" not in graphs[0].explain()
