"""A description of a GPU, from which a machine without one can plan for it."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass

from sdpa_graph.backends import driver
from sdpa_graph.frontend.arguments import as_int


@dataclass(frozen=True)
class DeviceProperties:
    architecture: str
    processors: int

    def serialize(self) -> str:
        return json.dumps(asdict(self))


def create_device_properties(device: int | str = 0) -> DeviceProperties:
    """Of the GPU with that ordinal, or from the text that `serialize` gave, here or in cuDNN."""
    if isinstance(device, str):
        return _parse(device)
    gpu = driver.find_device(as_int(device, "device"))
    if gpu is None:
        raise RuntimeError(f"there is no GPU {device}: pass properties that were serialized on one")
    return DeviceProperties(gpu.architecture, gpu.processors)


def _parse(text: str) -> DeviceProperties:
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"architecture": str(architecture), "processors": int(processors)}:
                return DeviceProperties(architecture, processors)
            case {"deviceVer": int(version), "multiProcessorCount": int(processors)}:
                return DeviceProperties(f"sm_{version // 100}{version % 100 // 10}", processors)
    raise RuntimeError(
        'device properties are JSON such as {"architecture": "sm_90", "processors": 132}'
    )
