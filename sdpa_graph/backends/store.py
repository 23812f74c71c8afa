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

from sdpa_graph.whole_files import write_whole

FOLDER_VARIABLE = "SDPA_GRAPH_CACHE_DIR"

_MAX_ENTRIES = 8192
# What zipfile and json raise for bytes that they cannot make sense of.
_DAMAGE = EOFError, KeyError, TypeError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error


class UnwritableStoreWarning(UserWarning):
    """Compiled kernels cannot go into the store's folder."""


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
            f"{FOLDER_VARIABLE} sets the folder",
            UnwritableStoreWarning,
            stacklevel=2,
        )


def _write_into(folder: Path, binary: Binary) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / f"{binary.key}.zip", pack(binary))
    # A folder that the user chose may hold kernels that were compiled ahead of time.
    if folder != _chosen_folder():
        _prune(folder)


def _prune(folder: Path) -> None:
    """A full folder loses the older half of its entries."""
    entries = [*folder.glob("*.zip")]
    if len(entries) > _MAX_ENTRIES:
        with suppress(OSError):  # another process may be at the same work
            entries.sort(key=lambda entry: entry.stat().st_mtime_ns)
            for entry in entries[: -_MAX_ENTRIES // 2]:
                entry.unlink(missing_ok=True)


def _chosen_folder() -> Path | None:
    chosen = os.environ.get(FOLDER_VARIABLE)
    return Path(chosen) if chosen else None


def _own_folder() -> Path:
    if chosen := _chosen_folder():
        return chosen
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
