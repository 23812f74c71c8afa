"""The tensors of a dump, and the references to them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sdpa_graph.nodes.dtypes import INT64, DataType
from sdpa_graph.nodes.enums import ScalarType
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.serialization.codecs import (
    INTEGER,
    Codec,
    array_of,
    excerpt,
    malformed,
    object_of,
    optional,
    read_record,
)
from sdpa_graph.serialization.cudnn.keys import BY_NAME, TENSOR_EXTRAS, TENSOR_FIELDS
from sdpa_graph.serialization.limits import MAX_TENSORS

_Record = dict[str, Any]


class TensorTable:
    """Version 1.0 keys a tensor by its uid or else by its name, and 2.0 always by its uid."""

    def __init__(self, version: str, value: object, path: str) -> None:
        self._is_by_name = version == BY_NAME
        self._positions: dict[str, int] = {}
        self._records: list[_Record] = []
        self.tensors: list[Tensor] = []
        for key, record in self._entries(value, path):
            if key in self._positions:
                first = self.tensors[self._positions[key]].source
                raise malformed(f"{record['source']}.uid", f"uid {key} also belongs to {first}")
            self._positions[key] = len(self.tensors)
            self._records.append(record)
            self.tensors.append(_tensor(record))

    def _entries(self, value: object, path: str) -> Iterator[tuple[str, _Record]]:
        def read(value: object, path: str) -> _Record:
            return read_record(value, path, TENSOR_FIELDS | TENSOR_EXTRAS) | {"source": path}

        if self._is_by_name:
            yield from optional(object_of(Codec(read), MAX_TENSORS), {}).read(value, path).items()
        else:
            records = array_of(Codec(read), limit=MAX_TENSORS).read(value, path)
            yield from ((str(record["uid"]), record) for record in records)

    def position(self, reference: object, path: str) -> int:
        if not (self._is_by_name and isinstance(reference, str)):
            reference = INTEGER.read(reference, path)
        if str(reference) not in self._positions:
            raise malformed(path, f"there is no tensor {excerpt(repr(reference))}")
        return self._positions[str(reference)]

    def link_offsets(self) -> list[str]:
        """Gives each ragged tensor its offsets, and says which of those had to be made up."""
        losses: list[str] = []
        for position, record in enumerate(self._records):
            if "ragged_offset_uid" not in record:
                continue
            tensor, uid = self.tensors[position], record["ragged_offset_uid"]
            if self._is_by_name:
                name = record.get("ragged_offset_name", "")
                offsets = self._named_offsets(tensor, uid, name, losses)
            else:
                offsets = self.position(uid, f"{tensor.source}.ragged_offset_uid")
            self.tensors[position] = replace(tensor, ragged_offset=offsets)
        return losses

    def _named_offsets(self, ragged: Tensor, uid: int, name: str, losses: list[str]) -> int:
        """Version 1.0 lists only tensors on ports, and writes 0 for a uid that is not set."""
        key = str(uid) if uid else name
        zero = self._positions.get("0")
        if not uid and name and zero is not None and self.tensors[zero].name == name:
            return zero
        if key and key in self._positions:
            return self._positions[key]
        dim = (sum(ragged.dim[:1]) + 1, 1, 1, 1)
        sharing = "" if key else " Having neither name nor uid, they serve this tensor alone."
        losses.append(
            f"{ragged.source}: version 1.0 does not list the ragged offsets {name!r}. They are "
            f"taken to be INT64 with dim {dim}; call set_data_type if they are INT32.{sharing}"
        )
        if key:
            self._positions[key] = len(self.tensors)
        source = f"{ragged.source}.ragged_offset_uid"
        self.tensors.append(Tensor(name, dim, (1, 1, 1, 1), INT64, uid or None, source=source))
        return len(self.tensors) - 1


def _tensor(record: _Record) -> Tensor:
    fields = {key: record[key] for key in (*TENSOR_FIELDS, "source") if key in record}
    tensor = Tensor(**fields, uid=record["uid"] if record.get("uid_assigned", True) else None)
    constant = record.get("compile_time_constant_value")
    if record.get("has_compile_time_constant") and not constant:
        raise malformed(tensor.source, "missing key 'compile_time_constant_value'")
    if not (scalar := constant or record["pass_by_value"]):
        return tensor
    dtype, number = scalar
    return replace(
        tensor,
        data_type=dtype if tensor.data_type is DataType.NOT_SET else tensor.data_type,
        value=number,
        scalar_type=ScalarType.COMPILE_TIME_CONST if constant else ScalarType.RUNTIME_PARAM,
    )
