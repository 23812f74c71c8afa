"""Compiled kernels that graphs share in memory, and that travel as text."""

import base64
import json
from collections.abc import Iterable
from contextlib import suppress

from sdpa_graph.backends import store
from sdpa_graph.backends.store import Binary
from sdpa_graph.frontend.arguments import wrong_type

_FORMAT = "sdpa_graph kernels"


class KernelCache:
    """Holds each kernel of the graphs that are given it, and is asked before the store on disk."""

    def __init__(self) -> None:
        self.binaries: dict[str, Binary] = {}

    def serialize(self) -> str:
        return json.dumps({"format": _FORMAT, "kernels": encode(self.binaries.values())})

    def deserialize(self, json_str: str) -> None:
        """The text holds machine code, so it must come from a source that you trust."""
        if not isinstance(json_str, str):
            raise wrong_type("json_str", "the string that serialize() returned", json_str)
        if self.binaries:
            raise RuntimeError("the kernel cache is in use: deserialize into a new one")
        with suppress(ValueError, RecursionError):
            match json.loads(json_str):
                case {"format": name, "kernels": list(kernels)} if name == _FORMAT:
                    self.binaries |= decode(kernels)
                    return
        raise RuntimeError("the text is not what a kernel cache of sdpa_graph serializes to")


def create_kernel_cache() -> KernelCache:
    return KernelCache()


def encode(binaries: Iterable[Binary]) -> list[str]:
    in_order = sorted(binaries, key=lambda binary: binary.key)
    return [base64.b64encode(store.pack(binary)).decode() for binary in in_order]


def decode(kernels: Iterable[object]) -> dict[str, Binary]:
    """As in the store, a kernel that is damaged, or of another release, is compiled again."""
    binaries = {}
    for text in kernels:
        with suppress(ValueError):
            if isinstance(text, str) and (binary := store.unpack(base64.b64decode(text))):
                binaries[binary.key] = binary
    return binaries
