"""Runs the mods of a call, and checks what they give."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback

from sdpa_graph.pytorch.tracing.errors import UntraceableError, located, misfit
from sdpa_graph.pytorch.tracing.program import ARGUMENTS
from sdpa_graph.pytorch.tracing.proxy import Proxy
from sdpa_graph.pytorch.tracing.tape import GRADIENT, POSITION, Recording, Tape, Value

Mod = Callable[..., Any]

_CPU = torch.device("cpu")


class Mods(NamedTuple):
    """A program, and the captured tensors and the run-time integers that it refers to."""

    program: str
    tensors: list[torch.Tensor]
    integers: list[int]


def trace(score_mod: Mod | None, mask_mod: Mod | None, device: torch.device = _CPU) -> Mods:
    """Runs both mods. Nothing is kept between calls, because a closure may change."""
    if not torch.compiler.is_dynamo_compiling() and get_eval_frame_callback() is not None:
        # Dynamo gave this frame up, and must not compile the mod's frames, which hold proxies.
        eagerly: Callable[..., Mods] = torch.compiler.disable(trace)
        return eagerly(score_mod, mask_mod, device)
    recording = Recording(device)
    # Dynamo does not resume in a loop, so a mod with a graph break is traced eagerly as a whole.
    for role, mod in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if mod is not None:
            _trace(recording, role, mod)
    return Mods("\n".join(recording.lines), recording.tensors, recording.integers)


def _trace(recording: Recording, role: str, mod: Mod) -> None:
    if not callable(mod):
        raise TypeError(_not_a_function(role, mod))
    tape = Tape(recording, role)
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
    try:
        result = mod(*map(Proxy, arguments))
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
        # Its lists of blocks may hide more than its function does, so this is the user's choice.
        return f"{message}; pass block_mask.mask_mod, from which the blocks to skip are derived"
    return f"{message}; a tensor goes in attn_mask" if isinstance(mod, torch.Tensor) else message
