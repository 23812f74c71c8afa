"""Accumulates an FP8 operand whose features were loaded in pairs, each as the bits of one fp16."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.state import Parts
from sdpa_graph.nodes.specs.portable import PairsSpec

# Of two keys' pairs in one register. Left to itself, LLVM takes four times the instructions.
_UNZIP = """{{
    .reg .b32 bytes; .reg .b16 even, odd;
    prmt.b32 bytes, $2, 0, 0x3120; mov.b32 {{even, odd}}, bytes;
    cvt.rn.f16x2.{0}x2 $0, even; cvt.rn.f16x2.{0}x2 $1, odd;
}}"""
_UNZIP_E4M3, _UNZIP_E5M2 = tl.constexpr(_UNZIP.format("e4m3")), tl.constexpr(_UNZIP.format("e5m2"))


@triton.jit
def _unzipped(pairs: tl.tensor, K: "PairsSpec") -> Parts:
    """The even and the odd features, in fp16."""
    if K.has_ptx:
        PTX: tl.constexpr = _UNZIP_E4M3 if K.dtype == tl.float8e4nv else _UNZIP_E5M2
        return tl.inline_asm_elementwise(PTX, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2)
    else:
        bits = pairs.to(tl.uint16, bitcast=True)
        even = bits.to(tl.uint8).to(K.dtype, bitcast=True)
        odd = (bits >> 8).to(tl.uint8).to(K.dtype, bitcast=True)
        return even.to(tl.float16), odd.to(tl.float16)


@triton.jit
def accumulate(
    weights: tl.tensor, pairs: tl.tensor, sums: Parts, decay: tl.tensor, K: "PairsSpec"
) -> Parts:
    """`sums` has the even and the odd features' too."""
    even, odd = _unzipped(pairs, K)
    left = weights.to(tl.float16)
    return tl.dot(left, even, sums[0] * decay), tl.dot(left, odd, sums[1] * decay)
