"""FlexAttention with FlashAttention-4's kernels, for which it generates the hooks."""

import flash_attn.cute  # noqa: F401  (so that its absence is reported as such)

from sdpa_graph.bench.entrants.adapter import Setting
from sdpa_graph.bench.entrants.flex import bind
from sdpa_graph.bench.rows.problem import Row

__all__ = ["bind", "settings"]


def settings(row: Row) -> list[Setting]:
    return [{"BACKEND": "FLASH"}]
