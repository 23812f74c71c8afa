"""Enumerations that graphs carry, with cuDNN frontend's member names."""

import re
from enum import Enum, auto


class PublicEnum(Enum):
    """Prints under its public name, as in `data_type.HALF`."""

    def __str__(self) -> str:
        public_name = re.sub(r"(?<!^)(?=[A-Z])", "_", type(self).__name__).lower()
        return f"{public_name}.{self.name}"

    __repr__ = __str__


class DiagonalAlignment(PublicEnum):
    TOP_LEFT = auto()
    BOTTOM_RIGHT = auto()


class AttentionImplementation(PublicEnum):
    """cuDNN's engines for one formula. Here all three compile alike."""

    AUTO = auto()
    COMPOSITE = auto()
    UNIFIED = auto()


class ReductionMode(PublicEnum):
    ADD = auto()
    MUL = auto()
    MIN = auto()
    MAX = auto()
    AMAX = auto()
    AVG = auto()
    NORM1 = auto()
    NORM2 = auto()
    MUL_NO_ZEROS = auto()
    NOT_SET = auto()


class ReshapeMode(PublicEnum):
    VIEW_ONLY = auto()
    LOGICAL = auto()


class ScalarType(PublicEnum):
    RUNTIME_PARAM = auto()
    COMPILE_TIME_CONST = auto()


class TensorReordering(PublicEnum):
    NONE = auto()
    INT8x32 = auto()
    F16x16 = auto()
    F8_128x4 = auto()


REORDERINGS = (TensorReordering.NONE, TensorReordering.F8_128x4)  # those that a tensor may have
