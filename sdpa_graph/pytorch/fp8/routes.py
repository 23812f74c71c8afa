"""How `Fp8Attention` binds, checks and runs a call, under each kind of recipe."""

from collections.abc import Sequence
from typing import Any

import torch

from sdpa_graph.pytorch import signatures
from sdpa_graph.pytorch.calls.call import Call, Results, Tensors
from sdpa_graph.pytorch.calls.shapes import Form
from sdpa_graph.pytorch.fp8 import ops
from sdpa_graph.pytorch.fp8.block import launches as block_launches
from sdpa_graph.pytorch.fp8.block import ops as block_ops
from sdpa_graph.pytorch.fp8.ranks import Ranks
from sdpa_graph.pytorch.fp8.recipe import BlockRecipe, Recipe, State
from sdpa_graph.pytorch.fp8.recomputation import forward_scale
from sdpa_graph.pytorch.ops.launches import in_form
from sdpa_graph.pytorch.ops.routes import Route
from sdpa_graph.pytorch.runtime.replay import Replay, with_replay
from sdpa_graph.pytorch.signatures import Arguments


def signature(*args: Any, **kwargs: Any) -> None:
    """Refuses the arguments that do not fit `Fp8Attention.forward`."""
    signatures.fp8_attention_forward(None, *args, **kwargs)


class Fp8Route(Route):
    _backend: str

    def bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        arguments = signatures.bind(signature, args, kwargs)
        if arguments["page_table"] is not None:
            raise ValueError(
                "page_table cannot go with Fp8Attention, which would quantise the whole cache at "
                "every call: use attention"
            )
        arguments["backend"] = self._backend
        return arguments

    def check(self, call: Call) -> None:
        if call.tensors["q"].dtype == torch.float32:
            raise TypeError(
                "query has dtype torch.float32, but outside autocast Fp8Attention takes only "
                "torch.bfloat16 or torch.float16"
            )


class BlockRoute(Fp8Route):
    event = block_ops.FORWARD
    sees_aliases = True

    def __init__(self, recipe: BlockRecipe, backend: str) -> None:
        self._fp8_backward, self._backend = recipe.fp8_backward, backend
        self.facts = recipe, backend

    def attend(self, call: Call, ranks: Ranks = None) -> tuple[torch.Tensor, torch.Tensor | None]:
        return block_ops.attend(call, self._fp8_backward, ranks)

    def first_forward(
        self, call: Call, for_backward: bool, form: Form
    ) -> tuple[Tensors, Replay | None]:
        keeps_operands = for_backward and self._fp8_backward
        return with_replay(lambda x: in_form(form, block_launches.forward(x, keeps_operands)), call)

    def backward(self, call: Call, wanted: Sequence[str]) -> Tensors:
        return block_ops.backward_of(self._fp8_backward)(call, wanted)


class TensorRoute(Fp8Route):
    event = ops.FORWARD

    def __init__(self, recipe: Recipe, backend: str, state: State) -> None:
        self._recipe, self._backend, self._state = recipe, backend, state
        self.facts = backend, state.scale.device, state.scale.dtype

    def check(self, call: Call) -> None:
        super().check(call)
        query, scale = call.tensors["q"], self._state.scale
        if scale.device != query.device:
            raise ValueError(
                f"query is on {query.device}, but the scales of this Fp8Attention are on "
                f"{scale.device}: move it with .to(), or pass device="
            )
        if scale.dtype != torch.float32:
            raise TypeError(
                f"the scales of this Fp8Attention have become {scale.dtype}, but must stay "
                "torch.float32; is FSDP's buffer_dtype set?"
            )

    def attend(self, call: Call, ranks: Ranks = None) -> Results:
        recipe, state = self._recipe, self._state
        scale = forward_scale(state.scale) if recipe.is_delayed else state.scale
        return ops.attend(call, recipe, scale, state, ranks)

    def first_forward(self, call: Call, for_backward: bool, form: Form) -> None:
        """What it launches depends on the history, so nothing can repeat it."""
