"""Makes a probe's operands and reads its results. These are graphs so that they can be replayed."""

import math
from collections.abc import Sequence

import torch

from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.pytorch.calls.call import Tensors
from sdpa_graph.pytorch.graphs.declarations import Declarations
from sdpa_graph.pytorch.runtime.cache import CachedGraph

# What a probe gives the rows that are hidden.
_HIDDEN = {"shown_q": -math.inf, "shown_kv": 0.0}


def _ones(declarations: Declarations, _settings: None) -> None:
    index = declarations.graph.gen_index(declarations.input("template"), 0)
    declarations.output("ones", declarations.graph.binary_select(1.0, 0.0, index >= 0))


def _shown(declarations: Declarations, _settings: None) -> None:
    for name, hidden in _HIDDEN.items():
        if name in declarations.given:
            found = declarations.input(f"probed_{name}")
            declarations.output(name, declarations.graph.cmp_neq(found, hidden))


_ONES = CachedGraph("fp8_probe_ones", _ones)
_SHOWN = CachedGraph("fp8_probe_shown", _shown)


def ones(beside: torch.Tensor, shapes: Sequence[Shape], backend: str) -> list[torch.Tensor]:
    """In bf16. They share their memory."""
    flat = beside.new_empty(max(map(math.prod, shapes)), dtype=torch.bfloat16)
    _ONES(None, {"template": flat, "ones": flat}, (), backend)
    return [flat[: math.prod(shape)].view(shape) for shape in shapes]


def shown(probed: Tensors, backend: str) -> Tensors:
    """Boolean columns, from the log-sum-exp as "shown_q" and a feature of dV as "shown_kv"."""
    columns = {name: x.new_empty((*x.shape, 1), dtype=torch.bool) for name, x in probed.items()}
    given = {f"probed_{name}": x.flatten() for name, x in probed.items()}
    _SHOWN(None, given | {name: x.flatten() for name, x in columns.items()}, (), backend)
    return columns
