"""Declared nodes other than attention: pointwise, reductions, matmul, gather and views."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.enums import ReductionMode, ReshapeMode


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    """Ports hold positions in `Graph.tensors`."""

    KIND: ClassVar[str]
    INPUTS: ClassVar[tuple[str, ...]] = ("input",)
    OUTPUTS: ClassVar[tuple[str, ...]] = ("output",)
    OPTIONAL_INPUTS: ClassVar[tuple[str, ...]] = ()
    OPTIONAL_OUTPUTS: ClassVar[tuple[str, ...]] = ()

    name: str
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    compute_data_type: DataType = DataType.NOT_SET
    source: str = ""

    @property
    def input_ports(self) -> tuple[str, ...]:
        """Those that must have a tensor."""
        return self.INPUTS

    @property
    def output_ports(self) -> tuple[str, ...]:
        return self.OUTPUTS

    @property
    def label(self) -> str:
        return f"{self.KIND} node {self.name!r}"


_RELU_PARAMETERS = ("negative_slope", "lower_clip", "upper_clip")


class PointwiseMode(Enum):
    """Each row is a method's name, its operand count and the numbers that it also takes."""

    ADD = "add", 2
    SUB = "sub", 2
    MUL = "mul", 2
    DIV = "div", 2
    FLOOR_DIV = "floor_div", 2
    ADD_SQUARE = "add_square", 2
    MAX = "max", 2
    MIN = "min", 2
    MOD = "mod", 2
    POW = "pow", 2
    CMP_EQ = "cmp_eq", 2
    CMP_NEQ = "cmp_neq", 2
    CMP_GT = "cmp_gt", 2
    CMP_GE = "cmp_ge", 2
    CMP_LT = "cmp_lt", 2
    CMP_LE = "cmp_le", 2
    LOGICAL_AND = "logical_and", 2
    LOGICAL_OR = "logical_or", 2
    LOGICAL_NOT = "logical_not", 1
    BITWISE_AND = "bitwise_and", 2
    BITWISE_OR = "bitwise_or", 2
    BITWISE_XOR = "bitwise_xor", 2
    BITWISE_NOT = "bitwise_not", 1
    BITWISE_LEFT_SHIFT = "bitwise_left_shift", 2
    BITWISE_RIGHT_SHIFT = "bitwise_right_shift", 2
    BINARY_SELECT = "binary_select", 3
    IDENTITY = "identity", 1
    ABS = "abs", 1
    CEIL = "ceil", 1
    FLOOR = "floor", 1
    POW2_CEIL = "pow2_ceil", 1
    NEG = "neg", 1
    EXP = "exp", 1
    COARSE_EXP = "coarse_exp", 1
    LOG = "log", 1
    SQRT = "sqrt", 1
    RSQRT = "rsqrt", 1
    RECIPROCAL = "reciprocal", 1
    SIN = "sin", 1
    COS = "cos", 1
    TAN = "tan", 1
    ERF = "erf", 1
    TANH = "tanh", 1
    SIGMOID = "sigmoid", 1
    ELU = "elu", 1
    GELU = "gelu", 1
    GELU_APPROX_TANH = "gelu_approx_tanh", 1
    SOFTPLUS = "softplus", 1
    RELU = "relu", 1, _RELU_PARAMETERS
    SWISH = "swish", 1, ("swish_beta",)
    TANH_BACKWARD = "tanh_backward", 2
    SIGMOID_BACKWARD = "sigmoid_backward", 2
    ELU_BACKWARD = "elu_backward", 2
    GELU_BACKWARD = "gelu_backward", 2
    GELU_APPROX_TANH_BACKWARD = "gelu_approx_tanh_backward", 2
    SOFTPLUS_BACKWARD = "softplus_backward", 2
    RELU_BACKWARD = "relu_backward", 2, _RELU_PARAMETERS
    SWISH_BACKWARD = "swish_backward", 2, ("swish_beta",)

    def __init__(self, method: str, arity: int, parameters: tuple[str, ...] = ()) -> None:
        self.method = method
        self.ports = ("in_0", "in_1", "in_2")[:arity]
        self.parameters = parameters


BITWISE = frozenset(mode for mode in PointwiseMode if mode.name.startswith("BITWISE_"))
# Those that cuDNN lacks.
OWN_MODES = BITWISE | {PointwiseMode.FLOOR_DIV, PointwiseMode.POW2_CEIL, PointwiseMode.COARSE_EXP}


@dataclass(frozen=True, eq=False, kw_only=True)
class PointwiseNode(Node):
    KIND = "pointwise"

    mode: PointwiseMode
    parameters: Mapping[str, float]

    @property
    def input_ports(self) -> tuple[str, ...]:
        return self.mode.ports


@dataclass(frozen=True, eq=False, kw_only=True)
class IndexNode(Node):
    """Each element's position along `axis`. Only the input's shape is used."""

    KIND = "gen_index"

    axis: int


@dataclass(frozen=True, eq=False, kw_only=True)
class GatherNode(Node):
    """`input[index_0, index_1, ...]`, where the indices broadcast to the result's shape."""

    KIND = "gather"

    @property
    def index_ports(self) -> tuple[str, ...]:
        return tuple(f"index_{axis}" for axis in range(max(len(self.inputs) - 1, 1)))

    @property
    def input_ports(self) -> tuple[str, ...]:
        return ("input", *self.index_ports)


@dataclass(frozen=True, eq=False, kw_only=True)
class MatmulNode(Node):
    """On a batch axis the smaller size must divide the larger: heads are shared in groups."""

    KIND = "matmul"
    INPUTS = ("A", "B")


@dataclass(frozen=True, eq=False, kw_only=True)
class ReductionNode(Node):
    """Reduces each axis to the result's size, in groups of neighbouring elements."""

    KIND = "reduction"

    mode: ReductionMode


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockAmaxNode(Node):
    """The largest magnitude in each block along `axis`. The last block may be partial."""

    KIND = "block_amax"

    block_size: int
    axis: int


@dataclass(frozen=True, eq=False, kw_only=True)
class ReshapeNode(Node):
    KIND = "reshape"

    mode: ReshapeMode


@dataclass(frozen=True, eq=False, kw_only=True)
class TransposeNode(Node):
    KIND = "transpose"

    permutation: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class SliceNode(Node):
    """Python's (start, stop, step) for each leading axis."""

    KIND = "slice"

    slices: tuple[tuple[int | None, int | None, int | None], ...]

    def ranges(self, shape: tuple[int, ...]) -> list[range]:
        whole = [(None, None, None)] * (len(shape) - len(self.slices))
        return [
            range(size)[slice(*bounds)]
            for size, bounds in zip(shape, [*self.slices, *whole], strict=True)
        ]
