"""Chooses the target and the back end from a graph's options and the GPU that is present."""

from dataclasses import dataclass, replace
from enum import Enum

from sdpa_graph.backends import driver
from sdpa_graph.frontend.arguments import as_int, wrong_type
from sdpa_graph.frontend.planning.device_properties import DeviceProperties
from sdpa_graph.nodes.errors import cudnnGraphNotSupportedError
from sdpa_graph.nodes.targets import TARGETS, Target

DEFAULT_TARGET = "sm_90"
KNOWN_TARGETS = ", ".join(TARGETS)


class Backend(Enum):
    TRITON = "triton"
    INTERPRETER = "interpreter"
    REFERENCE = "reference"


@dataclass(frozen=True)
class Targeting:
    """What the caller asked for. None leaves the choice to the machine."""

    requested_target: str | None
    requested_backend: Backend | None
    processors: int | None

    @classmethod
    def from_arguments(
        cls,
        target: str | None = None,
        backend: str = "auto",
        sm_count: int | None = None,
        sm_version: int | None = None,
        device: DeviceProperties | None = None,
    ) -> "Targeting":
        if target not in (None, *TARGETS):
            raise ValueError(f"target must be one of {KNOWN_TARGETS}, not {target!r}")
        if sm_version is not None:
            implied = f"sm_{as_int(sm_version, 'sm_version')}"
            if target not in (None, implied):
                raise ValueError(f"sm_version={sm_version} contradicts target={target!r}")
            if implied not in TARGETS:
                raise cudnnGraphNotSupportedError(
                    f"sm_version={sm_version} is none of the targets {KNOWN_TARGETS}"
                )
            target = implied
        if device is not None:
            if not isinstance(device, DeviceProperties):
                raise wrong_type("device_property", "from create_device_properties()", device)
            if target not in (None, device.architecture):
                raise ValueError(f"device_property is of {device.architecture}, not of {target}")
            target = device.architecture
            sm_count = device.processors if sm_count is None else sm_count
        # cuDNN's own dumps and defaults write -1 for the whole GPU.
        processors = None if sm_count in (None, -1) else as_int(sm_count, "sm_count")
        if processors is not None and processors < 1:
            raise ValueError(f"sm_count must be 1 or more, not {sm_count}")
        backends = ["auto", *(known.value for known in Backend)]
        if backend not in backends:
            raise ValueError(f"backend must be one of {', '.join(backends)}, not {backend!r}")
        return cls(target, None if backend == "auto" else Backend(backend), processors)

    def backend(self) -> Backend:
        if self.requested_backend:
            return self.requested_backend
        return Backend.TRITON if driver.present_device() else Backend.REFERENCE

    def is_for_gpu(self) -> bool:
        """Whether it runs on one here, or leaves the back end open and names a target."""
        is_ahead_of_time = self.requested_backend is None and self.requested_target is not None
        return is_ahead_of_time or self.backend() is Backend.TRITON

    def target_name(self) -> str:
        """May name a GPU that is no target, which `check` then reports."""
        if self.requested_target:
            return self.requested_target
        device = self._gpu()
        return device.architecture if device else DEFAULT_TARGET

    def target(self) -> Target:
        target, device = TARGETS[self.target_name()], self._gpu()
        if device and device.architecture == target.name:
            target = replace(target, processors=device.processors)
        return replace(target, processors=self.processors or target.processors)

    def _gpu(self) -> driver.Device | None:
        """Asking starts CUDA, which a child that is forked later then cannot use."""
        needs_none = self.requested_backend in (Backend.INTERPRETER, Backend.REFERENCE)
        return None if needs_none else driver.present_device()


def current_gpu(target: Target) -> int:
    """The ordinal of the current GPU, which must be of the kind that was planned for."""
    device = driver.present_device()
    if device is None:
        raise RuntimeError(
            'backend="triton" found no GPU: use "interpreter" or "reference" to run on the CPU, '
            "or compile() to compile without running"
        )
    if device.architecture != target.name:
        raise cudnnGraphNotSupportedError(
            f"the graph's target is {target.name}, but GPU {device.ordinal} is "
            f"{device.architecture}: leave target and sm_version unset to run here, "
            "or call compile() to compile without running"
        )
    return device.ordinal
