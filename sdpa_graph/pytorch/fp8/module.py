"""`sdpa_graph.Fp8Attention`."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import nn

from sdpa_graph.pytorch.calls.arguments import Mod, Window, prepare
from sdpa_graph.pytorch.calls.call import Call, Results
from sdpa_graph.pytorch.calls.checks import check_backend
from sdpa_graph.pytorch.fp8 import calibration, ops
from sdpa_graph.pytorch.fp8.ranks import Ranks, check_context_parallel
from sdpa_graph.pytorch.fp8.recipe import ROWS, State, checked_recipe
from sdpa_graph.pytorch.fp8.recomputation import forward_scale
from sdpa_graph.pytorch.nested import attend_nested

if TYPE_CHECKING:  # importing them takes seconds
    from torch.nn.attention.flex_attention import BlockMask

    from sdpa_graph.pytorch.distributed import ContextParallel
    from sdpa_graph.pytorch.distributed.agreement import Agreement

_NAMES = tuple(inspect.signature(prepare).parameters)


class Fp8Attention(nn.Module):
    """`attention` in FP8, on 16-bit tensors. Each layer needs one of its own, for the scales.

    Args:
        scaling: "current" scales a tensor by its own amax, and "delayed" by those of earlier steps.
        fp8_format: "hybrid" has e5m2 gradients, and "e4m3" has that type throughout.
        fp8_backward: False runs backward in the inputs' type.
        amax_history_len: For delayed scaling, how many steps are remembered. The default is 1,024.
        amax_compute_algo: For delayed scaling, "max" of the history (the default) or "most_recent".
        margin: For delayed scaling, scales are divided by 2 ** margin. The default is 0.
        context_parallel: The ranks that share the sequence. Inputs and results are then shards.
        backend: As for `attention`.
        device: Of the buffers.
    """

    amax_history: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self,
        scaling: Literal["current", "delayed"] = "current",
        *,
        fp8_format: Literal["hybrid", "e4m3"] = "hybrid",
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

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        *,
        window: Window | None = None,
        alignment: Literal["top_left", "bottom_right"] | None = None,
        softcap: float | None = None,
        alibi: bool | torch.Tensor = False,
        sinks: torch.Tensor | None = None,
        seqlens_q: torch.Tensor | None = None,
        seqlens_kv: torch.Tensor | None = None,
        cu_seqlens: torch.Tensor | None = None,
        cu_seqlens_kv: torch.Tensor | None = None,
        max_seqlen: int | torch.Tensor | None = None,
        max_seqlen_kv: int | torch.Tensor | None = None,
        page_table: torch.Tensor | None = None,
        score_mod: Mod | None = None,
        mask_mod: "Mod | BlockMask | None" = None,
        deterministic: bool = False,
        return_lse: bool = False,
    ) -> Any:
        """The arguments and the results are those of `attention`."""
        arguments: tuple[Any, ...] = (
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, window,
            alignment, softcap, alibi, sinks, seqlens_q, seqlens_kv, cu_seqlens, cu_seqlens_kv,
            max_seqlen, max_seqlen_kv, page_table, score_mod, mask_mod, deterministic,
            self._backend, return_lse,
        )  # fmt: skip
        has_score_mod = score_mod is not None
        if self._ranks is not None:
            attend = self._attend_in_ring
            if torch.compiler.is_compiling():
                attend = torch.compiler.disable(attend)  # the ring runs between compiled graphs
            results = attend(self._ranks, arguments, has_score_mod)
            return results if return_lse else results[0]

        if page_table is not None:
            raise ValueError(
                "page_table cannot go with Fp8Attention, which would quantise the whole cache at "
                "every call: use attention"
            )
        if isinstance(query, torch.Tensor) and query.layout is torch.jagged:
            named = zip(_NAMES, arguments, strict=True)
            return attend_nested(self.forward, {name: x for name, x in named if name != "backend"})
        call, form = prepare(*arguments)
        self._check(call)
        results = form.restore(*self._attend(call, has_score_mod, None))
        return results if return_lse else results[0]

    def extra_repr(self) -> str:
        recipe = self._recipe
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

    def _attend(self, call: Call, has_score_mod: bool, ranks: Ranks) -> Results:
        recipe = self._recipe._replace(has_score_mod=has_score_mod, records=self.training)
        scale = forward_scale(self.scale) if recipe.is_delayed else self.scale
        return ops.attend(call, recipe, scale, State(self.amax_history, self.scale), ranks)

    def _attend_in_ring(
        self, parallel: "ContextParallel", arguments: tuple[Any, ...], has_score_mod: bool
    ) -> Results:
        call, form, tour = parallel._prepare(arguments, "Fp8Attention", self._check_among_ranks)  # noqa: SLF001
        return form.restore(*self._attend(call, has_score_mod, tour))

    def _check_among_ranks(self, call: Call, agreement: "Agreement") -> None:
        """Keys that one rank has scaled are descaled by another."""
        self._check(call)
        agreement.describe({"the recipe": self.extra_repr(), "training": self.training})
        if self._recipe.is_delayed:
            agreement.read({"the module's scale": self.scale})

    def _check(self, call: Call) -> None:
        query = call.tensors["q"]
        if query.dtype == torch.float32:
            raise TypeError(
                "query has dtype torch.float32, but outside autocast Fp8Attention takes only "
                "torch.bfloat16 or torch.float16"
            )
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
