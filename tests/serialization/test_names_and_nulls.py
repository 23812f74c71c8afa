import json

import pytest

import sdpa_graph as sg
from tests.frontend.graphs import METHODS, attention

HOSTILE = "a\x1b[2J\x9b\r\u202eb"
NOT_OPTIONS = "kind", "name", "inputs", "outputs", "compute_data_type"


@pytest.mark.parametrize("method", METHODS)
def test_null_leaves_each_option_of_attention_unset(method):
    text = attention(method)[0].to_json()
    document = json.loads(text)
    (node,) = document["nodes"]
    node |= {key: None for key in node if key not in NOT_OPTIONS}
    assert sg.from_json(json.dumps(document)).to_json() == text


def is_harmless(text):
    return text.replace("\n", "").isprintable()


def renamed(value):
    """The same document, with a hostile end to every name."""
    if isinstance(value, list):
        return [renamed(entry) for entry in value]
    if not isinstance(value, dict):
        return value
    names = {key: value[key] + HOSTILE for key in ("name", "origin") if key in value}
    return {key: renamed(entry) for key, entry in value.items()} | names


@pytest.mark.parametrize("expanded", [False, True])
def test_explain_escapes_names(expanded):
    document = renamed(json.loads(attention()[0].to_json(expanded=expanded)))
    text = sg.from_json(json.dumps(document), backend="interpreter").explain()
    assert r"a\x1b[2J\x9b\r\u202eb" in text
    assert is_harmless(text)


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("rules", ["native", "cudnn"])
def test_problems_escape_names_and_ports(expanded, rules):
    document = renamed(json.loads(attention()[0].to_json(expanded=expanded)))
    document["nodes"][0]["outputs"][HOSTILE] = len(document["tensors"])
    document["nodes"][0]["inputs"][HOSTILE] = len(document["tensors"]) + 1
    document["tensors"] += [document["tensors"][-1], document["tensors"][0] | {"dim": [-1]}]
    report = sg.from_json(json.dumps(document)).check("sm_90", rules)
    assert not report
    assert is_harmless(str(report))
