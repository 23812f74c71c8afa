"""CK's flags, with its spellings and defaults."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from sdpa_graph.passes.validate.tensors import MAX_AXIS_SIZE

SAME = -1


class Mask(NamedTuple):
    """A query sees `left` keys before its diagonal and `right` after it, or all if negative."""

    kind: str = "n"  # none, t(op left), b(ottom right), or g, which keeps -left < j - i < right
    left: int = -1
    right: int = -1


class Bias(NamedTuple):
    kind: str = "n"  # none, e(lementwise) or a(libi)
    rank: int = 0  # how many of the head and batch axes it has, beyond its least


def _integer(least: int, most: int = MAX_AXIS_SIZE, or_same: bool = False) -> Callable[[str], int]:
    def read(text: str) -> int:
        if re.fullmatch(r"-?[0-9]{1,20}", text):
            if least <= int(text) <= most or (or_same and int(text) == SAME):
                return int(text)
        raise ValueError(f"use an integer from {least} to {most}" + ", or -1" * or_same)

    return read


def _lengths(or_same: bool) -> Callable[[str], tuple[int, ...]]:
    return lambda text: tuple(map(_integer(0, or_same=or_same), text.split(",")))


def _number(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError("use a finite number")
    return float(text)


def _probability(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise ValueError("use at least 0, and less than 1")
    return float(text)


def _choice(*names: str, others: Mapping[str, object] = {}) -> Callable[[str], object]:
    def read(text: str) -> object:
        if text not in (*names, *others):
            raise ValueError(f"use one of {', '.join([*names, *others])}")
        return others.get(text, text)

    return read


def _mask(text: str) -> Mask:
    if kind := {"0": "n", "1": "t", "2": "b", "t": "t", "b": "b"}.get(text):
        return Mask(kind, -1, -1 if kind == "n" else 0)
    if found := re.fullmatch(r"([tbg]):(-?[0-9]{1,10}),(-?[0-9]{1,10})", text):
        return Mask(found[1], int(found[2]), int(found[3]))
    if found := re.fullmatch(r"x([tb]):(-?[0-9]{1,10})", text):
        kind, width = found[1], int(found[2])
        return Mask(kind, width // 2, width - 1 - width // 2) if width > 0 else Mask(kind, -1, 0)
    raise ValueError("use 0, 1, 2, t, b, t:l,r, b:l,r, xt:w, xb:w or g:y,x")


def _bias(text: str) -> Bias:
    if not re.fullmatch(r"n|0|(e|1|elementwise)(:[012])?|(a|2|alibi)(:[01])?", text):
        raise ValueError("use n, e, e:1, e:2, a or a:1, where 0, 1 and 2 may stand for n, e and a")
    kind = "nea"[int(text[0])] if text[0].isdigit() else text[0]
    return Bias(kind, int(text.partition(":")[2] or 0))


def _flag(default: str, read: Callable[[str], object], meaning: str) -> Any:
    return field(default=read(default), metadata={"text": default, "read": read, "help": meaning})


_switch = _choice(others={"0": False, "1": True, "false": False, "true": True})
_init = _choice("ui", "uf", "tf", others={"0": "ui", "1": "uf", "2": "tf"})
_word, _size, _list = _integer(0, 2**64 - 1), _integer(1, or_same=True), _lengths(or_same=True)


@dataclass(frozen=True, kw_only=True)
class Flags:
    v: bool = _flag("1", _switch, "validate against float64")
    mode: bool = _flag("0", _switch, "0 is a batch; 1 is a group of sequences packed on one axis")
    b: int = _flag("2", _integer(1, 2**20), "sequences")
    h: int = _flag("8", _integer(1, 2**20), "query heads")
    h_k: int = _flag("-1", _size, "key and value heads; -1 is h")
    s: tuple[int, ...] = _flag("3328", _lengths(False), "queries; in a group, a list: 100,300")
    s_k: tuple[int, ...] = _flag("-1", _list, "keys, likewise; -1 is s")
    s_qpad: tuple[int, ...] = _flag("-1", _list, "in a group, the rows that each sequence takes")
    s_kpad: tuple[int, ...] = _flag("-1", _list, "the same for keys; -1 is no padding")
    d: int = _flag("128", _integer(1), "features of Q and K")
    d_v: int = _flag("-1", _size, "features of V; -1 is d")
    scale: float = _flag("0", _number, "of the scores; 0 is 1/sqrt(d)")
    iperm: bool = _flag("1", _switch, "Q, K, V and their gradients are bhsd (1) or bshd (0)")
    operm: bool = _flag("1", _switch, "the same for O and dO")
    bias: Bias = _flag("n", _bias, "n; e, e:1 or e:2 (elementwise); a or a:1 (ALiBi)")
    dbias: bool = _flag("0", _switch, "also compute an elementwise bias's gradient")
    prec: str = _flag("fp16", _choice("fp16", "bf16", "fp32"), "fp16, bf16 or fp32")
    mask: Mask = _flag("0", _mask, "0; t or b (causal); t:l,r or b:l,r; xt:w or xb:w; g:y,x")
    kname: bool = _flag("0", _switch, "name the stages and their kernels")
    init: str = _flag("uf", _init, "uf (uniform), ui (integers) or tf (cosines)")
    seed: int = _flag("11939", _word, "of the inputs and missing lengths; 0 picks one")
    p_drop: float = _flag("0", _probability, "dropout's probability")
    drop_seed: int = _flag("1", _word, "dropout's seed")
    drop_offset: int = _flag("0", _word, "dropout's offset")
    drop_prefs: bool = _flag("0", _switch, "those two are on the host (0) or the device (1)")
    timer: str = _flag("gpu", _choice("gpu", "cpu"), "gpu (events) or cpu (the clock)")
    warmup: int = _flag("5", _integer(0), "launches before the timed ones")
    repeat: int = _flag("20", _integer(1), "timed launches")
    deterministic: bool = _flag("0", _switch, "use no atomic additions")
    json: bool = _flag("0", _switch, "write CK's JSON")
    jsonfile: str = _flag("fmha_bwd.json", str, "where to; it implies -json=1")


FLAGS = {each.name: each.metadata for each in fields(Flags)}


def read_flags(words: Iterable[str]) -> dict[str, Any]:
    """The values of the flags that are given. Of two that have one name, the later wins."""
    values = {}
    for word in words:
        name, equals, text = word.removeprefix("-").partition("=")
        if not word.startswith("-") or name not in FLAGS:
            raise ValueError(f"there is no option {word!r}: see --help")
        if not equals:
            raise ValueError(f"{word} needs its value after an equals sign, as --help shows")
        try:
            values[name] = FLAGS[name]["read"](text)
        except ValueError as error:
            raise ValueError(f"{word}: {error}") from None
    return values
