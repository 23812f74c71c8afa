"""What is changed in a kernel's PTX before it is assembled."""

import re

_FP8_CONVERSION = re.compile(r"cvt\.rn\.satfinite\.e[45]m[23]x2\.\w+\s+(%\w+),[^;]*;")
_SAME_HALVES = re.compile(r"(%rs\d+), \1\b")


def with_prologue(ptx: str, prologue: str) -> str:
    """Put here, it reaches every warp of every skeleton, and no pass moves a load above it."""
    opening = re.search(r"\.entry [^{]*\{\n", ptx)
    if opening is None:
        raise ValueError("its PTX has no entry")
    return f"{ptx[: opening.end()]}\t{prologue}\n{ptx[opening.end() :]}"


def with_safe_fp8_pairs(ptx: str) -> str:
    """Where one conversion to FP8 fills both halves of a word, ptxas leaves one half unwritten.

    That happens to a tile that LLVM finds constant. A product that changes no bit prevents it.
    """
    doubled = set(_SAME_HALVES.findall(ptx))

    def hidden(conversion: re.Match[str]) -> str:
        if (pair := conversion[1]) not in doubled:
            return conversion[0]
        return (
            f"{conversion[0]} {{ .reg .b32 both; cvt.u32.u16 both, {pair};"
            f" mul.lo.u32 both, both, 0x10001; mov.b32 {{_, {pair}}}, both; }}"
        )

    return _FP8_CONVERSION.sub(hidden, ptx)
