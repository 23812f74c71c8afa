"""`graph`, `jit` and `graph_cache`, for functions that make a graph once and return it."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeAlias, TypeVar

from sdpa_graph.frontend.arguments import AnyDataType, as_int, as_member, wrong_type
from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.enums import HeurMode
from sdpa_graph.frontend.pygraph import PyGraph
from sdpa_graph.nodes.dtypes import DataType

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

Declared: TypeAlias = tuple[PyGraph, Iterable[GraphTensor]]
Built: TypeAlias = tuple[PyGraph, list[int]]


@contextmanager
def graph(
    handle: int | None,
    name: str = "cudnn_graph",
    io_data_type: AnyDataType = DataType.HALF,
    intermediate_data_type: AnyDataType = DataType.FLOAT,
    compute_data_type: AnyDataType = DataType.FLOAT,
) -> Iterator[tuple[PyGraph, list[GraphTensor]]]:
    """Gives a new graph, and an empty list to collect tensors in. It builds nothing."""
    yield PyGraph(name, io_data_type, intermediate_data_type, compute_data_type, handle), []


def jit(
    heur_modes: HeurMode | Iterable[HeurMode] = HeurMode.A,
) -> Callable[[Callable[Arguments, Declared]], Callable[Arguments, Built]]:
    """Makes a function that returns (graph, tensors) return (built graph, their uids)."""
    listed = heur_modes if isinstance(heur_modes, Iterable) else [heur_modes]
    modes = [as_member(mode, HeurMode, "heur_modes") for mode in listed]

    def decorate(declare: Callable[Arguments, Declared]) -> Callable[Arguments, Built]:
        @wraps(declare)
        def build(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Built:
            declared, tensors = declare(*args, **kwargs)
            if not declared.get_execution_plan_count():
                declared.build(modes)
            return declared, [tensor.get_uid() for tensor in tensors]

        return build

    return decorate


def graph_cache(
    key_fn: Callable[..., Hashable], maxsize: int = 256
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Keeps a function's results under `key_fn` of its arguments. The oldest entry goes first."""
    if not callable(key_fn):
        raise wrong_type("key_fn", "a function", key_fn)
    if as_int(maxsize, "maxsize") < 0:
        raise ValueError(f"maxsize must be 0 or more, not {maxsize}")

    def decorate(make: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        results: dict[Hashable, Result] = {}
        lock = threading.Lock()

        @wraps(make)
        def cached(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            key = key_fn(*args, **kwargs)
            with lock:
                if key in results:
                    return results[key]
            made = make(*args, **kwargs)  # unlocked, as it may compile for seconds
            with lock:
                kept = results.setdefault(key, made)
                if len(results) > maxsize:
                    del results[next(iter(results))]
            return kept

        return cached

    return decorate
