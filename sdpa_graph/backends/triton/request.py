"""All that the compiler is told about a stage, and so all that tells two kernels apart."""

from dataclasses import dataclass
from typing import Any

from sdpa_graph.backends.triton.emit import HookSource
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.specs.feeds import TensorMap
from sdpa_graph.nodes.specs.spec import Skeleton
from sdpa_graph.nodes.targets import Target

# The launcher starts a kernel before the one ahead of it has drained, so every thread waits for
# that one before it touches global memory.
_AWAIT_EARLIER_KERNELS = "griddepcontrol.wait;"
_RELEASE_NEXT_KERNEL = "griddepcontrol.launch_dependents;"


@dataclass(frozen=True)
class Request:
    skeleton: Skeleton
    hook_source: str
    signature: dict[str, Any]
    attributes: dict[tuple[int, int], Any]
    options: dict[str, int]
    prologue: str  # in PTX
    target: str


def request_for(stage: Stage, source: HookSource, target: Target) -> Request:
    # The signature is explicit, or Triton would specialise the kernel on the integers' values.
    signature = {"args": tuple(argument.type for argument in source.arguments)}
    if stage.tensor_maps:
        signature["maps"] = tuple(map(_tensor_map_type, stage.tensor_maps.values()))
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
    if stage.registers is not None:
        options["maxnreg"] = stage.registers
    prologue = _prologue(stage) if target.overlaps_launches else ""
    return Request(
        stage.skeleton, source.text, signature, attributes, options, prologue, target.name
    )


def _prologue(stage: Stage) -> str:
    if stage.skeleton.awaits_by_itself:
        return ""
    return " ".join([_AWAIT_EARLIER_KERNELS] + [_RELEASE_NEXT_KERNEL] * stage.releases_next)


def _tensor_map_type(tensor_map: TensorMap) -> str:
    dtype, block = tensor_map.buffer.dtype, list(tensor_map.box)
    layout = f"NVMMASharedLayout({tensor_map.swizzle_bytes}, {8 * dtype.itemsize}, {len(block)})"
    return f"tensordesc<{dtype.triton_name}{block},{layout}>"
