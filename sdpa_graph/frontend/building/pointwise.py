"""The graph's pointwise methods. Axes of size 1 broadcast, and an operand may be a number."""

from collections.abc import Mapping
from typing import Any

from sdpa_graph.frontend.arguments import NOT_SET, AnyDataType, as_float
from sdpa_graph.frontend.building.builder import Builder
from sdpa_graph.frontend.building.tensor import GraphTensor, Operand
from sdpa_graph.nodes.operations import PointwiseMode as Mode


class PointwiseMethods:
    _builder: Builder

    def _pointwise(self, mode: Mode, arguments: Mapping[str, Any], method: str = "") -> GraphTensor:
        """Takes a method's whole argument list, in which the operands follow `self`."""
        _, *given = arguments.items()
        count = len(mode.ports)
        return self._builder.pointwise(
            mode, dict(given[:count]), method=method, **dict(given[count:])
        )

    def abs(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.ABS, locals())

    def ceil(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.CEIL, locals())

    def floor(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.FLOOR, locals())

    def pow2_ceil(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        """The least power of two that is no smaller than the magnitude, exactly, or 0 for 0."""
        return self._pointwise(Mode.POW2_CEIL, locals())

    def neg(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.NEG, locals())

    def exp(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.EXP, locals())

    def coarse_exp(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        """`exp` to within 9%, with the three bits of mantissa that FP8_E4M3 has."""
        return self._pointwise(Mode.COARSE_EXP, locals())

    def log(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.LOG, locals())

    def sqrt(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.SQRT, locals())

    def rsqrt(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.RSQRT, locals())

    def reciprocal(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.RECIPROCAL, locals())

    def sin(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.SIN, locals())

    def cos(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.COS, locals())

    def tan(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.TAN, locals())

    def erf(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.ERF, locals())

    def identity(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.IDENTITY, locals())

    def logical_not(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.LOGICAL_NOT, locals())

    def tanh(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.TANH, locals())

    def sigmoid(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.SIGMOID, locals())

    def elu(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.ELU, locals())

    def gelu(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.GELU, locals())

    def gelu_approx_tanh(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.GELU_APPROX_TANH, locals())

    def softplus(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.SOFTPLUS, locals())

    def add(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.ADD, locals())

    def sub(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.SUB, locals())

    def mul(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.MUL, locals())

    def div(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.DIV, locals())

    def add_square(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        """a + b * b."""
        return self._pointwise(Mode.ADD_SQUARE, locals())

    def logical_and(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.LOGICAL_AND, locals())

    def logical_or(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.LOGICAL_OR, locals())

    def bitwise_and(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.BITWISE_AND, locals())

    def bitwise_or(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.BITWISE_OR, locals())

    def bitwise_xor(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.BITWISE_XOR, locals())

    def bitwise_not(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.BITWISE_NOT, locals())

    def bitwise_left_shift(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        """0 where the count, `b`, is negative or reaches the width."""
        return self._pointwise(Mode.BITWISE_LEFT_SHIFT, locals())

    def bitwise_right_shift(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        """Keeps the sign, and only that where the count, `b`, is negative or reaches the width."""
        return self._pointwise(Mode.BITWISE_RIGHT_SHIFT, locals())

    def max(
        self,
        input0: Operand,
        input1: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.MAX, locals())

    def min(
        self,
        input0: Operand,
        input1: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.MIN, locals())

    def mod(
        self,
        input0: Operand,
        input1: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        """The remainder with the dividend's sign, as in C."""
        return self._pointwise(Mode.MOD, locals())

    def floor_div(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        """The quotient, rounded down as in Python. An integer over 0 gives 0."""
        return self._pointwise(Mode.FLOOR_DIV, locals())

    def pow(
        self,
        input0: Operand,
        input1: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.POW, locals())

    def cmp_eq(
        self,
        input: Operand,
        comparison: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.CMP_EQ, locals())

    def cmp_neq(
        self,
        input: Operand,
        comparison: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.CMP_NEQ, locals())

    def cmp_gt(
        self,
        input: Operand,
        comparison: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.CMP_GT, locals())

    def cmp_ge(
        self,
        input: Operand,
        comparison: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.CMP_GE, locals())

    def cmp_lt(
        self,
        input: Operand,
        comparison: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.CMP_LT, locals())

    def cmp_le(
        self,
        input: Operand,
        comparison: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.CMP_LE, locals())

    def tanh_backward(
        self,
        loss: Operand,
        input: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.TANH_BACKWARD, locals())

    def sigmoid_backward(
        self,
        loss: Operand,
        input: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.SIGMOID_BACKWARD, locals())

    def elu_backward(
        self,
        loss: Operand,
        input: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.ELU_BACKWARD, locals())

    def gelu_backward(
        self,
        loss: Operand,
        input: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.GELU_BACKWARD, locals())

    def gelu_approx_tanh_backward(
        self,
        loss: Operand,
        input: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.GELU_APPROX_TANH_BACKWARD, locals())

    def softplus_backward(
        self,
        loss: Operand,
        input: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.SOFTPLUS_BACKWARD, locals())

    def binary_select(
        self,
        input0: Operand,
        input1: Operand,
        mask: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        """`input0` where `mask` is nonzero, and `input1` elsewhere."""
        return self._pointwise(Mode.BINARY_SELECT, locals())

    def bias(
        self,
        input: Operand,
        bias: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.ADD, locals(), "bias")

    def scale(
        self,
        input: Operand,
        scale: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.MUL, locals(), "scale")

    def relu(
        self,
        input: Operand,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.RELU, locals())

    def leaky_relu(
        self,
        input: Operand,
        negative_slope: float,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        negative_slope = as_float(negative_slope, "negative_slope")
        return self._pointwise(Mode.RELU, locals(), "leaky_relu")

    def swish(
        self,
        input: Operand,
        swish_beta: float | None = None,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.SWISH, locals())

    def relu_backward(
        self,
        loss: Operand,
        input: Operand,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.RELU_BACKWARD, locals())

    def leaky_relu_backward(
        self,
        loss: Operand,
        input: Operand,
        negative_slope: float,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        negative_slope = as_float(negative_slope, "negative_slope")
        return self._pointwise(Mode.RELU_BACKWARD, locals(), "leaky_relu_backward")

    def swish_backward(
        self,
        loss: Operand,
        input: Operand,
        swish_beta: float | None = None,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(Mode.SWISH_BACKWARD, locals())
