"""Enumerations that only calls take, with cuDNN frontend's member names."""

from enum import auto

from sdpa_graph.nodes.enums import PublicEnum


class HeurMode(PublicEnum):
    A = auto()
    B = auto()
    FALLBACK = auto()
    OPENSOURCE = auto()


class BuildPlanPolicy(PublicEnum):
    HEURISTICS_CHOICE = auto()
    ALL = auto()


class TensorReordering(PublicEnum):
    NONE = auto()
    INT8x32 = auto()
    F16x16 = auto()
    F8_128x4 = auto()
