"""Compiled kernels on disk, each in one checksummed file under the hash of all that made it."""

import json
import os
import tempfile
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Binary:
    name: str
    image: bytes
    assembly: str
    hook_source: str
    threads: int
    shared_bytes: int
    # For each tensor map, the piece of a block that one copy instruction moves.
    boxes: list[list[int]]


def _path(key: str) -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = os.environ.get("SDPA_GRAPH_CACHE_DIR") or Path(cache_home) / "sdpa_graph"
    return Path(folder) / f"{key}.zip"


def read(key: str) -> Binary | None:
    """A damaged entry counts as missing, and is then overwritten."""
    try:
        with zipfile.ZipFile(_path(key)) as entry:
            return Binary(image=entry.read("image"), **json.loads(entry.read("facts.json")))
    except (OSError, EOFError, KeyError, TypeError, ValueError, RuntimeError, zipfile.BadZipFile):
        return None


def write(key: str, binary: Binary) -> None:
    path = _path(key)
    facts = {name: value for name, value in vars(binary).items() if name != "image"}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place whole, so that no reader ever sees part of an entry.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            with zipfile.ZipFile(draft, "w") as entry:
                entry.writestr("image", binary.image)
                entry.writestr("facts.json", json.dumps(facts))
            draft.replace(path)
    except OSError as error:
        warnings.warn(
            f"compiled kernels are not being kept in {path.parent} ({error.strerror}); "
            "set SDPA_GRAPH_CACHE_DIR to a folder that can be written",
            stacklevel=2,
        )
