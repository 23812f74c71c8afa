"""A compiler from attention graphs, in cuDNN frontend's API, to fused Triton kernels."""

# ruff: noqa: N813 (cuDNN frontend spells its classes in lower case)

import importlib
from typing import TYPE_CHECKING

from sdpa_graph.compat.functions import graph, graph_cache, jit
from sdpa_graph.compat.versions import backend_version, backend_version_string
from sdpa_graph.compat.wrapper import Graph
from sdpa_graph.frontend.building.tensor import GraphTensor as tensor
from sdpa_graph.frontend.enums import BuildPlanPolicy as build_plan_policy
from sdpa_graph.frontend.enums import HeurMode as heur_mode
from sdpa_graph.frontend.launching.handles import (
    create_handle,
    destroy_handle,
    get_stream,
    set_stream,
)
from sdpa_graph.frontend.planning.device_properties import create_device_properties
from sdpa_graph.frontend.planning.kernel_cache import create_kernel_cache
from sdpa_graph.frontend.pygraph import PyGraph as pygraph
from sdpa_graph.frontend.pygraph import from_json
from sdpa_graph.nodes.dtypes import DataType as data_type
from sdpa_graph.nodes.enums import AttentionImplementation as attention_implementation
from sdpa_graph.nodes.enums import DiagonalAlignment as diagonal_alignment
from sdpa_graph.nodes.enums import ReductionMode as reduction_mode
from sdpa_graph.nodes.enums import ReshapeMode as reshape_mode
from sdpa_graph.nodes.enums import ScalarType as scalar_type
from sdpa_graph.nodes.enums import TensorReordering as tensor_reordering
from sdpa_graph.nodes.errors import (
    GraphFormatError,
    InvalidGraphError,
    LossyDumpWarning,
    Problem,
    Report,
    cudnnGraphNotSupportedError,
)

if TYPE_CHECKING:
    from sdpa_graph.pytorch.distributed import ContextParallel
    from sdpa_graph.pytorch.fp8 import Fp8Attention
    from sdpa_graph.pytorch.function import attention
    from sdpa_graph.pytorch.huggingface import register_transformers
    from sdpa_graph.pytorch.merge.ops import merge_attention
    from sdpa_graph.pytorch.runtime.recording import record

__version__ = "0.2.0.dev0"

__all__ = [
    "ContextParallel",
    "Fp8Attention",
    "Graph",
    "GraphFormatError",
    "InvalidGraphError",
    "LossyDumpWarning",
    "Problem",
    "Report",
    "__version__",
    "attention",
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
    "merge_attention",
    "pygraph",
    "record",
    "reduction_mode",
    "register_transformers",
    "reshape_mode",
    "scalar_type",
    "set_stream",
    "tensor",
    "tensor_reordering",
]

# These import torch, so each is loaded from its module of `pytorch` when it is first used.
_WITH_TORCH = {
    "ContextParallel": "distributed",
    "Fp8Attention": "fp8",
    "attention": "function",
    "merge_attention": "merge.ops",
    "record": "runtime.recording",
    "register_transformers": "huggingface",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *_WITH_TORCH})


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _WITH_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.pytorch.{_WITH_TORCH[name]}")
        globals()[name] = getattr(module, name)
        return globals()[name]
