"""Writes a file whole or not at all."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def write_whole(path: Path, contents: bytes) -> None:
    """A reader sees the old contents or the new, even if the disk fills or the process dies.

    Symbolic links are followed, and permissions are kept. A stream is simply written to.
    """
    with _naming(path):
        if (descriptor := _descriptor_behind(path)) is not None:
            # Opening it by name would cut short the file that a shell has put there.
            with os.fdopen(os.dup(descriptor), "wb") as stream:
                stream.write(contents)
        elif is_stream(path):
            path.write_bytes(contents)
        else:
            target = Path(os.path.realpath(path))
            with _draft_of(target) as (draft, descriptor):
                draft.write_bytes(contents)
                _inherit(descriptor, target)
                os.fsync(descriptor)
                draft.replace(target)


def check_writable(path: Path) -> None:
    """Raises the OSError that can be foreseen, and changes nothing."""
    with _naming(path):
        if _descriptor_behind(path) is not None:
            return
        if is_stream(path):  # opening a pipe and closing it would end its reader's input
            _check_access(path)
        else:
            with _draft_of(Path(os.path.realpath(path))):
                pass


def is_stream(path: Path) -> bool:
    """Whether it cannot be replaced, as a pipe, a device or `/dev/stdout` cannot."""
    try:
        return not stat.S_ISREG(path.stat().st_mode) or _descriptor_behind(path) is not None
    except FileNotFoundError:
        return False


def _descriptor_behind(path: Path) -> int | None:
    """Of this process, if the path leads through `/dev/fd`."""
    while path.is_symlink() and path.exists():
        if os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        path = path.parent / path.readlink()
    return None


def _check_access(path: Path) -> None:
    if path.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


@contextmanager
def _draft_of(target: Path) -> Iterator[tuple[Path, int]]:
    """An empty file beside the target. It is removed unless it has been renamed."""
    if is_replacing := target.exists():
        _check_access(target)  # a rename would not ask
    draft = target.with_name(f".draft-{secrets.token_hex(8)}")
    mode = 0o600 if is_replacing else 0o666  # the old contents may be private
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        yield draft, descriptor
    finally:
        draft.unlink(missing_ok=True)
        os.close(descriptor)


def _inherit(descriptor: int, target: Path) -> None:
    """The owner, group and mode, as far as this user and this file system allow."""
    try:
        old = target.stat()
    except FileNotFoundError:
        return
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """An error would otherwise name the draft, or no file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
