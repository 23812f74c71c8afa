"""`sdpa_graph.attention`: chooses the way that a call takes."""

from typing import Any

import torch

from sdpa_graph.pytorch import signatures
from sdpa_graph.pytorch.calls.checks import is_dtensor
from sdpa_graph.pytorch.nested import attend_nested
from sdpa_graph.pytorch.ops import warm_calls
from sdpa_graph.pytorch.ops.call_keys import operands_first, read_bounds
from sdpa_graph.pytorch.ops.interception import is_intercepted
from sdpa_graph.pytorch.ops.routes import Route

_ROUTE = Route()


@signatures.implements(signatures.attention)
def attention(*args: Any, **kwargs: Any) -> Any:
    if len(args) < 3:
        args = operands_first(signatures.attention, args, kwargs)
    if "max_seqlen" in kwargs or "max_seqlen_kv" in kwargs:
        read_bounds(kwargs)
    plain = torch.Tensor
    if type(args[0]) is not plain or type(args[1]) is not plain or type(args[2]) is not plain:
        if any(map(is_dtensor, args[:3])):
            from sdpa_graph.pytorch.distributed.dtensor import attend_sharded

            return attend_sharded(_ROUTE.bind(args, kwargs))
        if any(isinstance(x, torch.Tensor) and x.layout is torch.jagged for x in args[:3]):
            return attend_nested(attention, _ROUTE.bind(args, kwargs))
    if is_intercepted():
        return warm_calls.attend_cold(_ROUTE, _ROUTE.bind(args, kwargs))
    return warm_calls.attend(_ROUTE, args, kwargs)
