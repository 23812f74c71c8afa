"""FP8_E4M3 as a block's scale, which is rounded up where a cast rounds to the nearest."""

from sdpa_graph.nodes.dtypes import FLOAT, DataType
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.values import Value, apply, cast, equal, maximum, where

_E4M3 = DataType.FP8_E4M3
_LEAST = 2.0**-9
# Adds between 0.75 and 1.5 steps to any normal number, and so rounds to the next.
_ONE_STEP_UP = 1 + 3 / 32


def covering(amax: Value, limit: float) -> Value:
    """The least scale with `amax <= limit * scale`, or else the largest."""
    nearest = cast(cast(amax / limit, _E4M3), FLOAT)
    following = maximum(nearest * _ONE_STEP_UP, nearest + _LEAST)
    return cast(where(amax > nearest * limit, following, nearest), _E4M3)


def divided(x: Value, scale: Value) -> Value:
    """Rounded correctly, since a tie must stay one. Only a block of zeros has a scale of 0."""
    return apply(Op.ROUNDED, x / where(equal(scale, 0.0), 1.0, scale))
