"""A compiler from attention graphs, in cuDNN frontend's API, to fused Triton kernels."""

# ruff: noqa: N813 (cuDNN frontend spells its classes in lower case)

from sdpa_graph.compat.functions import graph, graph_cache, jit
from sdpa_graph.compat.versions import backend_version, backend_version_string
from sdpa_graph.compat.wrapper import Graph
from sdpa_graph.frontend.device_properties import create_device_properties
from sdpa_graph.frontend.enums import BuildPlanPolicy as build_plan_policy
from sdpa_graph.frontend.enums import HeurMode as heur_mode
from sdpa_graph.frontend.enums import TensorReordering as tensor_reordering
from sdpa_graph.frontend.handles import create_handle, destroy_handle, get_stream, set_stream
from sdpa_graph.frontend.kernel_cache import create_kernel_cache
from sdpa_graph.frontend.pygraph import PyGraph as pygraph
from sdpa_graph.frontend.pygraph import from_json
from sdpa_graph.frontend.tensor import GraphTensor as tensor
from sdpa_graph.nodes.dtypes import DataType as data_type
from sdpa_graph.nodes.enums import AttentionImplementation as attention_implementation
from sdpa_graph.nodes.enums import DiagonalAlignment as diagonal_alignment
from sdpa_graph.nodes.enums import ReductionMode as reduction_mode
from sdpa_graph.nodes.enums import ReshapeMode as reshape_mode
from sdpa_graph.nodes.enums import ScalarType as scalar_type
from sdpa_graph.nodes.errors import (
    GraphFormatError,
    InvalidGraphError,
    LossyDumpWarning,
    Problem,
    Report,
    cudnnGraphNotSupportedError,
)

__version__ = "0.1.0"

__all__ = [
    "Graph",
    "GraphFormatError",
    "InvalidGraphError",
    "LossyDumpWarning",
    "Problem",
    "Report",
    "__version__",
    "attention_implementation",
    "backend_version",
    "backend_version_string",
    "build_plan_policy",
    "create_device_properties",
    "create_handle",
    "create_kernel_cache",
    "cudnnGraphNotSupportedError",
    "data_type",
    "destroy_handle",
    "diagonal_alignment",
    "from_json",
    "get_stream",
    "graph",
    "graph_cache",
    "heur_mode",
    "jit",
    "pygraph",
    "reduction_mode",
    "reshape_mode",
    "scalar_type",
    "set_stream",
    "tensor",
    "tensor_reordering",
]
