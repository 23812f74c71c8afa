"""Draws dropout's seed, such that a compiled backward has the seed of its forward.

To meet `activation_memory_budget`, torch's partitioner may repeat any op in backward, and with a
budget of 0 it repeats them all. It replays the generator only for a random op that is marked for
recomputation, and replays cost time and detach a GPU's draws from `torch.manual_seed`. So the draw
is marked for recomputation and a copy of it for saving: the draw is repeated only if nothing is
saved, and then it is replayed.
"""

import torch
from torch.utils.checkpoint import CheckpointPolicy

from sdpa_graph.backends.torch_private import will_be_partitioned
from sdpa_graph.pytorch.calls.call import Call, Tensors


def draw_seed(device: torch.device) -> torch.Tensor:
    """From torch's generator, which checkpointing restores and CUDA graphs advance."""
    if torch.compiler.is_compiling():
        # Torch merges equal calls of a custom op, even a random one, but never two of `empty`.
        unique = torch.empty(1, dtype=torch.int64, device=device)
        return torch.ops.sdpa_graph.dropout_seed(unique)  # type: ignore[no-any-return]
    return _draw(device)


def used(call: Call) -> torch.Tensor:
    """An op returns its seed, so that a checkpoint that saves the op's results saves that too."""
    tensors = call.tensors
    return tensors["seed"].clone() if "seed" in tensors else tensors["q"].new_empty(0)


def to_save(call: Call, used_seed: torch.Tensor) -> Tensors:
    if "seed" not in call.tensors:
        return {}
    _mark_draws()  # which an exported program that was decomposed has not done
    return {"seed": used_seed}


def _draw(device: torch.device) -> torch.Tensor:
    return torch.randint(2**62, (1,), device=device)


def _draw_and_mark(like: torch.Tensor) -> torch.Tensor:
    seed: torch.Tensor = torch.ops.sdpa_graph.random_seed(like).abs()  # a copy that no pass removes
    _mark_draws()
    return seed


def _mark_draws() -> None:
    """In the graph that is being traced, if it is partitioned. In any other, torch refuses them."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if (mode := get_proxy_mode()) is None or not will_be_partitioned(graph := mode.tracer.graph):
        return
    for draw in graph.find_nodes(
        op="call_function", target=torch.ops.sdpa_graph.random_seed.default
    ):
        draw.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
        for copy in draw.users:
            copy.meta["recompute"] = CheckpointPolicy.MUST_SAVE


# Inductor would replace `randint`, and lose its mark.
torch.library.define(
    "sdpa_graph::random_seed", "(Tensor like) -> Tensor", tags=torch.Tag.nondeterministic_seeded
)
torch.library.impl("sdpa_graph::random_seed", "default", lambda like: _draw(like.device))
torch.library.register_fake("sdpa_graph::random_seed", torch.empty_like)
# Dynamo and export keep this op whole, and it is opened where forward and backward are traced.
torch.library.define("sdpa_graph::dropout_seed", "(Tensor like) -> Tensor")
torch.library.impl("sdpa_graph::dropout_seed", "CompositeImplicitAutograd", _draw_and_mark)
