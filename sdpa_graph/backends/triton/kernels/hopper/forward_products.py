"""What both Hopper forward loops do with their rings: start a tile's products, and let it go."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon.layouts import accumulator_layout
from sdpa_graph.backends.triton.kernels.gluon.ping_pong import await_turn, pass_turn
from sdpa_graph.backends.triton.kernels.gluon.products import begin_product
from sdpa_graph.backends.triton.kernels.gluon.rings import acquire, acquired, release


@gluon.jit
def _left(
    parts: gl.tuple, HELD: gl.constexpr, ring: gl.tuple, count: gl.tensor, zero: gl.tensor
) -> gl.tuple:
    blocks, left = acquired(ring, count, zero), ()
    for n in gl.static_range(len(parts)):
        left = left + (parts[n] if n < HELD else blocks[n],)  # type: ignore[assignment]
    return left


@gluon.jit
def begin_products(own: gl.tuple, shared: gl.tuple, count: gl.tensor, K: gl.constexpr) -> gl.tuple:
    zero = count >> 30
    s_rows = _left(own.s_rows, K.s_held, shared.s_rows, own.rows_count, zero)
    s_token = begin_product(s_rows, acquire(shared.s_columns, count))
    if K.has_dp:
        dp_rows = _left(own.dp_rows, K.dp_held, shared.dp_rows, own.rows_count, zero)
        return s_token, begin_product(dp_rows, acquire(shared.dp_columns, count))
    else:
        return (s_token,)


@gluon.jit
def with_bias(
    own: gl.tuple, shared: gl.tuple, count: gl.tensor, GROUP: gl.constexpr, K: gl.constexpr
) -> gl.tuple:
    """The hooks' `u`, which ends with the tile that was copied for them."""
    if K.has_bias:
        SCORES: gl.constexpr = accumulator_layout(K.keys, own.s_rows[0].dtype)
        return own.u + (acquire(shared.bias, count)[GROUP].load(SCORES),)
    else:
        return own.u


@gluon.jit
def release_products(shared: gl.tuple, count: gl.tensor, K: gl.constexpr) -> None:
    if not K.reuses_columns:
        release(shared.s_columns, count)
    if K.has_dp:
        release(shared.dp_columns, count)
    if K.has_bias:
        release(shared.bias, count)


@gluon.jit
def release_rows(
    shared: gl.tuple, rows_count: gl.tensor, HELD: gl.constexpr, K: gl.constexpr
) -> None:
    """Those that are wholly in registers if HELD, and else the others."""
    if (K.s_held == K.s_parts) == HELD:
        release(shared.s_rows, rows_count)
    if K.has_dp and (K.dp_held == K.dp_parts) == HELD:
        release(shared.dp_rows, rows_count)


@gluon.jit
def skip(
    shared: gl.tuple, count: gl.tensor, tiles: gl.tensor, GROUP: gl.constexpr, K: gl.constexpr
) -> gl.tensor:
    """Lets tiles go by that only the other warpgroups need."""
    for passing in range(count, count + tiles):
        await_turn(GROUP)
        pass_turn(GROUP, K)
        acquire(shared.s_columns, passing)
        if K.has_dp:
            acquire(shared.dp_columns, passing)
        if K.has_bias:
            acquire(shared.bias, passing)
        release_products(shared, passing, K)
        acquire(shared.operand, passing)
        release(shared.operand, passing)
    return count + tiles
