"""`sdpa_graph.Fp8Attention`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import nn

from sdpa_graph.pytorch import signatures
from sdpa_graph.pytorch.calls.call import Call
from sdpa_graph.pytorch.calls.checks import check_backend
from sdpa_graph.pytorch.fp8 import calibration
from sdpa_graph.pytorch.fp8.ranks import check_context_parallel
from sdpa_graph.pytorch.fp8.recipe import ROWS, BlockRecipe, Recipe, State, checked_recipe
from sdpa_graph.pytorch.fp8.routes import BlockRoute, Fp8Route, TensorRoute, signature
from sdpa_graph.pytorch.nested import attend_nested
from sdpa_graph.pytorch.ops import warm_calls
from sdpa_graph.pytorch.ops.call_keys import operands_first, read_bounds
from sdpa_graph.pytorch.ops.interception import is_intercepted, profiled
from sdpa_graph.pytorch.signatures import Arguments, bind

if TYPE_CHECKING:  # importing them takes seconds
    from sdpa_graph.pytorch.distributed import ContextParallel
    from sdpa_graph.pytorch.distributed.agreement import Agreement


class Fp8Attention(nn.Module):
    """`attention` in 8 bits, on 16-bit tensors.

    Args:
        scaling: "block" has INT8 scores, and scales for rows and for blocks of keys. "current"
            scales a tensor by its own amax, and "delayed" by those of earlier steps. Those two
            keep a history, so each layer needs a module of its own. The default is "block", or
            "current" beside `fp8_format="hybrid"` or `fp8_backward=False`.
        fp8_format: "hybrid" has e5m2 gradients, and is the default of "current" and "delayed".
            "e4m3" has e4m3 gradients, as "block" always does.
        fp8_backward: False runs backward in the inputs' type.
        amax_history_len: For delayed scaling, how many steps are remembered. The default is 1,024.
        amax_compute_algo: For delayed scaling, "max" of the history (the default) or "most_recent".
        margin: For delayed scaling, scales are divided by 2 ** margin. The default is 0.
        context_parallel: The ranks that share the sequence. Inputs and results are then shards.
        backend: As for `attention`.
        device: Of the buffers, which block scaling neither reads nor changes.
    """

    amax_history: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self,
        scaling: Literal["block", "current", "delayed"] | None = None,
        *,
        fp8_format: Literal["hybrid", "e4m3"] | None = None,
        fp8_backward: bool = True,
        amax_history_len: int | None = None,
        amax_compute_algo: Literal["max", "most_recent"] | None = None,
        margin: int | None = None,
        context_parallel: "ContextParallel | None" = None,
        backend: str = "auto",
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        self._recipe, steps = checked_recipe(
            scaling, fp8_format, fp8_backward, amax_history_len, amax_compute_algo, margin
        )
        check_backend(backend, torch.device("meta"))
        check_context_parallel(context_parallel)
        self._ranks, self._backend = context_parallel, backend
        history = torch.zeros(len(ROWS), steps, dtype=torch.float32, device=device)
        self.register_buffer("amax_history", history)
        self.register_buffer("scale", history.new_zeros(len(ROWS)))

    def reset_parameters(self) -> None:
        """Empties the history."""
        for buffer in self.buffers():
            calibration.forget(buffer.zero_())

    @signatures.implements(signatures.fp8_attention_forward)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._ranks is not None:
            arguments = bind(signature, args, kwargs)
            arguments["backend"] = self._backend
            if torch.compiler.is_compiling():  # the ring runs between compiled graphs
                return torch.compiler.disable(self._attend_in_ring)(self._ranks, arguments)
            return self._attend_in_ring(self._ranks, arguments)

        if len(args) < 3:
            args = operands_first(signature, args, kwargs)
        if isinstance(query := args[0], torch.Tensor) and query.layout is torch.jagged:
            arguments = bind(signature, args, kwargs)
            del arguments["backend"]
            return attend_nested(self.forward, arguments)
        route = self._route(kwargs)
        if is_intercepted():
            return warm_calls.attend_cold(route, route.bind(args, kwargs))
        if "max_seqlen" in kwargs or "max_seqlen_kv" in kwargs:
            read_bounds(kwargs)
        return warm_calls.attend(route, args, kwargs)

    def extra_repr(self) -> str:
        recipe = self._recipe
        if isinstance(recipe, BlockRecipe):
            return f"scaling='block', fp8_backward={recipe.fp8_backward}"
        shown: dict[str, object] = {
            "scaling": "delayed" if recipe.is_delayed else "current",
            "fp8_format": "hybrid" if recipe.is_hybrid else "e4m3",
            "fp8_backward": recipe.fp8_backward,
        }
        if recipe.is_delayed:
            shown["amax_history_len"] = self.amax_history.shape[1]
            shown["amax_compute_algo"] = "most_recent" if recipe.most_recent else "max"
            shown["margin"] = recipe.margin
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())

    def _route(self, arguments: Arguments) -> Fp8Route:
        recipe = self._recipe
        if isinstance(recipe, BlockRecipe):
            return BlockRoute(recipe, self._backend)
        has_score_mod = arguments.get("score_mod") is not None
        recipe = recipe._replace(has_score_mod=has_score_mod, is_training=self.training)
        return TensorRoute(recipe, self._backend, State(self.amax_history, self.scale))

    def _attend_in_ring(self, parallel: "ContextParallel", arguments: Arguments) -> Any:
        from sdpa_graph.pytorch.distributed.context_parallel import prepare_in_ring

        route = self._route(arguments)
        check = partial(self._check_among_ranks, route)
        call, form, ranks = prepare_in_ring(parallel, arguments, "Fp8Attention", check)
        results = profiled(route.event, call.tensors.values(), route.attend, call, ranks)
        return warm_calls.returned(call.options, form, *results)

    def _check_among_ranks(self, route: Fp8Route, call: Call, agreement: "Agreement") -> None:
        """Keys that one rank has scaled are descaled by another."""
        route.check(call)
        agreement.describe({"the recipe": self.extra_repr(), "training": self.training})
        if isinstance(self._recipe, Recipe) and self._recipe.is_delayed:
            agreement.read({"the module's scale": self.scale})

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """The buffers follow the model to a device, but not to another type."""

        def keeping_type(buffer: torch.Tensor) -> torch.Tensor:
            changed = fn(buffer)
            return changed if changed.dtype == buffer.dtype else buffer.to(changed.device)

        return super()._apply(keeping_type, recurse)  # type: ignore[no-any-return, no-untyped-call]

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        calibration.forget(self.scale)
