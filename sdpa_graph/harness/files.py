"""A graph's tensors in safetensors files. They have the declared dim there, and no strides."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, deserialize

from sdpa_graph.backends.torch_interop import torch_dtype
from sdpa_graph.frontend.launching.signature import Signature
from sdpa_graph.harness.memory import Memory, as_bytes, laid_out, shaped
from sdpa_graph.harness.ragged import addressing_inputs
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.tensor import Tensor, matches_dim, may_overlap
from sdpa_graph.whole_files import write_whole

_RESERVED_NAME = "__metadata__"
# By their names in a file. safetensors writes all of these, but its `load` knows no F8_E8M0.
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class TensorFileError(Exception):
    """The file cannot be read, or does not hold inputs of this graph."""


def tensor_names(signature: Signature) -> dict[int, str]:
    """As `graph(...)` knows them. One with no name of its own goes by its uid."""
    usable = {name for name in signature.by_name if name.isprintable() and name != _RESERVED_NAME}
    names = {}
    for slot in signature.slots:
        name = slot.name
        if name not in usable:
            name = f"uid_{slot.tensor.uid}"
            while name in usable:
                name += "_"
        names[slot.position] = name
    return names


def read_inputs(path: Path, graph: Graph, names: Mapping[int, str]) -> Memory:
    try:
        entries = deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
        tensors = {name: _tensor(name, entry) for name, entry in entries}
    except OSError as error:
        raise TensorFileError(error.strerror) from None
    except (SafetensorError, ValueError) as error:
        raise TensorFileError(f"not a safetensors file that torch can read: {error}") from None

    positions = {names[position]: position for position in graph.inputs}
    faults = [
        f"the graph has no input {name!r}; it has {', '.join(positions)}"
        for name in tensors
        if name not in positions
    ]
    given = {at: tensors[name] for name, at in positions.items() if name in tensors}
    for position, values in given.items():
        faults += _mismatches(names[position], values, graph.tensors[position].in_bytes)
        if missing := [names[at] for at in addressing_inputs(graph, position) if at not in given]:
            faults.append(f"{names[position]!r} is ragged, so it needs {', '.join(missing)} too")
    if faults:
        raise TensorFileError("\n".join(faults))
    return {at: laid_out(values, graph.tensors[at]) for at, values in given.items()}


def write_tensors(path: Path, graph: Graph, memory: Memory, names: Mapping[int, str]) -> None:
    tensors = {names[at]: shaped(x, graph.tensors[at]).contiguous() for at, x in memory.items()}
    write_whole(path, safetensors.torch.save(tensors))


def _tensor(name: str, entry: Mapping[str, Any]) -> torch.Tensor:
    if (dtype := _DTYPES.get(entry["dtype"])) is None:
        raise TensorFileError(f"{name!r} has dtype {entry['dtype']}, which no input is given in")
    if not entry["data"]:  # which `frombuffer` refuses
        return torch.empty(entry["shape"], dtype=dtype)
    return torch.frombuffer(entry["data"], dtype=dtype).view(entry["shape"])


def _mismatches(name: str, values: torch.Tensor, tensor: Tensor) -> Iterator[str]:
    dtype, shape = torch_dtype(tensor.data_type), tuple(values.shape)
    if values.dtype is not dtype:
        yield f"{name!r} has dtype {values.dtype}, but is declared as {dtype}"
    elif tensor.is_ragged:
        return
    elif not matches_dim(shape, tensor.dim):
        yield f"{name!r} has shape {shape}, but is declared with dim {tensor.dim}"
    elif may_overlap(tensor.dim, tensor.stride):
        if not as_bytes(shaped(laid_out(values, tensor), tensor)).equal(as_bytes(values)):
            yield f"{name!r} has unequal elements in one place, under stride {tensor.stride}"
