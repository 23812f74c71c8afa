"""Turns emitted source into the object that a skeleton takes as `K`."""

import hashlib
import importlib
import linecache
from functools import cache
from pathlib import Path
from typing import Any

from sdpa_graph.backends.triton import kernels
from sdpa_graph.nodes.plan import Skeleton


class HookModule:
    """Triton tells constants apart by their text and `cache_key`, so both come from the source."""

    def __init__(self, source: str) -> None:
        self.cache_key = hashlib.sha256((skeleton_digest() + source).encode()).hexdigest()
        name = f"hooks_{self.cache_key[:16]}"
        filename = f"<{name}>"
        # Triton reads a function's source back through `inspect`.
        linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
        namespace: dict[str, Any] = {"__name__": name}
        exec(compile(source, filename, "exec"), namespace)
        vars(self).update({key: value for key, value in namespace.items() if key[0] != "_"})
        self._name = name

    def __repr__(self) -> str:
        return self._name


load_hooks = cache(HookModule)


def load_skeleton(skeleton: Skeleton) -> Any:
    module = importlib.import_module(f"{kernels.__name__}.{skeleton.family}.{skeleton.module}")
    return getattr(module, skeleton.function)


@cache
def skeleton_digest() -> str:
    sources = sorted(Path(kernels.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()
