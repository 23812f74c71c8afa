"""CK's flags, with its spellings and defaults."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sdpa_graph.bench.ck.problem import Bias, BiasKind, Init, Mask, MaskKind, Precision
from sdpa_graph.passes.validate.tensors import MAX_AXIS_SIZE

SAME = -1


class FlagError(ValueError):
    """A flag is unknown or malformed, or contradicts another."""


def _integer(
    least: int, most: int = MAX_AXIS_SIZE, *, or_same: bool = False
) -> Callable[[str], int]:
    def read(text: str) -> int:
        if re.fullmatch(r"-?[0-9]{1,20}", text):
            if least <= int(text) <= most or (or_same and int(text) == SAME):
                return int(text)
        raise ValueError(f"use an integer from {least} to {most}" + ", or -1" * or_same)

    return read


def _lengths(*, or_same: bool) -> Callable[[str], list[int]]:
    return lambda text: [*map(_integer(0, or_same=or_same), text.split(","))]


def _number(text: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise ValueError("use a finite number")


def _probability(text: str) -> float:
    if not 0 <= _number(text) < 1:
        raise ValueError("use at least 0, and less than 1")
    return float(text)


def _choice(meanings: Mapping[str, object]) -> Callable[[str], object]:
    def read(text: str) -> object:
        if text not in meanings:
            raise ValueError(f"use one of {', '.join(meanings)}")
        return meanings[text]

    return read


def _mask(text: str) -> Mask:
    kinds = {"t": MaskKind.TOP_LEFT, "b": MaskKind.BOTTOM_RIGHT, "g": MaskKind.GENERIC}
    name = {"1": "t", "2": "b"}.get(text, text)
    if name == "0":
        return Mask()
    if name in ("t", "b"):
        return Mask(kinds[name], -1, 0)
    if found := re.fullmatch(r"([tbg]):(-?[0-9]{1,10}),(-?[0-9]{1,10})", text):
        return Mask(kinds[found[1]], int(found[2]), int(found[3]))
    if found := re.fullmatch(r"x([tb]):(-?[0-9]{1,10})", text):
        kind, width = kinds[found[1]], int(found[2])
        return Mask(kind, width // 2, width - 1 - width // 2) if width > 0 else Mask(kind, -1, 0)
    raise ValueError("use 0, 1, 2, t, b, t:l,r, b:l,r, xt:w, xb:w or g:y,x")


def _bias(text: str) -> Bias:
    if text in ("n", "0"):
        return Bias()
    if found := re.fullmatch(r"(?:e|1|elementwise)(?::([012]))?", text):
        return Bias(BiasKind.ELEMENTWISE, int(found[1] or 0))
    if found := re.fullmatch(r"(?:a|2|alibi)(?::([01]))?", text):
        return Bias(BiasKind.ALIBI, int(found[1] or 0))
    raise ValueError("use n, e, e:1, e:2, a or a:1, where 0, 1 and 2 may stand for n, e and a")


@dataclass(frozen=True)
class Flag:
    default: str
    read: Callable[[str], Any]
    meaning: str


_switch = _choice({"0": False, "1": True, "false": False, "true": True})
_word = _integer(0, 2**64 - 1)
_INITS = {**{init.value: init for init in Init}, **{str(n): init for n, init in enumerate(Init)}}

FLAGS = {
    "v": Flag("1", _switch, "validate against float64"),
    "mode": Flag("0", _switch, "0 is a batch; 1 is a group of sequences packed on one axis"),
    "b": Flag("2", _integer(1, 2**20), "sequences"),
    "h": Flag("8", _integer(1, 2**20), "query heads"),
    "h_k": Flag("-1", _integer(1, or_same=True), "key and value heads; -1 is h"),
    "s": Flag("3328", _lengths(or_same=False), "queries; in a group, a list such as 100,300"),
    "s_k": Flag("-1", _lengths(or_same=True), "keys, likewise; -1 is s"),
    "s_qpad": Flag("-1", _lengths(or_same=True), "in a group, the rows that each sequence takes"),
    "s_kpad": Flag("-1", _lengths(or_same=True), "the same for keys; -1 is no padding"),
    "d": Flag("128", _integer(1), "features of Q and K"),
    "d_v": Flag("-1", _integer(1, or_same=True), "features of V; -1 is d"),
    "scale": Flag("0", _number, "of the scores; 0 is 1/sqrt(d)"),
    "iperm": Flag("1", _switch, "Q, K, V and their gradients are bhsd (1) or bshd (0)"),
    "operm": Flag("1", _switch, "the same for O and dO"),
    "bias": Flag("n", _bias, "n; e, e:1 or e:2 (elementwise); a or a:1 (ALiBi)"),
    "dbias": Flag("0", _switch, "also compute an elementwise bias's gradient"),
    "prec": Flag("fp16", _choice({p.value: p for p in Precision}), "fp16, bf16 or fp32"),
    "mask": Flag("0", _mask, "0; t or b (causal); t:l,r or b:l,r; xt:w or xb:w; g:y,x"),
    "kname": Flag("0", _switch, "name the stages and their kernels"),
    "init": Flag("uf", _choice(_INITS), "uf (uniform), ui (integers) or tf (cosines)"),
    "seed": Flag("11939", _word, "of the inputs and missing lengths; 0 picks one"),
    "p_drop": Flag("0", _probability, "dropout's probability"),
    "drop_seed": Flag("1", _word, "dropout's seed"),
    "drop_offset": Flag("0", _word, "dropout's offset"),
    "drop_prefs": Flag("0", _switch, "those two are on the host (0) or the device (1)"),
    "timer": Flag("gpu", _choice({"gpu": "gpu", "cpu": "cpu"}), "gpu (events) or cpu (the clock)"),
    "warmup": Flag("5", _integer(0), "launches before the timed ones"),
    "repeat": Flag("20", _integer(1), "timed launches"),
    "deterministic": Flag("0", _switch, "use no atomic additions"),
    "json": Flag("0", _switch, "write CK's JSON"),
    "jsonfile": Flag("fmha_bwd.json", str, "where to; it implies -json=1"),
}


def read_flags(words: Iterable[str]) -> dict[str, Any]:
    """The values of the flags that are given. Of two that have one name, the later wins."""
    values = {}
    for word in words:
        name, equals, text = word.removeprefix("-").partition("=")
        if not word.startswith("-") or name not in FLAGS:
            raise FlagError(f"there is no option {word!r}: see --help")
        if not equals:
            raise FlagError(f"{word} needs its value after an equals sign, as --help shows")
        try:
            values[name] = FLAGS[name].read(text)
        except ValueError as error:
            raise FlagError(f"{word}: {error}") from None
    return values


def with_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: flag.read(flag.default) for name, flag in FLAGS.items()} | dict(given)
