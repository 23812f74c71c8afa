"""Compiled kernels on disk, each in one checksummed file under the hash of all that made it."""

import io
import json
import os
import stat
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# What zipfile and json raise for bytes that they cannot make sense of.
_DAMAGE = EOFError, KeyError, TypeError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error


@dataclass(frozen=True)
class Binary:
    key: str
    name: str
    image: bytes
    assembly: str
    hook_source: str
    threads: int
    shared_bytes: int
    # For each tensor map, the piece of a block that one copy instruction moves.
    boxes: list[list[int]]
    tensor_memory_columns: int = 0


def pack(binary: Binary) -> bytes:
    facts = {name: value for name, value in vars(binary).items() if name != "image"}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as entry:
        for name, contents in (("image", binary.image), ("facts.json", json.dumps(facts).encode())):
            entry.writestr(zipfile.ZipInfo(name), contents, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def unpack(packed: bytes) -> Binary | None:
    """None if it is damaged."""
    with suppress(OSError, *_DAMAGE), zipfile.ZipFile(io.BytesIO(packed)) as entry:
        return Binary(image=entry.read("image"), **json.loads(entry.read("facts.json")))
    return None


def read(key: str) -> Binary | None:
    """A damaged entry counts as missing, and is then overwritten."""
    for folder in (_own_folder(), *_spare_folder()):
        with suppress(OSError):
            binary = unpack((folder / f"{key}.zip").read_bytes())
            if binary and binary.key == key:
                return binary
    return None


def write(binary: Binary) -> None:
    own = _own_folder()
    try:
        _write_into(own, binary)
    except OSError as error:
        outcome = "are not being kept"
        for spare in _spare_folder(create=True):
            with suppress(OSError):
                _write_into(spare, binary)
                outcome = f"go to {spare} instead"
        warnings.warn(
            f"{own} cannot be written ({error.strerror}), so compiled kernels {outcome}; "
            "SDPA_GRAPH_CACHE_DIR sets the folder",
            stacklevel=2,
        )


def _write_into(folder: Path, binary: Binary) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Renamed into place whole, so that no reader ever sees part of an entry.
    with tempfile.TemporaryDirectory(prefix="draft-", dir=folder) as drafts:
        draft = Path(drafts) / f"{binary.key}.zip"
        draft.write_bytes(pack(binary))
        draft.replace(folder / draft.name)


def _own_folder() -> Path:
    if chosen := os.environ.get("SDPA_GRAPH_CACHE_DIR"):
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sdpa_graph"
    except RuntimeError:  # a user with no home, as in many containers
        return Path("/.cache/sdpa_graph")


def _spare_folder(create: bool = False) -> Iterator[Path]:
    """The user's folder among the temporary files, unless another user could put code there."""
    with suppress(OSError):
        folder = Path(tempfile.gettempdir()) / f"sdpa_graph-{os.getuid()}"
        if create:
            folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        is_private = status.st_uid == os.getuid() and not status.st_mode & 0o022
        if stat.S_ISDIR(status.st_mode) and is_private:
            yield folder
