import json
from importlib.resources import files
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from sdpa_graph.serialization.json_schema import json_schema
from sdpa_graph.serialization.keys import VERSION
from tests.frontend.graphs import doubling

PUBLISHED = (files("sdpa_graph") / "graph.schema.json").read_text(encoding="utf-8")
VALIDATOR = Draft202012Validator(json.loads(PUBLISHED))


def test_the_published_schema_is_the_reader_s():
    assert json_schema() + "\n" == PUBLISHED
    Draft202012Validator.check_schema(VALIDATOR.schema)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_the_files_of_each_version_conform(version):
    paths = Path(__file__).parent.glob(f"version_{version}*.json")
    documents = [json.loads(path.read_bytes()) for path in paths]
    assert {document["version"] for document in documents} == {version}
    for document in documents:
        VALIDATOR.validate(document)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"uid": 7', '"uid": 7, "colour": 1'),
        ('"uid": 7, ', ""),
        ("[4, 8]", "[4, 8.5]"),
        ('"MUL"', '"TIMES"'),
        ('"pointwise"', '"matmul"'),
        ('"version": 4', '"version": 1'),
        ('"version": 4', '"version": 5'),
    ],
)
def test_what_the_reader_refuses_does_not_conform(old, new):
    text = doubling()[0].to_json()
    assert VALIDATOR.is_valid(json.loads(text))
    assert not VALIDATOR.is_valid(json.loads(text.replace(old, new)))
