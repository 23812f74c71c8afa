"""Orders of rows in workspace that spare the Hopper kernels a shuffle or a bank conflict."""

from sdpa_graph.nodes.values import Value


def accumulator_order(i: Value) -> Value:
    """In this order, an fp32 accumulator cast to FP8 is a valid wgmma operand with no shuffle."""
    return i // 16 * 16 + i // 2 % 2 * 8 + i // 4 % 4 * 2 + i % 2


def paired_order(i: Value) -> Value:
    """Rows r and r + 8, which one thread holds, lie side by side."""
    return i // 16 * 16 + i % 2 * 8 + i // 2 % 8


def conflict_free_order(i: Value) -> Value:
    """Where the kernel puts a row of fp32 dQ, so that four neighbours fall in different banks."""
    return i // 8 * 8 + i % 4 * 2 + i // 4 % 2
