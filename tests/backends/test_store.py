"""The kernel store: what makes a new kernel, and what happens to a damaged one."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from sdpa_graph.backends import store
from sdpa_graph.backends.triton import compiler
from sdpa_graph.backends.triton.compiler import compile_plan
from sdpa_graph.backends.triton.hook_module import skeleton_digest
from tests.support import kinds
from tests.support.cases import FP16, add_backward, add_forward, rig_of
from tests.support.rig import Rig


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SDPA_GRAPH_CACHE_DIR", str(tmp_path / "store"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "store"


def small_plan(op="exp", target="sm_90"):
    rig = Rig()
    rig.output("y", getattr(rig.graph, op)(rig.input("x", (8, 8), torch.float16)), (8, 8))
    return rig.plan_for(target)


def test_a_stored_kernel_is_not_compiled_again(folder, compilations):
    assert compile_plan(small_plan()) == compile_plan(small_plan())
    assert len(compilations) == len(list(folder.iterdir())) == 1


def test_another_op_target_or_triton_release_is_another_kernel(folder, monkeypatch):
    plans = small_plan(), small_plan(op="neg"), small_plan(target="sm_80")
    assert len({compile_plan(plan)[0].image for plan in plans}) == 3
    monkeypatch.setattr(compiler, "_triton_digest", lambda: "of another release")
    compile_plan(small_plan())
    assert len(list(folder.iterdir())) == 4


@pytest.mark.parametrize("variable", ["TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"])
def test_another_assembler_is_another_kernel_wherever_it_lies(
    keys_of, tmp_path, monkeypatch, variable
):
    def key_with(name, script):
        (path := tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv(variable, str(path))
        return compile_plan(small_plan())

    shipped, first = compile_plan(small_plan()), key_with("a", "echo release $RELEASE")
    assert key_with("b", "echo release $RELEASE") == first
    patched = key_with("b", "echo release $RELEASE # and a patch")
    monkeypatch.setenv("RELEASE", "13.4")
    assert len({shipped, first, patched, key_with("c", "echo release $RELEASE")}) == 4


def test_only_the_variables_that_change_the_code_change_the_key(keys_of, monkeypatch):
    first = compile_plan(small_plan())
    monkeypatch.setenv("TRITON_CACHE_DIR", "elsewhere")
    assert compile_plan(small_plan()) == first
    monkeypatch.setenv("PTXAS_OPTIONS", "-O1")
    assert compile_plan(small_plan()) != first


@pytest.mark.parametrize(("is_chosen", "kept"), [(False, "3456"), (True, "0123456")])
def test_only_the_default_folder_drops_its_oldest_entries(tmp_path, monkeypatch, is_chosen, kept):
    monkeypatch.setattr(store, "_MAX_ENTRIES", 4)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("SDPA_GRAPH_CACHE_DIR", str(tmp_path / "sdpa_graph") * is_chosen)
    for number in range(7):
        store.write(entry(str(number)))
        os.utime(tmp_path / "sdpa_graph" / f"{number}.zip", (number, number))
    assert "".join(key for key in "0123456" if store.read(key)) == kept


def flip_a_byte_of_the_image(data):
    return data[:100] + bytes([data[100] ^ 1]) + data[101:]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], flip_a_byte_of_the_image],
    ids=["empty", "truncated", "one bit"],
)
def test_a_damaged_entry_is_compiled_again_and_repaired(folder, compilations, damage):
    original = compile_plan(small_plan())
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert compile_plan(small_plan()) == compile_plan(small_plan()) == original
    assert len(compilations) == 2


def entry(key="k"):
    return store.Binary(key, "kernel", b"image" * 9, "assembly", "hooks", 128, 0, [[8, 8]])


def test_no_damaged_byte_gives_another_kernel():
    packed = store.pack(entry())
    for at, byte in enumerate(packed):
        for wrong in (byte ^ 1, byte ^ 0xFF):
            assert store.unpack(packed[:at] + bytes([wrong]) + packed[at + 1 :]) in (None, entry())


def test_an_entry_under_another_key_is_not_taken(folder):
    store.write(entry("a"))
    (folder / "a.zip").rename(folder / "b.zip")
    assert store.read("b") is None


def test_a_store_that_cannot_be_written_gives_way_to_a_temporary_one(folder, compilations):
    folder.write_text("a file, where the folder should be")
    with pytest.warns(UserWarning, match=r"go to .*sdpa_graph-\d+ instead"):
        first = compile_plan(small_plan())
    assert compile_plan(small_plan()) == first
    assert len(compilations) == 1


def test_a_read_only_store_is_still_read(folder, monkeypatch):
    store.write(entry("old"))
    write_into = store._write_into

    def read_only(where, binary):  # permissions would not stop root
        if where == folder:
            raise OSError(30, "Read-only file system")
        write_into(where, binary)

    monkeypatch.setattr(store, "_write_into", read_only)
    with pytest.warns(UserWarning, match="Read-only"):
        store.write(entry("new"))
    assert (store.read("old"), store.read("new")) == (entry("old"), entry("new"))


def test_a_temporary_store_that_others_can_write_is_not_trusted(folder, tmp_path):
    folder.write_text("")
    shared = tmp_path / f"sdpa_graph-{os.getuid()}"
    shared.mkdir()
    shared.chmod(0o777)
    (shared / "k.zip").write_bytes(store.pack(entry()))
    assert store.read("k") is None
    with pytest.warns(UserWarning, match="are not being kept"):
        store.write(entry())


def python(script):
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)


def test_a_process_killed_in_mid_write_leaves_no_entry(folder):
    script = """
import os, pathlib, signal
from sdpa_graph.backends import store

def write_half(path, data):
    path.open("wb", buffering=0).write(data[: len(data) // 2])
    os.kill(os.getpid(), signal.SIGKILL)

pathlib.Path.write_bytes = write_half
store.write(store.Binary("k", "", bytes(99), "", "", 1, 0, []))
"""
    with python(script) as writer:
        assert writer.wait() == -signal.SIGKILL
    assert not (folder / "k.zip").exists()
    store.write(entry())
    assert store.read("k") == entry()


def test_eight_processes_fill_one_store_at_once(folder):
    """Once a key has been written, no reader finds it missing or in part."""
    script = """
import random, warnings
from sdpa_graph.backends import store

warnings.simplefilter("error")
for turn in range(100):
    key = str(turn % 4)
    binary = store.Binary(key, "", random.Random(key).randbytes(20_000), "", "", 1, 0, [])
    store.write(binary)
    assert store.read(key) == binary
"""
    writers = [python(script) for _ in range(8)]
    for writer in writers:
        writer.communicate()
    assert [writer.returncode for writer in writers] == [0] * 8
    assert sorted(path.name for path in folder.iterdir()) == [f"{n}.zip" for n in range(4)]


def test_a_process_that_compiled_with_gluon_exits_in_silence():
    script = """
from tests.frontend.graphs import attention

graph, _ = attention(dim=(1, 2, 128, 64), target="sm_90", backend="triton")
graph.compile()
print(graph.get_plan_name_at_index(0))
"""
    command, root = [sys.executable, "-c", script], Path(__file__).parents[2]
    finished = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)
    assert (finished.stdout, finished.stderr) == ("hopper\n", "")


def test_compiling_leaves_the_cache_of_triton_alone(tmp_path, monkeypatch, compilations):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    compile_plan(small_plan())
    assert compilations
    assert not (tmp_path / "triton").exists()


@pytest.fixture
def keys_of(monkeypatch):
    """The store keys of a case's kernels, found without compiling them."""

    def keys(add_nodes, case, portable):
        return compile_plan(rig_of(add_nodes, case).plan_for(portable=portable))

    class Entry(str):
        shared_bytes = tensor_memory_columns = 0

    monkeypatch.setattr(store, "read", Entry)
    monkeypatch.delattr(compiler, "_compile")
    return keys


families = pytest.mark.parametrize("portable", [False, True], ids=["hopper", "portable"])
directions = pytest.mark.parametrize("add_nodes", [add_forward, add_backward])


@families
@directions
@pytest.mark.parametrize(
    "case",
    [kinds.CAUSAL_PADDED_MQA, kinds.CAUSAL_PADDED_MQA.but(d=128), kinds.FP8_CAUSAL_GQA],
    ids=str,
)
def test_a_new_length_batch_layout_or_scale_needs_no_new_kernel(keys_of, case, add_nodes, portable):
    first = keys_of(add_nodes, case, portable)
    for other in (
        case.but(s_q=1000, s_kv=2000),
        case.but(s_q=65, s_kv=1001, b=7, attn_scale=-0.3),
        case.but(layout="packed", attn_scale=1.0),
    ):
        assert keys_of(add_nodes, other, portable) == first, other

    # In FP8, many queries have Hopper kernels of their own.
    many = keys_of(add_nodes, case.but(s_q=8192, s_kv=2000), portable)
    assert many == keys_of(add_nodes, case.but(s_q=1500, s_kv=1001), portable)
    assert (many != first) == (case.dtype.itemsize == 1 and not portable)

    # With a small head or FP8, long rows have a Hopper forward kernel of their own.
    long = keys_of(add_nodes, case.but(s_q=8192, s_kv=16384), portable)
    assert long == keys_of(add_nodes, case.but(s_q=1500, s_kv=3000), portable)
    has_long_kernel = case.d <= 64 or case.dtype.itemsize == 1
    assert (long != many) == (has_long_kernel and add_nodes is add_forward and not portable)


@families
@directions
def test_a_new_type_head_size_or_mask_is_a_new_kernel(keys_of, add_nodes, portable):
    plain = kinds.PLAIN
    cases = plain, plain.but(dtype=FP16), plain.but(d=128), plain.but(causal=True)
    assert len({keys_of(add_nodes, case, portable) for case in cases}) == len(cases)


@pytest.mark.parametrize("name", ["toolchain.py", "ptx.py", "lib.py", "op_table.py", "dtypes.py"])
def test_a_change_to_any_source_of_a_kernel_changes_its_key(name, monkeypatch):
    before, read = skeleton_digest(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path.name == name))
    assert skeleton_digest.__wrapped__() != before
