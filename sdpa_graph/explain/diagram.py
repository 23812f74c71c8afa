"""A picture before it is laid out: boxes in bands, and the arrows between them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

import networkx as nx


class Ink(StrEnum):
    PLAIN = auto()
    MUTED = auto()
    TENSOR = auto()  # an input
    SCALE = auto()  # an input that is the same for a whole matrix
    RESULT = auto()
    FOLDED = auto()
    DROPPED = auto()
    REPEATED = auto()


class Word(NamedTuple):
    text: str
    ink: Ink = Ink.PLAIN


Line = str | tuple[Word, ...]
Caption = tuple[Line, ...]  # the first line is a title


class Role(StrEnum):
    INPUT = auto()
    OUTPUT = auto()
    CARRIED = auto()  # a value that was computed further up
    HEAVY = auto()  # attention, a matmul or a reduction
    LIGHT = auto()  # any other node
    HOOK = auto()
    SKELETON = auto()
    BEND = auto()  # an unseen point on an arrow


@dataclass(frozen=True, eq=False)
class Box:
    role: Role
    caption: Caption
    band: int


@dataclass(frozen=True)
class Diagram:
    """`legend` says what each kind of box is, and `key` what each ink means."""

    title: Caption
    bands: list[list[Caption]]  # the stages of each
    arrows: "nx.DiGraph[Box]"
    legend: Mapping[Role, str]
    key: Caption = field(default=())
