"""Declares a case through cuDNN frontend's API, which `cudnn` and `sdpa_graph` both offer."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from math import prod
from types import ModuleType
from typing import Any

import sdpa_graph
from sdpa_graph.bench.cases import Case

_MAX_COMPILERS = 8


def declare(api: ModuleType, case: Case, **graph_options: object) -> tuple[Any, dict[str, Any]]:
    """The graph of one attention node, and its tensors by port."""
    graph = api.pygraph(
        io_data_type=getattr(api.data_type, case.kind.dtype.name),
        intermediate_data_type=api.data_type.FLOAT,
        compute_data_type=api.data_type.FLOAT,
        **graph_options,
    )

    def layout(port: str) -> tuple[list[int], list[int], Any]:
        dims = list(case.shape.dims(port))
        strides = [prod(dims[axis + 1 :]) for axis in range(len(dims))]
        return dims, strides, getattr(api.data_type, case.dtype(port).name)

    tensors = {port: graph.tensor(*layout(port)) for port in case.kind.inputs}
    outputs = getattr(graph, case.kind.method)(
        **tensors,
        attn_scale=case.shape.attn_scale,
        use_causal_mask=case.shape.causal,
        **({} if case.kind.is_backward else {"generate_stats": True}),
    )
    for port, output in zip(case.kind.outputs, outputs, strict=True):
        dims, strides, dtype = layout(port)
        output.set_output(True).set_dim(dims).set_stride(strides).set_data_type(dtype)
        tensors[port] = output
    return graph, tensors


def _compile(case: Case) -> None:
    graph, _ = declare(sdpa_graph, case)
    graph.compile()


@contextmanager
def compiling_in_background(cases: Sequence[Case]) -> Iterator[None]:
    """Fills the kernel store from other processes, and waits for them on exit.

    Their errors are dropped, because building the same graph afterwards meets and reports them.
    """
    workers = min(len(cases), os.cpu_count() or 1, _MAX_COMPILERS)
    # A forked process cannot use the GPU driver that its parent has started.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for case in cases:
            pool.submit(_compile, case)
        yield
