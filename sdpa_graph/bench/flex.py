"""FlexAttention as a peer, compiled for each shape with torch.compile's default mode."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from sdpa_graph.backends import torch_private
from sdpa_graph.bench import variants
from sdpa_graph.bench.cases import Case, Variant
from sdpa_graph.bench.crew import Turn
from sdpa_graph.bench.entrants import Built, Launch
from sdpa_graph.bench.results import Refusal

_MOST_SHAPES = 256


class Flex:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    @property
    def versions(self) -> Mapping[str, str]:
        return {}

    def build(self, case: Case) -> Sequence[Built] | Refusal:
        shape = case.shape
        if case.kind.is_fp8 or shape.has_fp8_cache or shape.page_size:
            return Refusal("it takes no scales and no page table")
        if shape.variant in (Variant.DROPOUT, Variant.PACKED):
            return Refusal("it lacks this variant")
        return [partial(bind, self._compiled, case)]

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        """It compiles when first called, and lets other processes have the GPU meanwhile."""
        from torch.nn.attention.flex_attention import flex_attention

        callback = torch_private.dynamo_callback
        torch_private.dynamo_config.recompile_limit = _MOST_SHAPES
        torch_private.functorch_config.donated_buffer = False  # or backward could run only once
        torch_private.inductor_config.compile_threads = 1  # the other cores have rows of their own
        leave_gpu_idle = callback.CallbackTrigger.DYNAMO, callback.CallbackTrigger.LAZY_BACKWARD

        def around_compiling(act: Callable[[], None]) -> Callable[[Any], None]:
            return lambda event: act() if event.callback_trigger in leave_gpu_idle else None

        callback.on_compile_start(around_compiling(self._step_aside))
        callback.on_compile_end(around_compiling(self._turn.take))
        return torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def _step_aside(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # making a block mask can leave gigabytes there
        self._turn.give_back()


def bind(attend: Callable[..., Any], case: Case, inputs: Mapping[str, Tensor]) -> Launch:
    """The block mask is made here, outside the timing."""
    from torch.nn.attention.flex_attention import create_block_mask

    shape, device = case.shape, inputs["q"].device
    # Forward is recorded for autograd, so it keeps its Stats as the others do. Only a GPU can.
    is_training = not shape.is_decoding and device.type != "cpu"
    gradients = {"q": "dQ", "k": "dK", "v": "dV", "table": "d_table"}
    leaves = {
        port: inputs[port].detach().requires_grad_(is_training)
        for port in gradients
        if port in inputs
    }
    block_mask = None
    if mask_mod := variants.mask_mod(shape, inputs):
        batch = shape.batch if shape.variant in variants.DIFFER_BY_SEQUENCE else None
        block_mask = create_block_mask(mask_mod, batch, None, shape.queries, shape.length, device)
    # With a table's gradient, the default of three stages overflows Hopper's shared memory.
    is_crowded = "table" in inputs and shape.head_size > 64
    forward = partial(
        attend,
        *(leaves[port] for port in ("q", "k", "v")),
        score_mod=variants.score_mod(shape, {**inputs, **leaves}),
        block_mask=block_mask,
        scale=shape.attn_scale,
        enable_gqa=shape.heads != shape.kv_heads,
        kernel_options={"bwd_num_stages": 2} if is_crowded else None,
    )
    if not case.kind.is_backward:
        return Launch(lambda: {"o": forward()})
    o = forward()

    def backward() -> dict[str, Tensor]:
        results = torch.autograd.grad(o, [*leaves.values()], inputs["dO"], retain_graph=True)
        return {gradients[port]: x for port, x in zip(leaves, results, strict=True)}

    return Launch(backward)
