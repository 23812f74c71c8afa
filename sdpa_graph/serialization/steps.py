"""How the steps of an expanded node are spelled."""

from types import SimpleNamespace
from typing import Any

from sdpa_graph.nodes import primitives as p
from sdpa_graph.nodes.checks import Capacity, Check, Rule, Scope
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.expanded import Step
from sdpa_graph.nodes.op_table import Op, ReduceKind
from sdpa_graph.nodes.values import Constant, Parameter, Pointwise, Value
from sdpa_graph.serialization.codecs import (
    FLAG,
    INTEGER,
    NUMBER,
    STRING,
    Codec,
    Fields,
    array_of,
    malformed,
    member_of,
    named,
    optional,
    read_field,
    read_object,
    read_record,
    record_schema,
    write_record,
)

_TYPE, _INTEGERS = member_of(DataType), array_of(INTEGER)
_BOUNDS = array_of(INTEGER, length=3)
_SUMMATION = {"is_repeatable": FLAG, "parts": optional(INTEGER), "part_size": optional(INTEGER)}


def _read_range(value: object, path: str) -> range:
    start, stop, step = _BOUNDS.read(value, path)
    if step == 0:
        raise malformed(f"{path}[2]", "a step cannot be 0")
    return range(start, stop, step)


_RANGE = Codec(_read_range, lambda span: [span.start, span.stop, span.step], _BOUNDS.schema)


def _record(kind: type, fields: Fields) -> Codec:
    return Codec(
        lambda value, path: kind(**read_record(value, path, fields)),
        lambda record: write_record(record, fields),
        record_schema(fields),
    )


_RULE = _record(Rule, {"scope": member_of(Scope), "message": STRING})
_MAX_RULES = 4096

ATTRIBUTES: dict[type[Value], Fields] = {
    p.Input: {"port": STRING},
    Constant: {"number": NUMBER, "type": _TYPE},
    Parameter: {"name": STRING, "number": NUMBER, "type": _TYPE},
    Capacity: {"name": STRING, "number": INTEGER, "type": _TYPE, "position": INTEGER},
    p.Index: {"rank": INTEGER, "axis": INTEGER, "size": INTEGER},
    Pointwise: {"op": member_of(Op), "type": _TYPE},
    p.Matmul: {"summation": _record(p.Summation, _SUMMATION)},
    p.Reduce: {"kind": member_of(ReduceKind), "axis": INTEGER, "size": INTEGER},
    p.Amax: {"dim": _INTEGERS},
    p.Gather: {},
    p.Scatter: {"dim": _INTEGERS},
    p.Transpose: {"permutation": _INTEGERS},
    p.Reshape: {"dim": _INTEGERS},
    p.Broadcast: {"dim": _INTEGERS},
    p.Slice: {"ranges": array_of(_RANGE)},
    p.Repeat: {"axis": INTEGER, "times": INTEGER},
    Check: {"rules": array_of(_RULE, limit=_MAX_RULES)},
}
_PRIMITIVE = named({primitive.__name__.lower(): primitive for primitive in ATTRIBUTES})
_FIELDS = {
    primitive: {
        "primitive": named({primitive.__name__.lower(): primitive}),
        **attributes,
        "operands": array_of(INTEGER, limit=_MAX_RULES) if primitive is Check else _INTEGERS,
        "origin": STRING,
    }
    for primitive, attributes in ATTRIBUTES.items()
}


def _read_step(value: object, path: str) -> Step:
    primitive = read_field(read_object(value, path), path, "primitive", _PRIMITIVE)
    record = read_record(value, path, _FIELDS[primitive])
    attributes = {key: record[key] for key in ATTRIBUTES[primitive]}
    return Step(primitive, record["operands"], attributes, record["origin"])


def _write_step(step: Step) -> dict[str, Any]:
    return write_record(SimpleNamespace(**vars(step), **step.attributes), _FIELDS[step.primitive])


STEP = Codec(_read_step, _write_step, {"oneOf": [record_schema(x) for x in _FIELDS.values()]})
