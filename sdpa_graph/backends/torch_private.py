"""Every private name of torch that the package uses, and what happens if a release lacks it.

A name that only saves time has a stand-in, which is slower and never wrong. Any other breaks its
own feature when that is used. Each is torch's own object, so it costs nothing and Dynamo knows it.
"""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad


class _Missing:
    def __init__(self, path: str, feature: str) -> None:
        self._message = (
            f"{feature} needs {path.replace(':', '.')}, which torch {torch.__version__} lacks: "
            "use an earlier torch, or a later sdpa_graph"
        )

    def __call__(self, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise NotImplementedError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError if name.startswith("_") else NotImplementedError)(self._message)


def _optional(path: str, stand_in: Any) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return stand_in


def _required(path: str, feature: str) -> Any:
    return _optional(path, _Missing(path, feature))


def _perhaps() -> bool:
    """For a question whose "no" only allows a shortcut."""
    return True


current_gpu: Callable[[], int] = _optional("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_raw_stream: Callable[[int], int] = _optional(
    "torch._C:_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
# Inductor's own, which skips the dispatcher and allocates on the current GPU and stream.
empty_strided_cuda: Callable[..., torch.Tensor] = _optional(
    "torch._C:_dynamo.guards._empty_strided_cuda",
    lambda shape, stride, dtype: torch.empty_strided(shape, stride, dtype=dtype, device="cuda"),
)
any_requires_grad: Callable[..., bool] = _optional(
    "torch._C:_any_requires_grad", lambda *tensors: any(x.requires_grad for x in tensors)
)
without_torch_function: Callable[[], Any] = _optional("torch._C:DisableTorchFunction", nullcontext)

# Each answers with something true or false.
Question = Callable[[], object]
has_autocast: Question = _optional("torch._C:_is_any_autocast_enabled", _perhaps)
has_dispatch_mode: Question = _optional("torch._C:_len_torch_dispatch_stack", _perhaps)
has_function_mode: Question = _optional("torch._C:_is_torch_function_mode_enabled", _perhaps)
has_func_transform: Question = _optional("torch._C:_are_functorch_transforms_active", _perhaps)
has_jit_trace: Question = _optional("torch._C:_get_tracing_state", _perhaps)
has_frame_hook: Question = _optional(
    "torch._C:_dynamo.eval_frame.get_eval_frame_callback", _perhaps
)


def has_dual_level() -> bool:
    """Whether forward mode AD may be on."""
    return getattr(forward_ad, "_current_level", 0) >= 0


# These only choose a message: the ops refuse such tensors too, in torch's words.
is_batched: Callable[[torch.Tensor], bool] = _optional(
    "torch._C:_functorch.is_batchedtensor", lambda _: False
)
is_grad_tracking: Callable[[torch.Tensor], bool] = _optional(
    "torch._C:_functorch.is_gradtrackingtensor", lambda _: False
)
is_legacy_batched: Callable[[torch.Tensor], bool] = _optional(
    "torch._C:_functorch.is_legacy_batchedtensor", lambda _: False
)
add_legacy_batch_axis: Callable[[torch.Tensor, int, int], torch.Tensor] = _required(
    "torch:_add_batch_dim", "is_grads_batched"
)
remove_legacy_batch_axis: Callable[[torch.Tensor, int, int, int], torch.Tensor] = _required(
    "torch:_remove_batch_dim", "is_grads_batched"
)

dispatch_modes: Callable[[], list[object]] = _optional(
    "torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list
)
has_profiler: Question = _optional("torch.autograd:_profiler_enabled", _perhaps)
# It is listed among the ops, with its inputs' shapes. The public one marks a range on the GPU too.
profiler_event: Callable[[str, list[Any]], AbstractContextManager[object]] = _optional(
    "torch._C:_profiler._RecordFunctionFast", lambda name, _: torch.profiler.record_function(name)
)


def apply_without_functorch(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, less the Python wrapper that takes several microseconds."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def is_fake(tensor: object) -> bool:
    """Whether it stands for a tensor in a trace. By its mark, as its class has a private home."""
    return hasattr(tensor, "fake_mode")


OP_TYPES = type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor)

_DELAYED, _HOOKS = "delayed FP8 scaling", "torch._C:_autograd._{}_saved_tensors_default_hooks"
current_node: Callable[[], object] = _required("torch._C:_current_autograd_node", _DELAYED)
_top_hooks, _pop_hooks, _push_hooks = (
    _required(_HOOKS.format(verb), _DELAYED) for verb in ("top", "pop", "push")
)


def is_in_compiled_autograd() -> bool:
    """Such a backward has no current node. Its module takes seconds to import."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "in_compiled_autograd_region", False)


def saved_tensor_hooks() -> list[tuple[Callable[..., Any], Callable[..., Any]]]:
    """Every (pack, unpack) that is set, the innermost first. Torch shows only that one."""
    hooks = []
    while (top := _top_hooks(True)) is not None:
        hooks.append(top)
        _pop_hooks()
    for pair in reversed(hooks):
        _push_hooks(*pair)
    return hooks


def allow_changes(proxy: Any) -> None:
    """Gives a traced tensor the mark that Dynamo gives what an autograd function puts on `ctx`."""
    proxy.node.meta["saved_tensor_with_no_vc_check"] = True


def checkpoint_frames(pack: Callable[..., Any]) -> tuple[list[object], list[object]]:
    """The frame of the checkpoint whose hook this is: (if in its first run, if in a later one)."""
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return [], []
    pack = inspect.unwrap(pack)
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        return [cells["frame"].cell_contents], []
    return [], [cells["target_frame_ref"].cell_contents()] if "target_frame_ref" in cells else []


def will_be_partitioned(graph: torch.fx.Graph) -> bool:
    """Into a forward and a backward, by the partitioner's own test."""
    return any("tangents" in str(node.target) for node in graph.find_nodes(op="placeholder"))


def compile_frame_with_aot_eager(context: Any) -> None:
    """For `comptime`: changes the back end of the frame that Dynamo is tracing."""
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    frame.output.compiler_fn = _required("torch._dynamo:lookup_backend", _COMPILED)("aot_eager")


def was_written(tensor: torch.Tensor) -> bool:
    """Whether it may have changed in place since it was made, itself or through a view."""
    return getattr(tensor, "_version", 1) > 0


autograd_node_count: Callable[[], int] = _required(
    "torch._C:_autograd._get_sequence_nr", "training with a score_mod"
)


def ragged_axis(nested: torch.Tensor) -> int:
    axis: int | None = getattr(nested, "_ragged_idx", None)
    return _no_ragged_axis() if axis is None else axis


_no_ragged_axis = _Missing("NestedTensor._ragged_idx", "attention on nested tensors")


def known_length_range(nested: torch.Tensor) -> tuple[int | None, int | None]:
    """The least and the greatest length, if given or computed: finding one would synchronise."""
    return getattr(nested, "_maybe_min_seqlen", None), getattr(nested, "_maybe_max_seqlen", None)


_COMPILED = "record, or a score_mod or mask_mod under torch.compile"
_COMPILED_MODS = "a score_mod or mask_mod under torch.compile"
_FLEX = "benchmarking FlexAttention"
# Most of these take seconds to import, so each is looked up when it is first asked for.
_ON_DEMAND = {
    "comptime": ("torch._dynamo.comptime:comptime", _COMPILED),
    "call_allowing_side_effects": (
        "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer",
        _COMPILED_MODS,
    ),
    "proxies_of": (
        "torch.fx.experimental.proxy_tensor:_get_proxies",
        "training Fp8Attention under torch.compile",
    ),
    "dynamo_config": ("torch._dynamo.config", _FLEX),
    "functorch_config": ("torch._functorch.config", _FLEX),
    "inductor_config": ("torch._inductor.config", _FLEX),
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = _required(*_ON_DEMAND[name])
    return globals()[name]
