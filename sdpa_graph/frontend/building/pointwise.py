"""The graph's pointwise methods. Axes of size 1 broadcast, and an operand may be a number."""

from typing import TypeAlias

from sdpa_graph.frontend.arguments import as_float
from sdpa_graph.frontend.building.builder import NOT_SET, AnyDataType, Builder
from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.nodes.operations import PointwiseMode as Mode

Operand: TypeAlias = GraphTensor | float


class PointwiseMethods(Builder):
    def abs(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.ABS, {"input": input}, compute_data_type, name)

    def ceil(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.CEIL, {"input": input}, compute_data_type, name)

    def floor(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.FLOOR, {"input": input}, compute_data_type, name)

    def neg(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.NEG, {"input": input}, compute_data_type, name)

    def exp(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.EXP, {"input": input}, compute_data_type, name)

    def log(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.LOG, {"input": input}, compute_data_type, name)

    def sqrt(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.SQRT, {"input": input}, compute_data_type, name)

    def rsqrt(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.RSQRT, {"input": input}, compute_data_type, name)

    def reciprocal(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.RECIPROCAL, {"input": input}, compute_data_type, name)

    def sin(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.SIN, {"input": input}, compute_data_type, name)

    def cos(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.COS, {"input": input}, compute_data_type, name)

    def tan(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.TAN, {"input": input}, compute_data_type, name)

    def erf(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.ERF, {"input": input}, compute_data_type, name)

    def identity(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.IDENTITY, {"input": input}, compute_data_type, name)

    def logical_not(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.LOGICAL_NOT, {"input": input}, compute_data_type, name)

    def tanh(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.TANH, {"input": input}, compute_data_type, name)

    def sigmoid(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.SIGMOID, {"input": input}, compute_data_type, name)

    def elu(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.ELU, {"input": input}, compute_data_type, name)

    def gelu(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.GELU, {"input": input}, compute_data_type, name)

    def gelu_approx_tanh(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.GELU_APPROX_TANH, {"input": input}, compute_data_type, name)

    def softplus(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.SOFTPLUS, {"input": input}, compute_data_type, name)

    def add(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.ADD, {"a": a, "b": b}, compute_data_type, name)

    def sub(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.SUB, {"a": a, "b": b}, compute_data_type, name)

    def mul(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.MUL, {"a": a, "b": b}, compute_data_type, name)

    def div(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.DIV, {"a": a, "b": b}, compute_data_type, name)

    def add_square(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        """a + b * b."""
        return self._pointwise(Mode.ADD_SQUARE, {"a": a, "b": b}, compute_data_type, name)

    def logical_and(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.LOGICAL_AND, {"a": a, "b": b}, compute_data_type, name)

    def logical_or(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.LOGICAL_OR, {"a": a, "b": b}, compute_data_type, name)

    def bitwise_and(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.BITWISE_AND, {"a": a, "b": b}, compute_data_type, name)

    def bitwise_or(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.BITWISE_OR, {"a": a, "b": b}, compute_data_type, name)

    def bitwise_xor(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.BITWISE_XOR, {"a": a, "b": b}, compute_data_type, name)

    def bitwise_not(
        self, input: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        return self._pointwise(Mode.BITWISE_NOT, {"input": input}, compute_data_type, name)

    def bitwise_left_shift(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        """0 where the count, `b`, is negative or reaches the width."""
        return self._pointwise(Mode.BITWISE_LEFT_SHIFT, {"a": a, "b": b}, compute_data_type, name)

    def bitwise_right_shift(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        """Keeps the sign, and only that where the count, `b`, is negative or reaches the width."""
        return self._pointwise(Mode.BITWISE_RIGHT_SHIFT, {"a": a, "b": b}, compute_data_type, name)

    def max(
        self,
        input0: Operand,
        input1: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.MAX, {"input0": input0, "input1": input1}, compute_data_type, name
        )

    def min(
        self,
        input0: Operand,
        input1: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.MIN, {"input0": input0, "input1": input1}, compute_data_type, name
        )

    def mod(
        self,
        input0: Operand,
        input1: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        """The remainder with the dividend's sign, as in C."""
        return self._pointwise(
            Mode.MOD, {"input0": input0, "input1": input1}, compute_data_type, name
        )

    def floor_div(
        self, a: Operand, b: Operand, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        """The quotient, rounded down as in Python. An integer over 0 gives 0."""
        return self._pointwise(Mode.FLOOR_DIV, {"a": a, "b": b}, compute_data_type, name)

    def pow(
        self,
        input0: Operand,
        input1: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.POW, {"input0": input0, "input1": input1}, compute_data_type, name
        )

    def cmp_eq(
        self,
        input: Operand,
        comparison: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.CMP_EQ, {"input": input, "comparison": comparison}, compute_data_type, name
        )

    def cmp_neq(
        self,
        input: Operand,
        comparison: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.CMP_NEQ, {"input": input, "comparison": comparison}, compute_data_type, name
        )

    def cmp_gt(
        self,
        input: Operand,
        comparison: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.CMP_GT, {"input": input, "comparison": comparison}, compute_data_type, name
        )

    def cmp_ge(
        self,
        input: Operand,
        comparison: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.CMP_GE, {"input": input, "comparison": comparison}, compute_data_type, name
        )

    def cmp_lt(
        self,
        input: Operand,
        comparison: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.CMP_LT, {"input": input, "comparison": comparison}, compute_data_type, name
        )

    def cmp_le(
        self,
        input: Operand,
        comparison: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.CMP_LE, {"input": input, "comparison": comparison}, compute_data_type, name
        )

    def tanh_backward(
        self,
        loss: Operand,
        input: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.TANH_BACKWARD, {"loss": loss, "input": input}, compute_data_type, name
        )

    def sigmoid_backward(
        self,
        loss: Operand,
        input: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.SIGMOID_BACKWARD, {"loss": loss, "input": input}, compute_data_type, name
        )

    def elu_backward(
        self,
        loss: Operand,
        input: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.ELU_BACKWARD, {"loss": loss, "input": input}, compute_data_type, name
        )

    def gelu_backward(
        self,
        loss: Operand,
        input: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.GELU_BACKWARD, {"loss": loss, "input": input}, compute_data_type, name
        )

    def gelu_approx_tanh_backward(
        self,
        loss: Operand,
        input: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.GELU_APPROX_TANH_BACKWARD, {"loss": loss, "input": input}, compute_data_type, name
        )

    def softplus_backward(
        self,
        loss: Operand,
        input: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.SOFTPLUS_BACKWARD, {"loss": loss, "input": input}, compute_data_type, name
        )

    def binary_select(
        self,
        input0: Operand,
        input1: Operand,
        mask: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        """`input0` where `mask` is nonzero, and `input1` elsewhere."""
        return self._pointwise(
            Mode.BINARY_SELECT,
            {"input0": input0, "input1": input1, "mask": mask},
            compute_data_type,
            name,
        )

    def bias(
        self,
        input: Operand,
        bias: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.ADD, {"input": input, "bias": bias}, compute_data_type, name, "bias"
        )

    def scale(
        self,
        input: Operand,
        scale: Operand,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.MUL, {"input": input, "scale": scale}, compute_data_type, name, "scale"
        )

    def relu(
        self,
        input: Operand,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.RELU,
            {"input": input},
            compute_data_type,
            name,
            negative_slope=negative_slope,
            lower_clip=lower_clip,
            upper_clip=upper_clip,
        )

    def leaky_relu(
        self,
        input: Operand,
        negative_slope: float,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        negative_slope = as_float(negative_slope, "negative_slope")
        return self._pointwise(
            Mode.RELU,
            {"input": input},
            compute_data_type,
            name,
            "leaky_relu",
            negative_slope=negative_slope,
        )

    def swish(
        self,
        input: Operand,
        swish_beta: float | None = None,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.SWISH, {"input": input}, compute_data_type, name, swish_beta=swish_beta
        )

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
        return self._pointwise(
            Mode.RELU_BACKWARD,
            {"loss": loss, "input": input},
            compute_data_type,
            name,
            negative_slope=negative_slope,
            lower_clip=lower_clip,
            upper_clip=upper_clip,
        )

    def leaky_relu_backward(
        self,
        loss: Operand,
        input: Operand,
        negative_slope: float,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        negative_slope = as_float(negative_slope, "negative_slope")
        return self._pointwise(
            Mode.RELU_BACKWARD,
            {"loss": loss, "input": input},
            compute_data_type,
            name,
            "leaky_relu_backward",
            negative_slope=negative_slope,
        )

    def swish_backward(
        self,
        loss: Operand,
        input: Operand,
        swish_beta: float | None = None,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        return self._pointwise(
            Mode.SWISH_BACKWARD,
            {"loss": loss, "input": input},
            compute_data_type,
            name,
            swish_beta=swish_beta,
        )
