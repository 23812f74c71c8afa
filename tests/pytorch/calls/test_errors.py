"""A wrong argument of `attention` is named."""

import numpy as np
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import sdpa_graph


def zeros(*shape, **options):
    return torch.zeros(shape, **options)


def ints(*shape, **options):
    return zeros(*shape, dtype=torch.int32, **options)


DENSE = {"query": zeros(2, 4, 5, 8), "key": zeros(2, 4, 7, 8), "value": zeros(2, 4, 7, 8)}
PACKED = dict.fromkeys(DENSE, zeros(9, 4, 8)) | {"cu_seqlens": ints(3)}
PAGED = {"page_table": ints(2, 3), "seqlens_kv": ints(2)}

WRONG_TYPES = [
    ({"query": [1.0]}, "query must be a torch tensor, not a list"),
    ({"query": DENSE["query"].double()}, "query has dtype torch.float64, but must have"),
    ({"key": DENSE["key"].half()}, "key has dtype torch.float16, but query has torch.float32"),
    ({"value": DENSE["value"].bfloat16()}, "value has dtype torch.bfloat16"),
    ({"value": DENSE["value"].to_sparse()}, "value has layout torch.sparse_coo"),
    ({"attn_mask": ints(5, 7)}, "attn_mask has dtype torch.int32"),
    ({"dropout_p": None}, "dropout_p must be a number"),
    ({"is_causal": 1}, "is_causal must be True or False"),
    ({"enable_gqa": None}, "enable_gqa must be True or False"),
    ({"deterministic": "yes"}, "deterministic must be True or False"),
    ({"return_lse": 0}, "return_lse must be True or False"),
    ({"scale": zeros()}, "scale must be a number"),
    ({"window": 128}, r"window must be a pair \(left, right\)"),
    ({"window": (1.5, 0)}, "window's left side must be an int"),
    ({"alibi": [0.5] * 4}, "alibi must be True, False or a tensor"),
    ({"sinks": ints(4)}, "sinks has dtype"),
    ({"seqlens_kv": [3, 4]}, "seqlens_kv must be a torch tensor"),
    (PACKED | {"cu_seqlens": zeros(3)}, "cu_seqlens has dtype"),
    (PACKED | {"max_seqlen": zeros()}, "max_seqlen has dtype torch.float32"),
    (PACKED | {"max_seqlen": np.True_}, "max_seqlen must be an int or None, not True"),
    ({"is_causal": np.int64(1)}, "is_causal must be True or False, not 1"),
    (PAGED | {"page_table": zeros(2, 3)}, "page_table has dtype"),
]
WRONG_VALUES = [
    ({"key": zeros(2, 4, 7, 8, device="meta")}, "key is on meta, but query is on cpu"),
    ({"attn_mask": zeros(5, 7, device="meta")}, "attn_mask is on meta"),
    ({"alibi": zeros(4, device="meta")}, "alibi is on meta"),
    ({"seqlens_q": ints(2, device="meta")}, "seqlens_q is on meta"),
    ({"query": zeros(8)}, r"query has shape \(8,\)"),
    ({"key": zeros(2, 4, 7, 16)}, "key has shape .* the 8 features of query"),
    ({"value": zeros(2, 4, 6, 8)}, "value has shape .* the 7 rows of key"),
    ({"key": zeros(3, 4, 7, 8)}, "key has shape .* must broadcast"),
    ({"key": zeros(2, 2, 7, 8)}, "key has shape .* pass enable_gqa=True"),
    ({"value": zeros(2, 3, 7, 8), "enable_gqa": True}, "value has shape .* must divide the 4"),
    ({"value": zeros(2, 4, 7, 640)}, "value has shape .* at most 576 features"),
    ({"attn_mask": zeros(7, 5)}, r"attn_mask has shape .* the scores' \(2, 4, 5, 7\)"),
    ({"attn_mask": causal_lower_right(5, 8)}, "attn_mask is for 5 queries and 8 keys"),
    ({"attn_mask": causal_lower_right(5, 7), "alignment": "top_left"}, "but alignment is"),
    ({"dropout_p": 1.5}, "dropout_p is 1.5"),
    ({"scale": float("nan")}, "scale is nan"),
    ({"scale": 1e39}, "scale is 1e"),
    ({"softcap": 0.0}, "softcap is 0.0"),
    ({"window": (-1, 0)}, "window's left side is -1, .* None for no bound"),
    ({"alignment": "right"}, "alignment must be"),
    ({"sinks": zeros(2)}, r"sinks has shape \(2,\), but must be \(4,\) or \(2, 4\)"),
    ({"seqlens_kv": ints(3)}, r"seqlens_kv has shape \(3,\), but must be \(2,\)"),
    ({"backend": "cudnn"}, "backend must be one of"),
    ({"backend": "triton"}, "backend 'triton' runs on cuda"),
    ({"max_seqlen": 5}, "max_seqlen is given without"),
    ({"max_seqlen_kv": 5}, "max_seqlen_kv is given without"),
    ({"cu_seqlens_kv": ints(3)}, "cu_seqlens_kv is given without"),
    ({"cu_seqlens": ints(3)}, "query has shape .* with cu_seqlens"),
    (PACKED | {"value": zeros(1, 4, 9, 8)}, "value has shape .* with cu_seqlens"),
    (PACKED | {"cu_seqlens": ints(1, 3)}, "cu_seqlens has shape"),
    (PACKED | {"max_seqlen": ints(1)}, "max_seqlen has shape .* a tensor with no axes"),
    (PACKED | {"max_seqlen_kv": ints() - 1}, "max_seqlen_kv is -1"),
    ({"max_seqlen": ints()}, "max_seqlen is given without cu_seqlens"),
    (PACKED | {"cu_seqlens_kv": ints(4)}, "cu_seqlens_kv has shape"),
    (PACKED | {"query": zeros(6, 4, 8)}, "pass cu_seqlens_kv"),
    (PACKED | {"attn_mask": zeros(9, 9)}, "attn_mask cannot go with cu_seqlens"),
    ({"page_table": ints(2, 3)}, "page_table needs seqlens_kv"),
    (PAGED | {"page_table": ints(3, 3)}, "page_table has shape"),
    (PAGED | {"value": zeros(3, 4, 7, 8)}, "value has shape .* the pages of key"),
]


@pytest.mark.parametrize(
    ("error", "arguments", "message"),
    [(TypeError, *case) for case in WRONG_TYPES] + [(ValueError, *case) for case in WRONG_VALUES],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_message_names_the_argument(error, arguments, message):
    with pytest.raises(error, match=message):
        sdpa_graph.attention(**DENSE | arguments)


@pytest.mark.gpu
def test_a_tensor_left_on_the_cpu_is_named():
    arguments = {name: x.cuda() for name, x in DENSE.items()}
    with pytest.raises(ValueError, match="seqlens_kv is on cpu, but query is on cuda:0"):
        sdpa_graph.attention(**arguments, seqlens_kv=ints(2))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("is_causal", np.True_, np.int64(1)),
        ("alibi", np.False_, np.float64(0)),
        ("scale", np.float32(1), np.True_),
        ("window", (np.int32(1), 0), (np.True_, 0)),
        ("max_seqlen", np.int64(1), np.True_),
        ("max_seqlen", torch.tensor(1), torch.tensor(True)),
        ("max_seqlen", torch.tensor(1), torch.tensor([1])),
        ("max_seqlen", torch.tensor(1), torch.tensor(-1)),
    ],
)
def test_a_repeated_call_refuses_what_a_first_one_does(name, good, bad):
    arguments = PACKED | {"cu_seqlens": torch.arange(10)}
    for _ in ("first", "repeated"):
        with pytest.raises((TypeError, ValueError), match=name):
            sdpa_graph.attention(**arguments, **{name: bad})
        assert sdpa_graph.attention(**arguments, **{name: good}).shape == (9, 4, 8)
