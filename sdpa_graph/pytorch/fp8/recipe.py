"""How each tensor's scale is chosen, and the state that this needs."""

from typing import NamedTuple

import torch

from sdpa_graph.frontend.arguments import wrong_type

# The rows of the state. "d_s" is the gradient of the scores, which cuDNN calls dP.
ROWS = ("q", "k", "v", "d_o", "d_s")
OPERANDS = ROWS[:3]

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

_DELAYED_HISTORY, _CURRENT_HISTORY = 1024, 16
_MAX_HISTORY, _MAX_MARGIN = 2**20, 32
# Under current scaling: how far dS's share of its bound may outgrow its history without clipping.
_HEADROOM = {E4M3: 2.0, E5M2: 256.0}


class State(NamedTuple):
    amax_history: torch.Tensor  # (rows, steps), with the newest first
    scale: torch.Tensor  # (rows,): what the history gives, or 0 while a row of it is empty


class Recipe(NamedTuple):
    is_delayed: bool
    is_hybrid: bool
    fp8_backward: bool
    margin: int
    most_recent: bool
    # These two belong to a call, and not to the module.
    has_score_mod: bool = False
    is_training: bool = True

    def dtype(self, row: str) -> torch.dtype:
        return E5M2 if self.is_hybrid and row not in OPERANDS else E4M3

    def target(self, row: str) -> float:
        """What an amax is scaled to."""
        return torch.finfo(self.dtype(row)).max / (1 << self.margin)

    def history_target(self, row: str) -> float:
        is_share = row == "d_s" and not self.is_delayed
        return self.target(row) / (_HEADROOM[self.dtype(row)] if is_share else 1)

    def reads_history(self, row: str) -> bool:
        """Current scaling can scale dS by a bound, but for two cases.

        e4m3 has no range to spare for a loose bound, and a `score_mod` has any derivative.
        """
        return self.is_delayed or (row == "d_s" and (self.has_score_mod or not self.is_hybrid))


class BlockRecipe(NamedTuple):
    fp8_backward: bool


def checked_recipe(
    scaling: str | None,
    fp8_format: str | None,
    fp8_backward: bool,
    amax_history_len: int | None,
    amax_compute_algo: str | None,
    margin: int | None,
) -> tuple[Recipe | BlockRecipe, int]:
    """The recipe, and the length of its history."""
    _check_choice("scaling", scaling, "block", "current", "delayed")
    _check_choice("fp8_format", fp8_format, "hybrid", "e4m3")
    if not isinstance(fp8_backward, bool):
        raise wrong_type("fp8_backward", "True or False", fp8_backward)
    _check_choice("amax_compute_algo", amax_compute_algo, "max", "most_recent")
    _check_range("amax_history_len", amax_history_len, 1, _MAX_HISTORY)
    _check_range("margin", margin, 0, _MAX_MARGIN)

    if scaling is None:  # blocks have no e5m2, and with a 16-bit backward they save no time
        scaling = "block" if fp8_backward and fp8_format != "hybrid" else "current"
    is_delayed = scaling == "delayed"
    of_delayed = {
        "amax_history_len": amax_history_len,
        "amax_compute_algo": amax_compute_algo,
        "margin": margin,
    }
    for name, value in of_delayed.items():
        if value is not None and not is_delayed:
            raise ValueError(f'{name} is given, but only scaling="delayed" has one')
    if scaling == "block":
        if fp8_format == "hybrid":
            raise ValueError(
                'fp8_format is "hybrid", but scaling="block" has e4m3 gradients: '
                'leave it out, or pass scaling="current"'
            )
        return BlockRecipe(fp8_backward), _CURRENT_HISTORY
    is_hybrid, most_recent = fp8_format != "e4m3", amax_compute_algo == "most_recent"
    recipe = Recipe(is_delayed, is_hybrid, fp8_backward, margin or 0, most_recent)
    return recipe, amax_history_len or (_DELAYED_HISTORY if is_delayed else _CURRENT_HISTORY)


def _check_choice(name: str, value: object, *choices: str) -> None:
    if value is not None and value not in choices:
        *others, last = (f'"{choice}"' for choice in choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}")


def _check_range(name: str, value: object, least: int, most: int) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int):
        raise wrong_type(name, "an int", value)
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}, but must be from {least} to {most}")
