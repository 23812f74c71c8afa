"""An 8-bit operand that the producer transposes, so that it takes no workspace."""

from sdpa_graph.nodes.specs.feeds import Feed, SharedBlocks, Transposed
from sdpa_graph.passes.schedule.feeds.rows import swizzle


def transposing_feed(rows: Feed) -> Feed:
    """It takes each tile of `rows`."""
    *_, keys, features = rows.memory.shape
    block, dtype = (features, keys), rows.memory.dtype
    shape = rows.blocks, *block
    memory = SharedBlocks(dtype=dtype, shape=shape, swizzle_bytes=swizzle(block, dtype))
    return Feed(source=Transposed(), memory=memory, blocks=rows.blocks)
