"""Functions that generated hooks call. They create no tensor, so they also work under Gluon."""

import triton
import triton.language as tl

from sdpa_graph.nodes import op_table
from sdpa_graph.nodes.dtypes import FP8_MAX, DataType

EIGHTHS, COARSE_BIAS = tl.constexpr(op_table.EIGHTHS), tl.constexpr(op_table.COARSE_BIAS)
# Added to a smaller number, it leaves the nearest integer in the low bits, with no conversion.
_ROUNDER = tl.constexpr(1.5 * 2**23)
# ptxas makes this two instructions, each of which rounds, clamps and packs a pair. NaN gives 0.
ROUND_FOUR = (
    "{{ .reg .s32 a, b, c, d; .reg .b32 t;"
    "cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;"
    "cvt.pack.sat.{0}.s32.b32 t, d, c, 0; cvt.pack.sat.{0}.s32.b32 $0, b, a, t; }}"
)
_FOUR_INT8 = tl.constexpr(ROUND_FOUR.format("s8"))
_E4M3_MAX = tl.constexpr(FP8_MAX[DataType.FP8_E4M3])
_E5M2_MAX = tl.constexpr(FP8_MAX[DataType.FP8_E5M2])


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    within = tl.minimum(tl.maximum(tl.where(x == x, x, 0.0), -128.0), 127.0)
    return (within + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def to_int8_by_ptx(x: tl.tensor) -> tl.tensor:
    """Half an instruction for each number, in place of six."""
    if x.numel % 4 == 0:
        return tl.inline_asm_elementwise(_FOUR_INT8, "=r,r,r,r,r", [x], tl.int8, True, 4)
    else:
        return to_int8(x)


@triton.jit
def from_int8(x: tl.tensor) -> tl.tensor:
    """A conversion from 8 bits runs at an eighth of the speed of this."""
    return (x.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - _ROUNDER


@triton.jit
def _fp8_byte(
    x: tl.tensor, DIGITS: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr
) -> tl.tensor:
    """Rounds to even and saturates, as the hardware does. `DIGITS` are the mantissa's."""
    wide = tl.cast(x, tl.float32)
    magnitude = tl.minimum(tl.abs(wide), LARGEST)
    # FP32's exponent field, but subnormals have the spacing of the least normal binade.
    binade = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, 128 - BIAS)
    # Beside this power of two, FP32's last bit is that spacing, so the sum rounds and counts it.
    rounder = (binade + (23 - DIGITS)) << 23
    steps = (magnitude + rounder.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - rounder
    byte = ((binade - (128 - BIAS)) << DIGITS) + steps
    sign = (wide.to(tl.int32, bitcast=True) >> 24) & 0x80
    return tl.where(wide == wide, sign | byte, 0x7F).to(tl.uint8)


@triton.jit
def to_fp8_e4m3(x: tl.tensor) -> tl.tensor:
    return _fp8_byte(x, 3, 7, _E4M3_MAX)


@triton.jit
def to_fp8_e5m2(x: tl.tensor) -> tl.tensor:
    return _fp8_byte(x, 2, 15, _E5M2_MAX)


@triton.jit
def _from_half_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_fp8_e4m3(byte: tl.tensor) -> tl.tensor:
    """Its fields fit fp16's, whose exponent has a bias that is larger by 8."""
    sign, magnitude = byte.to(tl.int32) & 0x80, byte.to(tl.int32) & 0x7F
    number = _from_half_bits((sign << 8) | (magnitude << 7)) * 256.0
    return tl.where(magnitude == 0x7F, float("nan"), number)


@triton.jit
def from_fp8_e5m2(byte: tl.tensor) -> tl.tensor:
    """It is the upper byte of an fp16."""
    return _from_half_bits(byte.to(tl.int32) << 8)


@triton.jit
def coarse_exp(x: tl.tensor) -> tl.tensor:
    """An FMA passes NaN on, since LLVM would pack a tile's comparisons into words."""
    eighths = tl.maximum(tl.fma(x, EIGHTHS, COARSE_BIAS), -127.0 * 8, tl.PropagateNan.ALL)
    eighths = tl.minimum(eighths, 128.0 * 8, tl.PropagateNan.ALL)
    bits = (eighths + (_ROUNDER + 127 * 8)).to(tl.int32, bitcast=True) << 20
    return tl.fma(eighths, 0.0, bits.to(tl.float32, bitcast=True))


@triton.jit
def from_fraction(fraction: tl.tensor) -> tl.tensor:
    """Beside 2**12, the last bit is an eighth of one of 256 binades."""
    return ((fraction + 4096.0).to(tl.int32, bitcast=True) << 20).to(tl.float32, bitcast=True)


@triton.jit
def from_binades(x: tl.tensor) -> tl.tensor:
    return from_fraction(tl.minimum(tl.maximum(x, 0.0), 1.0))


@triton.jit
def pow2_ceil(x: tl.tensor) -> tl.tensor:
    """Any bit of the mantissa carries into the exponent. A subnormal is lifted until it has one."""
    magnitude = tl.abs(tl.cast(x, tl.float32))
    is_tiny = magnitude < 2.0**-64
    bits = (magnitude * tl.where(is_tiny, 2.0**64, 1.0)).to(tl.int32, bitcast=True)
    power = ((bits + 0x007FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(x == x, power * tl.where(is_tiny, 2.0**-64, 1.0), x)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # 1 - 2 / (1 + exp(2x)), with a reciprocal square root, which is far quicker than a division.
    root = tl.rsqrt(1.0 + tl.exp2(x * 2.8853900817779268))
    large = tl.fma(root * -2.0, root, 1.0)
    # Near zero that form cancels, and the Taylor series takes over.
    square = x * x
    series = tl.fma(square, tl.fma(square, -17.0 / 315.0, 2.0 / 15.0), -1.0 / 3.0)
    return tl.where(square < 0.06, tl.fma(x * square, series, x), large)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    magnitude = tl.exp2(exponent * tl.log2(tl.abs(base)))
    is_whole = tl.floor(exponent) == exponent
    is_odd = tl.floor(exponent * 0.5) != exponent * 0.5
    has_sign = tl.cast(base, tl.float32).to(tl.int32, bitcast=True) < 0
    result = tl.where(has_sign & is_whole & is_odd, magnitude * -1.0, magnitude)
    result = tl.where((base < 0.0) & (is_whole == 0), float("nan"), result)
    return tl.where((exponent == 0.0) | (base == 1.0), 1.0, result)


@triton.jit
def shift_left(x: tl.tensor, count: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """To LLVM, a count outside the width is undefined."""
    within = tl.cast(count, dtype) & (dtype.primitive_bitwidth - 1)
    return tl.where(within == count, tl.cast(x, dtype) << within, 0)


@triton.jit
def shift_right(x: tl.tensor, count: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    within = tl.cast(count, dtype) & (dtype.primitive_bitwidth - 1)
    return tl.cast(x, dtype) >> tl.where(within == count, within, dtype.primitive_bitwidth - 1)


@triton.jit
def larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, tl.PropagateNan.ALL)


@triton.jit
def row_max(tile: tl.tensor, AXIS: tl.constexpr = 1) -> tl.tensor:
    """Unlike `tl.max`, this keeps a NaN."""
    return tl.reduce(tile, AXIS, larger)


@triton.jit
def _multiply(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x * y


@triton.jit
def row_product(tile: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.reduce(tile, AXIS, _multiply)


@triton.jit
def as_pairs(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.pointer_type(tl.float16), bitcast=True)


@triton.jit
def atomic_amax(pointer: tl.tensor, value: tl.tensor, BANDS: tl.constexpr) -> None:
    """Read as integers, magnitudes keep their order, and NaN comes last.

    Each band of rows has its own atomic. Where a warp holds a band, that takes no barrier.
    """
    bits = tl.abs(tl.cast(value, tl.float32)).to(tl.int32, bitcast=True)
    address = pointer.to(tl.pointer_type(tl.int32), bitcast=True)
    if len(bits.shape) == 2:
        if BANDS > 1 and bits.shape[0] > 1:
            bits = tl.max(bits.reshape([BANDS, bits.shape[0] // BANDS * bits.shape[1]]), 1)
        else:
            # Triton's passes for sm_100 fail where an accumulator is reduced to a scalar.
            bits = tl.max(tl.max(bits, 1, keep_dims=True), 0)
        address += bits * 0
    tl.atomic_max(address, bits, sem="relaxed")


@triton.jit
def atomic_add(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """`mask` spans the tile. Elements that share an address each add their own term."""
    tl.atomic_add(pointer + mask.to(tl.int32) * 0, value, mask, sem="relaxed")
