"""A file is replaced whole or not at all, and what cannot be replaced is written to."""

import ast
import os
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest

from sdpa_graph.whole_files import check_writable, write_whole

ROOT = Path(__file__).parents[1]


@contextmanager
def room_for(size):
    """As on a disk that fills up."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def old(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


@pytest.mark.parametrize("name", ["file", "new"])
def test_a_write_that_fails_changes_nothing(old, name):
    with pytest.raises(OSError, match=f"too large: .*/{name}'"), room_for(10):
        write_whole(old.with_name(name), bytes(100))
    assert [(path, path.read_bytes()) for path in old.parent.iterdir()] == [(old, b"old")]


def test_a_link_stays_and_its_file_keeps_its_permissions(old):
    old.chmod(0o640)
    (link := old.with_name("link")).symlink_to(old.name)
    write_whole(link, b"new")
    assert link.is_symlink()
    assert (old.read_bytes(), old.stat().st_mode & 0o777) == (b"new", 0o640)


def test_a_new_file_is_made_as_any_other_is_however_long_its_name(old):
    write_whole(new := old.with_name("x" * 255), b"new")
    assert new.stat().st_mode == old.stat().st_mode


def test_a_file_that_may_not_be_written_is_not_replaced(old, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # permissions would not stop root
    with pytest.raises(PermissionError):
        write_whole(old, b"new")
    assert old.read_bytes() == b"old"


def test_a_loop_of_links_and_a_folder_are_refused(tmp_path):
    (loop := tmp_path / "loop").symlink_to("loop")
    for path, cause in ((loop, "Too many levels"), (tmp_path, "Is a directory")):
        for act in (check_writable, lambda path: write_whole(path, b"")):
            with pytest.raises(OSError, match=cause):
                act(path)


def test_a_pipe_is_opened_only_to_be_written(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    check_writable(pipe)  # which would wait for a reader
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_whole(pipe, b"new")
        assert reader.read() == b"new"
    assert pipe.is_fifo()


def test_an_open_descriptor_is_written_where_it_stands(old):
    with old.open("ab") as log:
        write_whole(Path(f"/dev/fd/{log.fileno()}"), b" new")
        log.write(b" newer")
    assert old.read_bytes() == b"old new newer"


def test_nothing_else_writes_a_file():
    folders = "sdpa_graph", "nodes", "passes", "examples"
    writers = {
        path.name
        for folder in folders
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if getattr(node, "attr", getattr(node, "id", None))
        in ("write_bytes", "write_text", "save_file")
    }
    assert writers == {"whole_files.py"}
