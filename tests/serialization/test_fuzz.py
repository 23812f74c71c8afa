"""Whatever a file holds, it is refused, or reported on, or planned. Nothing else is raised."""

import json
import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sdpa_graph as sg
from sdpa_graph.backends.triton.emit import emit
from sdpa_graph.frontend.pygraph import compilation_of

FOLDER = Path(__file__).parent
SAMPLES = {
    "declared": sorted(FOLDER.glob("version_?.json")),
    "expanded": [FOLDER / "version_3_expanded.json"],
    "dumps": sorted(FOLDER.glob("cudnn_dumps/*/*.json")),
}

numbers = st.one_of(
    st.integers(-2, 9),
    st.sampled_from([2**30, 2**31, -(2**31), 2**63, -(2**63) - 1, 10**39, 10**41]),
    st.floats(),
)
values = st.recursive(
    st.none() | st.booleans() | numbers | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=2)
    ),
    max_leaves=4,
)
seeded = settings(max_examples=100, derandomize=True)


def places(holder):
    """Each object or array under `holder`, with each of its keys."""
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from places(holder[key])


@st.composite
def mutated(draw, paths):
    """Mostly a value moves to a place like its own, so that the file gets past the reader."""
    document = json.loads(draw(st.sampled_from(paths)).read_bytes())
    random = draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 3))):
        everywhere = list(places(document))
        if not everywhere:
            break
        holder, key = random.choice(everywhere)
        change = random.choices(["move", "number", "drop", "anything"], [6, 3, 1, 1])[0]
        if change == "drop":
            del holder[key]
        elif change == "anything":
            holder[key] = draw(values)
        elif change == "number" and type(holder[key]) in (int, float, type(None)):
            holder[key] = draw(numbers)
        else:
            alike = [other[at] for other, at in everywhere if at == key]
            holder[key] = json.loads(json.dumps(random.choice(alike)))
    return json.dumps(document)


def take_through(text):
    try:
        with warnings.catch_warnings(action="ignore", category=sg.LossyDumpWarning):
            graph = sg.from_json(text, target="sm_90", backend="interpreter")
    except sg.GraphFormatError as error:
        assert str(error).startswith(("$", "line ", "byte "))  # noqa: PT017 (it need not raise)
        return
    saved = graph.to_json()
    assert sg.from_json(saved).to_json() == saved
    assert json.loads(repr(graph))["json_version"] == "2.0"
    graph.check(rules="cudnn")
    if graph.check().ok and '"sdpa' not in saved.partition('"nodes"')[2]:
        plan = compilation_of(graph).plan.kernels
        for stage in plan.stages:
            compile(emit(stage).text, stage.name, "exec")
    elif graph.check().ok:  # planning the composites is left to the fuzzing of attention
        assert sg.from_json(graph.to_json(expanded=True), target="sm_90").check().ok


@pytest.mark.parametrize("form", SAMPLES)
@seeded
@given(data=st.data())
def test_a_file_with_changed_values(form, data):
    take_through(data.draw(mutated(SAMPLES[form])))


@seeded
@given(data=st.data(), path=st.sampled_from([x for paths in SAMPLES.values() for x in paths]))
def test_a_file_with_changed_bytes(data, path):
    contents = path.read_bytes()
    start = data.draw(st.integers(0, len(contents)))
    stop = start + data.draw(st.integers(0, 3) | st.integers(0, len(contents)))
    insert = data.draw(st.binary(max_size=3) | st.text('[]{}",:\\0-e.\n').map(str.encode))
    take_through(contents[:start] + insert + contents[stop:])
