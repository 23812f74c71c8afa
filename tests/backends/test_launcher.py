"""What the launcher hands to the driver, with a stand-in for it."""

import ctypes

import pytest

from sdpa_graph.frontend.pygraph import builder_of, compilation_of
from tests.support.cases import BF16, Case, add_backward, rig_of
from tests.support.recording_driver import RecordingDriver
from tests.support.runners import FASTEST


@pytest.fixture
def gpu(monkeypatch):
    return RecordingDriver(monkeypatch)


def built(gpu):
    graph = rig_of(add_backward, Case(BF16, d=128), FASTEST).graph
    graph.build()
    (executable,) = compilation_of(graph).plan.executables.values()

    def launched(base):
        gpu.launched = []
        executable.run(
            {at: base + (at << 24) for at in range(len(builder_of(graph).views))}, 2 * base, 0
        )
        return gpu.launched

    return launched


def test_a_second_call_has_its_own_addresses_in_maps_that_are_not_encoded_again(gpu):
    encodings = []

    def encode(destination, address, *_):
        encodings.append(address)
        ctypes.c_uint64.from_address(destination).value = address

    gpu.encode_tensor_map = encode
    wanted, maps, launched = built(gpu)(1 << 41), len(encodings), built(gpu)
    assert maps > 0
    assert launched(1 << 40) != wanted
    assert launched(1 << 41) == wanted
    assert len(encodings) == 2 * maps


def test_a_map_that_keeps_its_address_elsewhere_is_encoded_at_each_call(gpu):
    wanted, launched = built(gpu)(1 << 41), built(gpu)
    launched(1 << 40)
    assert launched(1 << 41) == wanted
