"""Takes one kernel through Triton's passes. No GPU is needed, and threads may do so at once."""

import threading
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget

from sdpa_graph.backends.store import Binary
from sdpa_graph.backends.triton.hook_module import load_hooks, load_skeleton
from sdpa_graph.backends.triton.ptx import with_prologue, with_safe_fp8_pairs
from sdpa_graph.backends.triton.request import Request
from sdpa_graph.nodes.specs.spec import Language
from sdpa_graph.nodes.targets import TARGETS

VERSION: str = triton.__version__

# Triton's front end imports Gluon's circular modules and calls `ast.parse`. Neither is thread-safe.
_front_end = threading.Lock()


class Translation(NamedTuple):
    """A kernel in Triton's first form, with what is to take it further."""

    module: Any
    context: Any  # which the module must not outlive
    language: Any
    backend: Any
    options: Any
    assembler: Any


def build(key: str, request: Request) -> Binary:
    gpu = _gpu(request)
    assembly, image = ("ptx", "cubin") if gpu.backend == "cuda" else ("amdgcn", "hsaco")
    forms, facts = _run_passes(request, gpu)
    if facts.get("global_scratch_size") or facts.get("profile_scratch_size"):
        raise ValueError("it needs scratch memory from Triton's own launcher")
    return Binary(
        key=key,
        name=facts["name"],
        image=forms[image],
        assembly=forms[assembly],
        hook_source=request.hook_source,
        threads=facts["num_warps"] * gpu.warp_size,
        shared_bytes=facts["shared"],
        boxes=[list(each["block_size"]) for each in facts.get("tensordesc_meta") or ()],
        tensor_memory_columns=facts.get("tmem_size") or 0,
    )


def _gpu(request: Request) -> GPUTarget:
    if TARGETS[request.target].is_nvidia:
        return GPUTarget("cuda", int(request.target.removeprefix("sm_")), 32)
    return GPUTarget("hip", request.target, 64)


def translate(request: Request) -> Translation:
    """Runs Triton's front end, which reads the skeleton and its spec."""
    gpu = _gpu(request)
    with _front_end:
        backend, context = triton.compiler.make_backend(gpu), ir.context()
        assembler, tuning = _as_tuned(gpu)
        options = backend.parse_options(request.options | tuning)
        ir.load_dialects(context)
        backend.load_dialects(context)
        source = _source(request)
        helpers = backend.get_codegen_implementation(options), backend.get_module_map()
        module = source.make_ir(gpu, options, *helpers, context)
    return Translation(module, context, source.language, backend, options, assembler)


def _run_passes(request: Request, gpu: GPUTarget) -> tuple[dict[str, Any], dict[str, Any]]:
    """The kernel in each form that it goes through, and what the passes found out about it.

    `triton.compile` would also go through Triton's cache, which must be writable and is trusted.
    """
    form, _context, language, backend, options, assembler = translate(request)
    passes: dict[str, Any] = {}
    backend.add_stages(passes, options, language)
    if assembler:
        passes["cubin"] = lambda ptx, facts: assembler.make_cubin(ptx, facts, options, gpu.arch)
    forms, facts = {}, {"target": gpu, **vars(options)}
    for name, run in passes.items():
        form = run(form, facts)
        if name == "ptx":
            form = with_prologue(with_safe_fp8_pairs(form), request.prologue)
        if isinstance(form, str | bytes):  # a module must not outlive its context
            forms[name] = form
    return forms, facts


def _as_tuned(gpu: GPUTarget) -> tuple[Any, dict[str, int]]:
    """For sm_90: the back end that is to assemble, and options. Before Triton 3.9 they do nothing.

    That release takes ptxas 13.4 and orders instructions anew. Both spill tiles, and the first also
    serialises wgmma. Its back end for older GPUs still has CUDA 12's ptxas.
    """
    if gpu.arch != 90:
        return None, {}
    from triton.backends.nvidia.compiler import get_ptxas, ptx_get_version

    older = GPUTarget("cuda", 80, 32)
    ptx_version = ptx_get_version(get_ptxas(older.arch).version)
    return triton.compiler.make_backend(older), {"ptx_version": ptx_version, "sched4reg": True}


def _source(request: Request) -> Any:
    source_type = triton.compiler.ASTSource
    if request.skeleton.language is Language.GLUON:
        # Imported late, so that the portable kernels survive a Gluon that has changed.
        from sdpa_graph.backends.triton.kernels.gluon.compat import GluonASTSource

        source_type = GluonASTSource
    skeleton, hooks = load_skeleton(request.skeleton), {"K": load_hooks(request.hook_source)}
    return source_type(skeleton, request.signature | {"K": "constexpr"}, hooks, request.attributes)
