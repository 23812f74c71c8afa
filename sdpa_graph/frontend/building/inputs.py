"""Declares an input after a number, or after an array that the caller has."""

import math
import numbers
import sys
from dataclasses import replace
from typing import Any

from sdpa_graph.backends.devices import CPU
from sdpa_graph.backends.dlpack import read_dlpack
from sdpa_graph.frontend.arguments import as_data_type, as_float, as_int, wrong_type
from sdpa_graph.frontend.building.tensor import GraphTensor, inferred_declaration
from sdpa_graph.nodes.dtypes import FP4, DataType
from sdpa_graph.nodes.enums import ScalarType
from sdpa_graph.nodes.errors import cudnnGraphNotSupportedError
from sdpa_graph.nodes.primitives import with_size
from sdpa_graph.nodes.sizes import Size
from sdpa_graph.nodes.tensor import Shape, Tensor
from sdpa_graph.passes.validate.tensors import SCALAR_TYPES


def scalar_declaration(
    value: float, scalar_type: ScalarType = ScalarType.COMPILE_TIME_CONST, name: str = ""
) -> Tensor:
    if isinstance(value, numbers.Integral | Size):
        value = as_int(value + 0, "value")  # a bool counts as 0 or 1
        data_type = DataType.INT32 if -(2**31) <= value < 2**31 else DataType.INT64
    else:
        value, data_type = as_float(value, "value"), DataType.FLOAT
    return Tensor(
        name, (1,), (1,), data_type, is_pass_by_value=True, value=value, scalar_type=scalar_type
    )


def declaration_like(template: Any, name: str, is_virtual: bool) -> Tensor:
    if isinstance(template, GraphTensor):
        model = inferred_declaration(template)
        dim, stride, data_type = model.dim, model.stride, model.data_type
        by_value, reordering = model.is_pass_by_value, model.reordering_type
    else:
        dim, stride, data_type, on_host = _describe_array(template)
        dim, stride, reordering = dim or (1,), stride or (1,), Tensor.reordering_type
        if data_type is FP4:
            dim, stride = _unpaired(dim, stride)
        by_value = on_host and math.prod(dim) == 1 and data_type in SCALAR_TYPES
    layout = Tensor(name, dim, stride, data_type, reordering_type=reordering)
    return replace(layout, is_virtual=is_virtual, is_pass_by_value=by_value)


def _unpaired(dim: Shape, stride: Shape) -> tuple[Shape, Shape]:
    """In FP4 elements, for an array whose pairs lie along its last contiguous axis."""
    if 1 not in stride:
        raise cudnnGraphNotSupportedError(f"the FP4 template has strides {stride}, and none is 1")
    axis = max(n for n, step in enumerate(stride) if step == 1)
    steps = tuple(1 if n == axis else 2 * step for n, step in enumerate(stride))
    return with_size(dim, axis, 2 * dim[axis]), steps


def _describe_array(template: Any) -> tuple[Shape, Shape, DataType, bool]:
    """Its dim, stride and type, and whether it is on the host."""
    torch = sys.modules.get("torch")
    if torch and isinstance(template, torch.Tensor):
        data_type = as_data_type(template.dtype, "the template's dtype")
        return tuple(template.shape), template.stride(), data_type, template.is_cpu
    if not hasattr(template, "__dlpack__"):
        raise wrong_type("template", "a torch tensor, a DLPack array or a graph's tensor", template)
    array = read_dlpack(template)
    if array.data_type is None:
        raise cudnnGraphNotSupportedError("the template's element type has no data_type")
    return array.dim, array.stride, array.data_type, array.device == CPU
