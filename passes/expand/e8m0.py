"""FP8_E8M0 as arithmetic on its bytes: byte n is 2**(n - 127), and the last one is NaN."""

import math

from sdpa_graph.nodes.dtypes import INT32, DataType
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.values import Value, apply, cast, equal, maximum, minimum, where

_BIAS, _LARGEST, _NAN = 127, 254, 255


def decoded(byte: Value) -> Value:
    return where(equal(byte, _NAN), math.nan, _power(byte))


def reciprocal(byte: Value) -> Value:
    return where(equal(byte, _NAN), math.nan, _power(_LARGEST - byte))


def covering(amax: Value, limit: float) -> Value:
    """The byte of the least scale with `amax <= limit * scale`, or else of the largest."""
    is_number = equal(amax, amax)
    # A GPU's logarithm is approximate, so it only narrows the choice to two.
    exponent = apply(Op.LOG2, where(is_number, amax, 0.0)) + (_BIAS + 0.5 - math.log2(limit))
    nearest = cast(minimum(maximum(exponent, 0.0), float(_LARGEST)), INT32)
    return where(is_number, nearest + (amax > _power(nearest) * limit), _NAN)


def _power(byte: Value) -> Value:
    """exp2 may miss by a bit, which the rounding removes, and flush the one subnormal to zero."""
    normal = cast(apply(Op.EXP2, byte - _BIAS), DataType.BFLOAT16)
    return where(equal(byte, 0), 2.0**-_BIAS, normal)
