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
