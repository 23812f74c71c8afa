"""How each of a problem's tensors lies in memory."""

from dataclasses import dataclass

from sdpa_graph.bench.rows.problem import Problem
from sdpa_graph.nodes.dtypes import FLOAT, INT32, INT64, DataType
from sdpa_graph.nodes.tensor import row_major

# Each tensor that has a row for each token, and the one whose shape it has.
TOKEN_PORTS = {x: x for x in ("q", "k", "v", "o", "stats")}
TOKEN_PORTS |= {"dq": "q", "dk": "k", "dv": "v", "dO": "o"}

_ONE = 1, 1, 1, 1


@dataclass(frozen=True)
class Storage:
    """`dims` are as a graph declares them: with the longest length, however it is packed."""

    dims: tuple[int, ...]
    dtype: DataType
    has_heads_innermost: bool = False
    packed_tokens: int = 0

    @property
    def strides(self) -> tuple[int, ...]:
        if not self.has_heads_innermost:
            return row_major(self.dims)
        _, heads, rows, features = self.dims
        return rows * heads * features, features, heads * features, 1


def storage_of(p: Problem, port: str) -> Storage:
    if port in TOKEN_PORTS:
        return _token_storage(p, TOKEN_PORTS[port])
    queries, keys = max(p.query_lengths), max(p.key_lengths)
    match port.split("_"):
        case ["offsets", _]:
            return Storage((p.batch + 1, 1, 1, 1), INT32)
        case ["seq", "len", _]:
            return Storage((p.batch, 1, 1, 1), INT32)
        case [_, "table"]:
            return Storage((p.batch, 1, p.pages_a_sequence, 1), INT32)
        case ["bias" | "dbias"]:
            return Storage((1, p.heads, queries, keys), DataType.BFLOAT16)
        case ["sinks" | "dsinks"]:
            return Storage((1, p.heads, 1, 1), FLOAT)
        case ["table" | "dtable"]:  # an entry for each distance from query to key
            return Storage((p.heads, 2 * keys - 1), FLOAT)
        case ["documents"]:
            return Storage((p.batch, keys), INT32)
        case ["prefixes"]:
            return Storage((p.batch,), INT32)
        case ["seed" | "offset"]:
            return Storage(_ONE, INT64)
        case ["scale" | "descale" | "amax", _]:
            return Storage(_ONE, FLOAT)
    raise KeyError(port)


def _token_storage(p: Problem, port: str) -> Storage:
    is_cache = port in ("k", "v")
    heads, lengths = (p.kv_heads, p.key_lengths) if is_cache else (p.heads, p.query_lengths)
    features = {"stats": 1, "v": p.value_size, "o": p.value_size}.get(port, p.head_size)
    dims, tokens = (p.batch, heads, max(lengths), features), sum(lengths) * p.packed
    if port == "stats":
        return Storage(dims, FLOAT, p.packed, tokens)
    if is_cache and p.page_size:
        dims, tokens = (sum(-(-n // p.page_size) for n in lengths), heads, p.page_size, features), 0
    dtype = DataType.FP8_E4M3 if p.fp8 or (is_cache and p.fp8_cache) else DataType.BFLOAT16
    return Storage(dims, dtype, p.layout == "bshd", tokens)
