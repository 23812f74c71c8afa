import errno
import os
import subprocess
import sys
import tempfile

import pytest

from sdpa_graph.backends import driver, store
from tests.cli.running import ROOT, cli
from tests.frontend.graphs import attention, doubling

WITHOUT_A_COMPILER = """
import sys
from sdpa_graph.backends.triton import toolchain
from sdpa_graph.cli import app

del toolchain._run_passes
app(sys.argv[1:])
"""


def without_a_compiler(*words, **environment):
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", WITHOUT_A_COMPILER, *words]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, check=False
    )


@pytest.fixture(autouse=True)
def _own_spare_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def test_a_moved_folder_leaves_a_fresh_process_nothing_to_compile(saved, tmp_path):
    path, targets = saved(doubling()[0]), ["--target", "sm_80", "--target", "gfx942"]
    environment = dict(os.environ)
    result = cli("compile", path, *targets, "--sm-count 7 -o", tmp_path / "new/kernels")
    assert result.exit_code == 0, result.output
    assert [line.split()[:3] for line in result.stdout.splitlines()[2:4]] == [
        ["sm_80", "7", "portable"],
        ["gfx942", "7", "portable"],
    ]
    assert os.environ == environment
    moved = (tmp_path / "new/kernels").rename(tmp_path / "moved")
    assert len(list(moved.iterdir())) == 2

    again = without_a_compiler("compile", path, *targets, "--target", "sm_86", "-o", moved)
    # The third target shows that a kernel which is missing would have been noticed.
    assert again.returncode == 1
    assert "for sm_86: name '_run_passes' is not defined" in again.stderr


def test_a_kernel_that_the_store_found_elsewhere_still_reaches_the_folder(saved, tmp_path):
    path = saved(doubling()[0])
    (spare,) = store._spare_folder(create=True)
    assert cli("compile", path, "--target sm_80 -o", spare).exit_code == 0
    assert cli("compile", path, "--target sm_80 -o", tmp_path / "kernels").exit_code == 0
    assert len(list((tmp_path / "kernels").iterdir())) == 1


def test_a_folder_that_cannot_be_made_is_refused(saved):
    path = saved(doubling()[0])
    result = cli("compile", path, "-o", path / "kernels")
    assert result.exit_code == 2
    assert result.stderr == f"error: cannot write {path / 'kernels'}: Not a directory\n"


def test_a_disk_that_fills_up_fails_the_command(saved, tmp_path, monkeypatch):
    def full(folder, binary):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(store, "_write_into", full)
    result = cli("compile", saved(doubling()[0]), "--target sm_80 -o", tmp_path / "kernels")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "No space left" in result.stderr


def test_one_unsupported_target_stops_it_before_any_work(saved, tmp_path):
    result = cli("compile", saved(attention("sdpa_fp8")[0]), "--target all -o", tmp_path / "out")
    assert result.exit_code == 1
    assert "sm_80 has no FP8" in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.gpu
def test_a_gpu_runs_from_a_moved_folder_without_compiling(saved, tmp_path):
    path, gpu = saved(attention(dim=(2, 4, 200, 64))[0]), driver.present_device()
    card = f"--target {gpu.architecture} --sm-count {gpu.processors}"
    assert cli("compile", path, card, "-o", tmp_path / "kernels").exit_code == 0
    moved = (tmp_path / "kernels").rename(tmp_path / "moved")
    finished = without_a_compiler("run", path, "--check", SDPA_GRAPH_CACHE_DIR=str(moved))
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "the triton back end" in finished.stdout
