"""Compiles a plan's stages for its target. No GPU is needed."""

import hashlib
import os
import threading
from collections import namedtuple
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget

from sdpa_graph.backends import KernelCompileError, SharedMemoryError, store
from sdpa_graph.backends.store import Binary
from sdpa_graph.backends.triton import language_lock
from sdpa_graph.backends.triton.emit import HookSource, emit
from sdpa_graph.backends.triton.hook_module import load_hooks, load_skeleton, skeleton_digest
from sdpa_graph.nodes.plan import Plan, Stage, TensorMap
from sdpa_graph.nodes.targets import Target

# Triton's front end imports Gluon's circular modules and calls `ast.parse`. Neither is thread-safe.
_front_end = threading.Lock()
# Where sm_100 keeps its accumulators.
_TENSOR_MEMORY_COLUMNS = 512


def compile_plan(plan: Plan, known: dict[str, Binary] | None = None) -> tuple[Binary, ...]:
    """`known` holds kernels by key. It is asked before the store, and is added to."""
    compile_stage = partial(
        _compile_stage, target=plan.target, known={} if known is None else known
    )
    # On this thread, since it may add to a tape of sizes.
    sources = [emit(stage, plan.target) for stage in plan.stages]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return tuple(pool.map(compile_stage, plan.stages, sources))


def named_tuple(items: Mapping[str, Any]) -> tuple[Any, ...]:
    """Triton hands its field names on to the kernel."""
    fields: Any = list(items)
    return namedtuple("Fields", fields)(*items.values())


def _compile_stage(
    stage: Stage, source: HookSource, target: Target, known: dict[str, Binary]
) -> Binary:
    # The signature is explicit, or Triton would specialise the kernel on the integers' values.
    signature: dict[str, Any] = {
        "args": tuple(argument.type for argument in source.arguments),
        "sizes": named_tuple(dict.fromkeys(stage.sizes, "i32")),
    }
    if stage.tensor_maps:
        types = {name: _tensor_map_type(each) for name, each in stage.tensor_maps.items()}
        signature["maps"] = named_tuple(types)
    attributes = {
        (0, position): [["tt.divisibility", argument.multiple_of]]
        for position, argument in enumerate(source.arguments)
        if argument.multiple_of > 1
    }
    # Contraction is off: an FMA where the graph has none can turn a huge score into a NaN.
    options = {
        "num_warps": stage.warps,
        "num_stages": stage.pipeline_depth,
        "enable_fp_fusion": False,
    }

    request = stage.skeleton, source.text, signature, attributes, options, target.name
    key = hashlib.sha256(
        repr((request, skeleton_digest(), triton.__version__)).encode()
    ).hexdigest()
    binary = known.get(key) or store.read(key)
    if binary is None:
        try:
            with language_lock.compiling():
                binary = _compile(key, stage, target, source, signature, attributes, options)
        except Exception as error:
            raise KernelCompileError(
                f"Triton {triton.__version__} could not compile the {stage.skeleton.family} "
                f"stage {stage.name} for {target.name}: {error}"
            ) from error
        store.write(binary)
    known[key] = binary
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
    return binary


def _tensor_map_type(tensor_map: TensorMap) -> str:
    dtype, block = tensor_map.buffer.dtype, list(tensor_map.block)
    layout = f"NVMMASharedLayout({tensor_map.swizzle_bytes}, {8 * dtype.itemsize}, {len(block)})"
    return f"tensordesc<{dtype.triton_name}{block},{layout}>"


def _compile(
    key: str,
    stage: Stage,
    target: Target,
    source: HookSource,
    signature: dict[str, Any],
    attributes: Mapping[tuple[int, int], Any],
    options: dict[str, int],
) -> Binary:
    if target.is_nvidia:
        gpu = GPUTarget("cuda", int(target.name.removeprefix("sm_")), 32)
    else:
        gpu = GPUTarget("hip", target.name, 64)
    source_type = triton.compiler.ASTSource
    with _front_end:
        if stage.skeleton.family == "hopper":
            # Imported late, so that the portable kernels survive a Gluon that has changed.
            from sdpa_graph.backends.triton.kernels.hopper.compat import GluonASTSource

            source_type = GluonASTSource
        skeleton, hooks = load_skeleton(stage.skeleton), {"K": load_hooks(source.text)}
    request = source_type(skeleton, signature | {"K": "constexpr"}, hooks, attributes)
    forms, facts = _run_passes(request, gpu, options)
    if facts.get("global_scratch_size") or facts.get("profile_scratch_size"):
        raise ValueError("it needs scratch memory from Triton's own launcher")
    assembly, image = ("ptx", "cubin") if target.is_nvidia else ("amdgcn", "hsaco")
    return Binary(
        key=key,
        name=facts["name"],
        image=forms[image],
        assembly=forms[assembly],
        hook_source=source.text,
        threads=facts["num_warps"] * gpu.warp_size,
        shared_bytes=facts["shared"],
        boxes=[list(each["block_size"]) for each in facts.get("tensordesc_meta") or ()],
        tensor_memory_columns=facts.get("tmem_size") or 0,
    )


def _run_passes(
    request: Any, gpu: GPUTarget, settings: dict[str, int]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The kernel in each form that it goes through, and what the passes found out about it.

    `triton.compile` would also go through Triton's cache, which must be writable and is trusted.
    """
    backend, context = triton.compiler.make_backend(gpu), ir.context()
    options = backend.parse_options(settings)
    ir.load_dialects(context)
    backend.load_dialects(context)
    with _front_end:
        helpers = backend.get_codegen_implementation(options), backend.get_module_map()
        form = request.make_ir(gpu, options, *helpers, context)
    passes: dict[str, Any] = {}
    backend.add_stages(passes, options, request.language)
    forms, facts = {}, {"target": gpu, **vars(options)}
    for name, run in passes.items():
        form = run(form, facts)
        if isinstance(form, str | bytes):  # a module must not outlive its context
            forms[name] = form
    return forms, facts
