"""What both Hopper forward loops do with their rings: start a tile's products, and let it go."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon import ping_pong
from sdpa_graph.backends.triton.kernels.gluon.layouts import accumulator_layout
from sdpa_graph.backends.triton.kernels.gluon.products import begin_product, finished
from sdpa_graph.backends.triton.kernels.gluon.rings import Ring, acquire, acquired, release
from sdpa_graph.backends.triton.kernels.hopper.forward_producer import Shared
from sdpa_graph.backends.triton.kernels.hopper.forward_softmax import Own
from sdpa_graph.backends.triton.kernels.state import Parts, Uniforms
from sdpa_graph.nodes.specs.hopper import ForwardSpec


@gluon.jit
def _left(parts: Parts, HELD: gl.constexpr, ring: Ring, count: gl.tensor, zero: gl.tensor) -> Parts:
    blocks = acquired(ring, count, zero)
    left: Parts = ()
    for n in gl.static_range(len(parts)):
        left = left + (parts[n] if n < HELD else blocks[n],)
    return left


@gluon.jit
def s_rows(own: Own, shared: Shared, count: gl.tensor, K: "ForwardSpec") -> Parts:
    return _left(own.s_rows, K.feeds.s.held_blocks, shared.s_rows, own.rows_count, count >> 30)


@gluon.jit
def begin_products(own: Own, shared: Shared, count: gl.tensor, K: "ForwardSpec") -> Parts:
    zero = count >> 30
    s_token = begin_product(s_rows(own, shared, count, K), acquire(shared.s_columns, count))
    if K.feeds.dp is not None:
        dp_rows = _left(own.dp_rows, K.feeds.dp.held_blocks, shared.dp_rows, own.rows_count, zero)
        return s_token, begin_product(dp_rows, acquire(shared.dp_columns, count))
    else:
        return (s_token,)


@gluon.jit
def finished_products(tokens: Parts, LATER: gl.constexpr, K: "ForwardSpec") -> Parts:
    """Those of INT8 are integers, in the same registers but under another layout's name."""
    SCORES: gl.constexpr = accumulator_layout(K.keys, K.loop.weight_type)
    return [gl.convert_layout(x, SCORES, assert_trivial=True) for x in finished(tokens, LATER)]


@gluon.jit
def with_bias(
    own: Own, shared: Shared, count: gl.tensor, CONSUMER: gl.constexpr, K: "ForwardSpec"
) -> Uniforms:
    """The hooks' uniforms, which end with the tile that was copied for them."""
    if K.feeds.bias is not None:
        SCORES: gl.constexpr = accumulator_layout(K.keys, K.loop.weight_type)
        return own.u + (acquire(shared.bias, count)[CONSUMER].load(SCORES),)
    else:
        return own.u


@gluon.jit
def release_products(shared: Shared, count: gl.tensor, K: "ForwardSpec") -> None:
    if K.feeds.operand is not None:
        release(shared.s_columns, count)
    if K.feeds.dp is not None:
        release(shared.dp_columns, count)
    if K.feeds.bias is not None:
        release(shared.bias, count)


@gluon.jit
def release_rows(
    shared: Shared, rows_count: gl.tensor, HELD: gl.constexpr, K: "ForwardSpec"
) -> None:
    """Those that are wholly in registers if HELD, and else the others."""
    if (K.feeds.s.held_blocks == K.feeds.s.rows.blocks) == HELD:
        release(shared.s_rows, rows_count)
    if K.feeds.dp is not None and (K.feeds.dp.held_blocks == K.feeds.dp.rows.blocks) == HELD:
        release(shared.dp_rows, rows_count)


@gluon.jit
def skip(
    shared: Shared, count: gl.tensor, tiles: gl.tensor, CONSUMER: gl.constexpr, K: "ForwardSpec"
) -> gl.tensor:
    """Lets tiles go by that only the other consumers need."""
    for passing in range(count, count + tiles):
        if K.has_ping_pong:
            ping_pong.wait(CONSUMER)
            ping_pong.signal_next(CONSUMER, K.roles.consumers)
        acquire(shared.s_columns, passing)
        if K.feeds.dp is not None:
            acquire(shared.dp_columns, passing)
        if K.feeds.bias is not None:
            acquire(shared.bias, passing)
        release_products(shared, passing, K)
        acquire(shared.operand, passing)
        release(shared.operand, passing)
    return count + tiles
