"""Python numbers that torch.compile or torch.export may have made symbols.

Torch's module for symbols takes long to import, so plain eager calls do not come here.
"""

from typing import Any

from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from sdpa_graph.pytorch.symbolic import holds


def fixed(number: Any) -> float:
    """The number's present value. Another value will be compiled anew."""
    return guard_scalar(number)


def specialized(number: int, constant: bool) -> tuple[int, bool]:
    """The int, and whether it is compiled in. A symbol stays one unless it must be `constant`."""
    is_wide = holds(number >= 2**31) or holds(number < -(2**31))
    if constant or is_wide or (has_static_value(number) and 0 <= number <= 1):
        return int(guard_scalar(number)), True
    return number, False
