"""How a warpgroup's 64 rows lie in its registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

WARPGROUP_ROWS = gl.constexpr(64)


@gluon.constexpr_function
def accumulator_layout(columns: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    """For the product of operands of this type. Triton has no INT8 wgmma that is 256 wide."""
    step = min(columns, 128) if dtype.is_int8() else columns
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, step, 256 // dtype.primitive_bitwidth])


@gluon.constexpr_function
def operand_layout(accumulator: gl.NVMMADistributedLayout, dtype: gl.dtype) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, accumulator, 32 // dtype.primitive_bitwidth)


@gluon.constexpr_function
def lane_layout(warps: int) -> gl.BlockedLayout:
    """An element for each lane. Up to 32 of them, each warp has its own copy."""
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def column(first: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return (first + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, LAYOUT)))[:, None]


@gluon.jit
def row(first: gl.tensor, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return (gl.arange(0, SIZE, gl.SliceLayout(0, LAYOUT)) + first)[None, :]


@gluon.jit
def beside(vector: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """A number for each row, as a column that broadcasts over `tile`."""
    layout: gl.constexpr = gl.SliceLayout(1, tile.type.layout)
    return gl.convert_layout(vector, layout, assert_trivial=True)[:, None]


@gluon.jit
def opaque(x: gl.tensor) -> gl.tensor:
    """The same 32-bit numbers, at no cost. LLVM can no longer see how they were made."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, True, 1)


@gluon.jit
def finish_here(x: gl.tensor) -> None:
    """Keeps LLVM from putting off the work for `x` until its first use, behind later waits.

    That would lose its overlap with a matmul, and hold its operands in registers meanwhile.
    """
    gl.inline_asm_elementwise("", "=r,r", [x], x.dtype, False, 1)


@gluon.jit
def streamed(
    first: gl.tensor, SIZE: gl.constexpr, LAYOUT: gl.constexpr, EDGE: gl.constexpr
) -> gl.tensor:
    """A loop's indices. LLVM would pack an edge's comparisons into words, at thrice the cost."""
    return opaque(row(first, SIZE, LAYOUT)) if EDGE else row(first, SIZE, LAYOUT)


@gluon.jit
def by_thread(tile: gl.tensor) -> gl.tensor:
    """Four threads share a row, along axis 2. Reducing the other two axes takes no shuffle."""
    return tile.reshape([WARPGROUP_ROWS, tile.shape[1] // 8, 4, 2])


@gluon.jit
def in_operand_order(tile: gl.tensor, ACCUMULATOR: gl.constexpr) -> gl.tensor:
    """For 8 bits. That permutes the columns, as the other operand was when it was transposed."""
    COLUMNS: gl.constexpr = tile.shape[1]
    groups = tile.reshape([WARPGROUP_ROWS, COLUMNS // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4))
    LAYOUT: gl.constexpr = operand_layout(ACCUMULATOR, gl.float8e4nv)
    return gl.convert_layout(groups.reshape([WARPGROUP_ROWS, COLUMNS]), LAYOUT)


@gluon.jit
def in_natural_order(tile: gl.tensor) -> gl.tensor:
    """Undoes `in_operand_order`."""
    groups = tile.reshape([tile.shape[0], tile.shape[1] // 16, 4, 2, 2]).permute((0, 1, 3, 2, 4))
    return groups.reshape(tile.shape)


@gluon.jit
def as_operand(tile: gl.tensor, dtype: gl.constexpr, ACCUMULATOR: gl.constexpr) -> gl.tensor:
    """Rounds an fp32 tile for the next product. No number leaves its thread."""
    LAYOUT: gl.constexpr = operand_layout(ACCUMULATOR, dtype)
    if dtype.is_fp8():
        return in_operand_order(tile, ACCUMULATOR).to(dtype)
    else:
        # LLVM would move a mask's selection past the rounding, and so unpack every pair.
        return gl.convert_layout(opaque(tile).to(dtype), LAYOUT, assert_trivial=True)


@gluon.jit
def packed(operand: gl.tensor) -> gl.tensor:
    """For carrying round a loop, where LLVM would give each number a register of its own.

    The first of every two or four words holds that many numbers. The others are never read.
    """
    if operand.dtype.is_fp8():
        FOUR: gl.constexpr = "mov.b32 $0, $4; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
        return gl.inline_asm_elementwise(FOUR, "=r,=r,=r,=r,r", [operand], gl.int32, True, 4)
    else:
        TWO: gl.constexpr = "mov.b32 $0, $2; mov.b32 $1, 0;"
        return gl.inline_asm_elementwise(TWO, "=r,=r,r", [operand], gl.int32, True, 2)


@gluon.jit
def unpacked(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """The operand that `packed` was given."""
    if dtype.is_fp8():
        bits = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [words], gl.int8, True, 4)
    else:
        bits = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], gl.int16, True, 2)
    return bits.to(dtype, bitcast=True)
