"""`sdpa_graph.Fp8Attention`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import nn

from sdpa_graph.pytorch import signatures
from sdpa_graph.pytorch.calls.arguments import prepare
from sdpa_graph.pytorch.calls.call import Call
from sdpa_graph.pytorch.calls.checks import check_backend
from sdpa_graph.pytorch.calls.shapes import Form
from sdpa_graph.pytorch.fp8 import calibration, ops
from sdpa_graph.pytorch.fp8.block import ops as block_ops
from sdpa_graph.pytorch.fp8.ranks import Ranks, check_context_parallel
from sdpa_graph.pytorch.fp8.recipe import ROWS, BlockRecipe, Recipe, State, checked_recipe
from sdpa_graph.pytorch.fp8.recomputation import forward_scale
from sdpa_graph.pytorch.nested import attend_nested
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
        arguments = bind(partial(signatures.fp8_attention_forward, self), args, kwargs)
        query = arguments["query"]
        if self._ranks is None and isinstance(query, torch.Tensor) and query.layout is torch.jagged:
            del arguments["backend"]
            return attend_nested(self.forward, arguments)

        arguments["backend"] = self._backend
        if self._ranks is None:
            return self._attend_alone(arguments)
        if torch.compiler.is_compiling():  # the ring runs between compiled graphs
            return torch.compiler.disable(self._attend_in_ring)(self._ranks, arguments)
        return self._attend_in_ring(self._ranks, arguments)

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

    def _attend_alone(self, arguments: Arguments) -> Any:
        if arguments["page_table"] is not None:
            raise ValueError(
                "page_table cannot go with Fp8Attention, which would quantise the whole cache at "
                "every call: use attention"
            )
        call, form = prepare(arguments)
        self._check(call)
        return self._attend(call, form, arguments, None)

    def _attend_in_ring(self, parallel: "ContextParallel", arguments: Arguments) -> Any:
        from sdpa_graph.pytorch.distributed.context_parallel import prepare_in_ring

        call, form, ranks = prepare_in_ring(
            parallel, arguments, "Fp8Attention", self._check_among_ranks
        )
        return self._attend(call, form, arguments, ranks)

    def _attend(self, call: Call, form: Form, arguments: Arguments, ranks: Ranks) -> Any:
        recipe = self._recipe
        if isinstance(recipe, BlockRecipe):
            o, lse = block_ops.attend(call, recipe.fp8_backward, ranks)
        else:
            has_score_mod = arguments["score_mod"] is not None
            recipe = recipe._replace(has_score_mod=has_score_mod, is_training=self.training)
            scale = forward_scale(self.scale) if recipe.is_delayed else self.scale
            o, lse = ops.attend(call, recipe, scale, State(self.amax_history, self.scale), ranks)
        if lse is None or not arguments["return_lse"]:
            return form.restore_output(o)
        return form.restore(o, lse)

    def _check_among_ranks(self, call: Call, agreement: "Agreement") -> None:
        """Keys that one rank has scaled are descaled by another."""
        self._check(call)
        agreement.describe({"the recipe": self.extra_repr(), "training": self.training})
        if isinstance(self._recipe, Recipe) and self._recipe.is_delayed:
            agreement.read({"the module's scale": self.scale})

    def _check(self, call: Call) -> None:
        query = call.tensors["q"]
        if query.dtype == torch.float32:
            raise TypeError(
                "query has dtype torch.float32, but outside autocast Fp8Attention takes only "
                "torch.bfloat16 or torch.float16"
            )
        if isinstance(self._recipe, BlockRecipe):
            return
        if self.scale.device != query.device:
            raise ValueError(
                f"query is on {query.device}, but the scales of this Fp8Attention are on "
                f"{self.scale.device}: move it with .to(), or pass device="
            )
        if self.scale.dtype != torch.float32:
            raise TypeError(
                f"the scales of this Fp8Attention have become {self.scale.dtype}, but must stay "
                "torch.float32; is FSDP's buffer_dtype set?"
            )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """The buffers follow the model to a device, but not to another type."""

        def keeping_type(buffer: torch.Tensor) -> torch.Tensor:
            changed = fn(buffer)
            return changed if changed.dtype == buffer.dtype else buffer.to(changed.device)

        return super()._apply(keeping_type, recurse)  # type: ignore[no-any-return, no-untyped-call]

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        calibration.forget(self.scale)
