"""Finds each stage's kernel in the store, or has it compiled. Only compiling imports Triton."""

import hashlib
import os
from collections.abc import MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

from sdpa_graph.backends import KernelCompileError, SharedMemoryError, store
from sdpa_graph.backends.store import Binary
from sdpa_graph.backends.triton import language_lock
from sdpa_graph.backends.triton.emit import HookSource, emit
from sdpa_graph.backends.triton.hook_module import SpecView, skeleton_digest
from sdpa_graph.backends.triton.request import Request, request_for
from sdpa_graph.backends.triton.settings import toolchain_settings, triton_origin
from sdpa_graph.nodes.plan import Plan, Stage
from sdpa_graph.nodes.targets import Target

# Where sm_100 keeps its accumulators.
_TENSOR_MEMORY_COLUMNS = 512


def compile_plan(
    plan: Plan, known: MutableMapping[str, Binary] | None = None
) -> tuple[Binary, ...]:
    """`known` holds kernels by key. It is asked before the store, and is added to."""
    sources = [emit(stage) for stage in plan.stages]
    return compile_sources(plan, sources, {} if known is None else known)


def is_stored(plan: Plan) -> bool:
    """Whether `compile_plan` would find every kernel in the store."""
    requests = (request_for(x, emit(x), plan.target) for x in plan.stages)
    return all(store.read(_key(request, _compiler())) for request in requests)


def compile_sources(
    plan: Plan, sources: Sequence[HookSource], known: MutableMapping[str, Binary]
) -> tuple[Binary, ...]:
    """`compile_plan`, for a caller that has emitted the stages' hooks itself."""
    requests = map(partial(request_for, target=plan.target), plan.stages, sources)
    keys, found, missing = [], {}, {}
    compiler = _compiler()
    for stage, request in zip(plan.stages, requests, strict=True):
        keys.append(key := _key(request, compiler))
        if binary := known.get(key) or store.read(key):
            found[key] = binary
        else:
            missing[key] = stage, request
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        # Kernels take turns in Triton's front end, so the one with the most to do goes first.
        order = sorted(missing, key=lambda key: -missing[key][0].flop)
        for binary in pool.map(lambda key: _compile(key, *missing[key]), order):
            found[binary.key] = binary
    known.update(found)
    for stage, key in zip(plan.stages, keys, strict=True):
        _check_fit(stage, found[key], plan.target)
    return tuple(found[key] for key in keys)


def _compiler() -> object:
    """All that a kernel depends on besides its request."""
    return skeleton_digest(), _triton_digest(), toolchain_settings()


def _key(request: Request, compiler: object) -> str:
    return hashlib.sha256(repr((request, compiler)).encode()).hexdigest()


@cache
def _triton_digest() -> str:
    """Of the file that holds Triton's version, which is far quicker to read than to import."""
    return hashlib.sha256(triton_origin().read_bytes()).hexdigest()


def _compile(key: str, stage: Stage, request: Request) -> Binary:
    from sdpa_graph.backends.triton import isolation, toolchain

    try:
        with language_lock.compiling():
            binary = isolation.build(key, request)
    except Exception as error:
        _raise_if_misread(stage, error)
        raise KernelCompileError(
            f"Triton {toolchain.VERSION} could not compile the {stage.skeleton.family} "
            f"stage {stage.name} for {request.target}: {error}"
        ) from error
    store.write(binary)
    return binary


def _raise_if_misread(stage: Stage, error: BaseException | None) -> None:
    """Asking for what the spec lacks is a fault in the skeleton, which no fallback may hide."""
    while error is not None:
        if isinstance(error, AttributeError) and isinstance(error.obj, SpecView):
            raise TypeError(
                f"{stage.skeleton.function} reads {error.name!r}, "
                f"which {type(stage.spec).__name__} does not have"
            ) from error
        error = error.__context__


def _check_fit(stage: Stage, binary: Binary, target: Target) -> None:
    if binary.shared_bytes > target.shared_memory:
        raise SharedMemoryError(
            f"the {stage.skeleton.family} stage {stage.name} needs {binary.shared_bytes} bytes "
            f"of shared memory, and {target.name} has {target.shared_memory}"
        )
    if binary.tensor_memory_columns > _TENSOR_MEMORY_COLUMNS:
        raise SharedMemoryError(
            f"stage {stage.name} needs {binary.tensor_memory_columns} columns of tensor memory, "
            f"and {target.name} has {_TENSOR_MEMORY_COLUMNS}"
        )
