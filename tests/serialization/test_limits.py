"""Past a limit a file is refused, and up to it the work is in proportion to the file."""

import gc
import json
import re
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

import sdpa_graph as sg
from sdpa_graph import data_type
from sdpa_graph.nodes.values import constant
from sdpa_graph.passes.simplify.identities import simplify
from sdpa_graph.serialization import limits
from sdpa_graph.serialization.parsing import parse
from tests.frontend.graphs import doubling, new_graph

DIM = (2, 2, 16, 16)


def nulls(number):
    return ", ".join(["null"] * number)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[4, 8]", lambda: "[" * 14 + "]" * 14, "line 9, column 39: it is nested deeper than"),
        ("[4, 8]", lambda: "[" * 10**6, "nested deeper than the limit of 16"),
        ("[4, 8]", lambda: f"[{nulls(65)}]", "dim: there are 65 entries, and the limit is 64"),
        ("[4, 8]", lambda: f"[{'9' * 41}]", "dim[0]: the integer has more digits than the limit"),
        ("[4, 8]", lambda: f"[-{'9' * 10**6}]", "dim[0]: the integer has more digits than"),
        ('"x"', lambda: f'"{"x" * 4097}"', "name: expected no more than the limit of 4096"),
        ('"nodes": [', lambda: f'"nodes": [{nulls(10**5)}, ', "$.nodes: there are 100001 entries"),
        ('"tensors": [', lambda: f'"tensors": [{nulls(200_000)}, ', "the limit is 200000"),
        ("{", lambda: " " * 2**27, "the file is larger than the limit of 128 MiB"),
    ],
)
def test_a_file_past_a_limit_is_refused(old, new, message):
    with pytest.raises(sg.GraphFormatError, match=re.escape(message)):
        sg.from_json(doubling()[0].to_json().replace(old, new(), 1))


def test_empty_arrays_are_counted_before_they_are_made(monkeypatch):
    monkeypatch.setattr("sdpa_graph.serialization.limits.MAX_CONTAINERS", 3)
    with pytest.raises(sg.GraphFormatError, match="line 1, column 10: there are more objects"):
        sg.from_json("[[], [], [], oops")


@pytest.mark.parametrize("entry", ["{}", "[]", "0", '""', '{"a":0}', '"a":0'])
def test_a_flood_of_entries_is_refused_before_any_is_decoded(monkeypatch, entry):
    monkeypatch.delattr("sdpa_graph.serialization.parsing._DECODER")
    opener, closer = "{}" if entry == '"a":0' else "[]"
    with pytest.raises(sg.GraphFormatError, match="more entries than the limit of 500000"):
        sg.from_json(f'{{"nodes": {opener}{f"{entry}," * 2_999_000}{entry}{closer}}}')


def test_an_array_may_have_as_many_entries_as_the_limit():
    text = json.dumps([["],[", {"}": ","}], *[0] * (limits.MAX_STEPS - 1)])
    assert len(parse(text)) == limits.MAX_STEPS


def test_a_file_at_the_limits_loads():
    name = '["{' * 1365 + "\\"
    graph = sg.pygraph(name)
    graph.tensor([1] * limits.MAX_ENTRIES, uid=10**limits.MAX_DIGITS - 1)
    assert len(name) == limits.MAX_NAME_LENGTH
    assert sg.from_json(graph.to_json()).to_json() == graph.to_json()


def test_a_graph_past_a_limit_is_not_saved():
    with pytest.raises(sg.GraphFormatError, match=r"not be loaded again: \$\.name: .* 4096"):
        sg.pygraph("x" * 4097).to_json()


def chain(link):
    def build(length):
        graph = new_graph()
        x, other = graph.tensor(DIM), graph.tensor(DIM)
        for _ in range(length):
            x = link(graph, x, other)
        x.set_output(True)
        return graph

    return build


def ragged_sum(length):
    graph = new_graph()
    starts = graph.tensor([3], data_type=data_type.INT32)
    x = sum(graph.tensor(DIM, ragged_offset=starts) for _ in range(length))
    lengths = {"cu_seq_len_q": starts, "cu_seq_len_kv": starts, "use_padding_mask": True}
    graph.sdpa(x, x, x, True, **lengths)[0].set_output(True)
    return graph


@pytest.fixture
def _no_collection_by_chance():
    """A value that is still interned costs fewer calls."""
    gc.disable()
    yield
    gc.enable()


def calls_to_load_and_save(graph, plans):
    """The nodes are listed last to first, which makes a naive search start anew at each."""
    document = json.loads(graph.to_json())
    text = json.dumps(document | {"nodes": document["nodes"][::-1]})
    calls = count()
    gc.collect(0)  # what the last count left. Late in a run, the whole heap takes seconds.
    sys.setprofile(lambda *_: next(calls))
    try:
        loaded = sg.from_json(text, target="sm_90", backend="interpreter")
        repr(loaded), loaded.to_json(), loaded.to_json(expanded=True)
        if plans:
            loaded.explain()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize(
    ("build", "length", "plans"),
    [
        pytest.param(chain(lambda g, x, y: x + y), 96, True, id="pointwise"),
        pytest.param(chain(lambda g, x, y: x @ y), 8, True, id="matmuls"),
        pytest.param(
            chain(lambda g, x, y: g.sdpa(x, y, y, True, score_mod=lambda g, s: -s)[0]),
            3,
            True,
            id="attention",
        ),
        pytest.param(ragged_sum, 32, False, id="ragged"),
    ],
)
@pytest.mark.usefixtures("_no_collection_by_chance")
def test_each_further_link_of_a_chain_takes_as_many_calls(build, length, plans):
    _, short, middle, long = (
        calls_to_load_and_save(build(n), plans) for n in (1, length, 2 * length, 4 * length)
    )
    assert long - middle < 1.02 * 2 * (middle - short)


@pytest.mark.slow
def test_a_chain_of_ten_thousand_nodes_is_read_and_planned():
    text = chain(lambda g, x, _: g.tanh(x))(10_000).to_json()
    assert "tanh.9999" in sg.from_json(text, target="sm_90").explain()


def test_folded_integers_wrap_around_and_do_not_grow():
    x = constant(3)
    for _ in range(90):
        x = x * x
    assert simplify(x) is constant(pow(3, 2**90, 2**32))


def test_reading_and_validating_import_no_slow_library():
    script = (
        "import sys, sdpa_graph; assert sdpa_graph.from_json(sys.stdin.read()).check('sm_90');"
        "print(sys.modules.keys() & {'networkx', 'numpy', 'torch', 'triton'})"
    )
    text, root = doubling()[0].to_json(expanded=True), Path(__file__).parents[2]
    output = subprocess.check_output(
        [sys.executable, "-c", script], input=text, text=True, cwd=root
    )
    assert output == "set()\n"
