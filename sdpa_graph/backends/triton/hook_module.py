"""Turns emitted source into the object that a skeleton takes as `K`."""

import hashlib
import importlib
import linecache
import weakref
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from sdpa_graph.backends.triton import kernels
from sdpa_graph.nodes import dtypes, op_table
from sdpa_graph.nodes.specs.spec import Skeleton

_MAX_RECENT_MODULES = 32
_alive: weakref.WeakValueDictionary[str, "HookModule"] = weakref.WeakValueDictionary()


class SpecView:
    """A spec as its skeleton sees it. Triton tells constants apart by their text."""

    def __init__(self, name: str, members: Mapping[str, Any]) -> None:
        from triton.language import constexpr

        self._name = name
        for field, member in members.items():
            if isinstance(member, type):
                setattr(self, field, constexpr(SpecView(f"{name}_{field}", vars(member))))
            elif not field.startswith("_"):
                setattr(self, field, member)

    def __repr__(self) -> str:
        return self._name


class HookModule(SpecView):
    """That of a whole kernel. Its text and its `cache_key` both come from the source."""

    def __init__(self, source: str) -> None:
        self.cache_key = hashlib.sha256((skeleton_digest() + source).encode()).hexdigest()
        name = f"hooks_{self.cache_key[:16]}"
        filename = f"<{name}>"
        # Triton reads a function's source back through `inspect`.
        entry = len(source), None, source.splitlines(keepends=True), filename
        linecache.cache[filename] = entry
        weakref.finalize(self, _forget_source, filename, entry)
        # Triton keeps the last function of each qualified name, so all modules go by one name.
        # Each function keeps its module alive, and with that its source.
        namespace: dict[str, Any] = {"__name__": "sdpa_graph_hooks", "_module": self}
        exec(compile(source, filename, "exec"), namespace)
        super().__init__(name, namespace)


def _forget_source(filename: str, entry: object) -> None:
    if linecache.cache.get(filename) is entry:  # the same source may have been loaded again
        del linecache.cache[filename]


@lru_cache(_MAX_RECENT_MODULES)
def load_hooks(source: str) -> HookModule:
    module = _alive[source] = _alive.get(source) or HookModule(source)
    return module


def load_skeleton(skeleton: Skeleton) -> Any:
    module = importlib.import_module(f"{kernels.__name__}.{skeleton.family}.{skeleton.module}")
    return getattr(module, skeleton.function)


@cache
def skeleton_digest() -> str:
    """Of this back end's source, and of the modules whose constants the skeletons read."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    sources += Path(dtypes.__file__), Path(op_table.__file__)
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()
