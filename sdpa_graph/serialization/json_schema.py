"""The format as a JSON Schema. Run this module with `python -m` to print `graph.schema.json`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sdpa_graph.serialization.codecs import UNREAD, Codec, one_of, record_schema
from sdpa_graph.serialization.keys import (
    ENVELOPE,
    GRAPH_FIELDS,
    NODE_FIELDS,
    TENSOR_FIELDS,
    VERSION,
    contents,
    kinds_of,
    known_to,
)


def json_schema() -> str:
    """A definition is named for the version that last changed it, and takes one line."""
    definitions: dict[str, str] = {}

    def defined(name: str, version: int, schema: Mapping[str, Any]) -> dict[str, str]:
        key = definitions.setdefault(json.dumps(schema), f"{name}_{version}")
        return {"$ref": f"#/$defs/{key}"}

    def graph(version: int) -> dict[str, str]:
        tensor = defined("tensor", version, record_schema(known_to(version, TENSOR_FIELDS)))
        nodes = []
        for name, kind in kinds_of(version).items():
            fields = {"kind": one_of([name]), **known_to(version, NODE_FIELDS[kind])}
            nodes.append(defined(name, version, record_schema(fields)))
        envelope = ENVELOPE | {"version": _described({"const": version})}
        records = contents(_described(tensor), _described({"oneOf": nodes}))
        return defined("graph", version, record_schema(envelope | GRAPH_FIELDS | records))

    versions = json.dumps([graph(version) for version in range(1, VERSION + 1)])
    lines = ",\n".join(f'    "{key}": {text}' for text, key in definitions.items())
    return f"""{{
  "$schema": "https://json-schema.org/draft/2020-12/schema",
  "title": "A graph saved by sdpa_graph",
  "oneOf": {versions},
  "$defs": {{
{lines}
  }}
}}"""


def _described(schema: Mapping[str, Any]) -> Codec:
    return replace(UNREAD, schema=schema)


if __name__ == "__main__":
    print(json_schema())
