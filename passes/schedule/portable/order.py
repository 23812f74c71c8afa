"""The order of a portable stage's programs."""

from sdpa_graph.nodes.targets import Target


def ranking(
    target: Target, batches: int, heads: int, tiles: int, is_uneven: bool
) -> tuple[int, dict[str, int]]:
    """The programs, and the sizes of their order. If their work is uneven, the longest go first.

    That holds within sections of about two programs a processor, whose operands stay in the cache.
    """
    section = -(-2 * target.processors // tiles) if is_uneven else 1
    sizes = {"heads": heads, "all_heads": batches * heads, "tiles": tiles, "section": section}
    return batches * heads * tiles, sizes
