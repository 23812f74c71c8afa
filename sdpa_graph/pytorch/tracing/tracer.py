"""Runs the mods of a call, and checks what they give."""

import math
import warnings
from typing import Any, NamedTuple

import torch

from sdpa_graph.backends.torch_private import has_frame_hook
from sdpa_graph.pytorch.signatures import Mod
from sdpa_graph.pytorch.tracing.errors import NO_OWN_BACKWARD, UntraceableError, located, misfit
from sdpa_graph.pytorch.tracing.program import ARGUMENTS
from sdpa_graph.pytorch.tracing.proxy import Proxy, Watch
from sdpa_graph.pytorch.tracing.state import TraceState
from sdpa_graph.pytorch.tracing.tape import GRADIENT, POSITION, Tape, Value

_CPU = torch.device("cpu")


class Mods(NamedTuple):
    """A program, and the captured tensors and the run-time integers that it refers to."""

    program: str
    tensors: list[torch.Tensor]
    integers: list[int]


def trace(score_mod: Mod | None, mask_mod: Mod | None, device: torch.device = _CPU) -> Mods:
    """Runs both mods. Nothing is kept between calls, because a closure may change."""
    run = _trace
    if not torch.compiler.is_dynamo_compiling() and has_frame_hook() is not None:
        # Dynamo gave this frame up, and must not compile the mod's frames, which hold proxies.
        run = torch.compiler.disable(_trace)
    state = TraceState(device)
    # Dynamo does not resume in a loop, so a mod with a graph break is traced eagerly as a whole.
    for role, mod in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if mod is not None:
            run(state, role, mod)
    return Mods("\n".join(state.lines), state.tensors, state.integers)


def _trace(state: TraceState, role: str, mod: Mod) -> None:
    if not callable(mod):
        raise TypeError(_not_a_function(role, mod))
    tape = Tape(state, role)
    arguments = [
        Value(tape, "b", "int32"),
        Value(tape, "h", "int32"),
        Value(tape, "q_idx", "int32", POSITION),
        Value(tape, "kv_idx", "int32", POSITION),
    ]
    if not tape.is_mask:
        arguments.insert(0, Value(tape, "score", "float32", GRADIENT if tape.has_gradients else 0))

    if torch.compiler.is_dynamo_compiling():
        from sdpa_graph.pytorch.tracing.stand_ins import run_on_stand_ins  # which imports Dynamo

        # An error makes Dynamo run the call eagerly, or with fullgraph report it and its line.
        _finish(tape, run_on_stand_ins(tape, mod, arguments))
        return
    if getattr(mod, "__name__", "") == "noop_mask":
        warnings.warn(
            "mask_mod is noop_mask, which hides nothing. If it comes from a BlockMask, pass the "
            "BlockMask itself, since its function does not know its blocks; if not, pass None",
            stacklevel=5,
        )
    try:
        with Watch(tape):
            result = mod(*map(Proxy, arguments))
        tape.own_backward.resolve()
        if tape.own_backward.place:
            raise UntraceableError(NO_OWN_BACKWARD, tape.own_backward.place)
        _finish(tape, result.traced if type(result) is Proxy else result)
    except UntraceableError as error:
        raise TypeError(located(role, mod, error)).with_traceback(error.__traceback__) from None
    except TypeError:
        if reason := misfit(mod, *arguments):
            wanted = UntraceableError(f"it must take ({', '.join(ARGUMENTS[role])}): {reason}")
            raise TypeError(located(role, mod, wanted)) from None
        raise


def _finish(tape: Tape, result: Any) -> None:
    if result is None or isinstance(result, (tuple, list)):
        raise UntraceableError(f"it must return one value, not {type(result).__name__}")
    value = tape.value(result)
    if value.shape and math.prod(value.shape) > 1:
        subject, place = tape.openings.get(value.name, (f"it returns shape {value.shape}", None))
        raise UntraceableError(
            f"{subject}; a mod gives one value for each score, so reduce it, or index it down "
            "to one element, as in bias[h, q_idx, kv_idx]",
            place if value is result else None,  # or else it was opened here, and not in the mod
        )
    if tape.is_mask:
        if value.dtype != "bool":
            raise UntraceableError(
                f"it must return a bool, not {value.dtype}; compare it, or convert it with .bool()"
            )
        tape.unary("mask_mod", value, "bool")
    else:
        if value.dtype == "bool":
            raise UntraceableError("it must return a score, not a bool; is it a mask_mod?")
        tape.unary("score_mod", value, "float32")


def _not_a_function(role: str, mod: object) -> str:
    message = (
        f"{role} must be a function of ({', '.join(ARGUMENTS[role])}), not {type(mod).__name__}"
    )
    if hasattr(mod, "mask_mod"):
        return f"{message}; a BlockMask goes in mask_mod"
    return f"{message}; a tensor goes in attn_mask" if isinstance(mod, torch.Tensor) else message
