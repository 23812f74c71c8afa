"""Checks the numbers and flags among a call's options. Any of them may be a symbol."""

from sdpa_graph.frontend.arguments import wrong_type
from sdpa_graph.pytorch.calls.checks import checked_count, checked_flag, checked_number
from sdpa_graph.pytorch.signatures import Window
from sdpa_graph.pytorch.symbolic import certainly, choice, is_fixed, minimum, possibly

# No sequence is this long. A symbol cannot be None, so this stands for it until the op runs.
_UNBOUNDED = 2**31 - 1


def checked_band(window: Window | None, is_causal: bool) -> Window:
    right = choice(is_causal, 0, _UNBOUNDED)
    if window is None:
        return None, _or_none(right)
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise wrong_type("window", "a pair (left, right)", window)
    return (
        _side("window's left side", window[0], _UNBOUNDED),
        _side("window's right side", window[1], right),
    )


def _side(name: str, keys: int | None, most: int) -> int | None:
    return _or_none(most if keys is None else minimum(checked_count(name, keys), most))


def _or_none(keys: int) -> int | None:
    return None if is_fixed(keys) and keys == _UNBOUNDED else keys


def checked_scale(name: str, scale: float | None) -> float | None:
    return None if scale is None else checked_number(name, scale)


def checked_softcap(name: str, softcap: float | None) -> float | None:
    if softcap is None:
        return None
    softcap = checked_number(name, softcap)
    if certainly(softcap <= 0):
        raise ValueError(f"{name} is {softcap}, but must be positive, or None for no cap")
    return softcap


def is_set(name: str, flag: object) -> bool:
    return flag if type(flag) is bool else bool(checked_flag(name, flag))


def possibly_set(name: str, flag: object) -> bool:
    """For a flag that is never wrong to set, so a trace need not be tied to it."""
    return possibly(checked_flag(name, flag))


def checked_dropout(probability: float) -> float:
    probability = checked_number("dropout_p", probability)
    if certainly(probability < 0) or certainly(probability > 1):
        raise ValueError(f"dropout_p is {probability}, but must be from 0 to 1")
    return probability


def dropout_in_graph(probability: float) -> float:
    """A graph cannot drop everything, so for that `prepare` makes the values 0."""
    return 0.0 if certainly(probability == 1) else probability
