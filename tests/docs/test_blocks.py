"""Every block of code in the README and in docs/. reader.py says how each kind is run."""

import re

import pytest

from tests.docs.claims import CLAIMS, claims_of
from tests.docs.commands import STAND_INS, STATUSES, lines
from tests.docs.folder import furnish
from tests.docs.pages import PAGES, ROOT, blocks
from tests.docs.running import read
from tests.support.sweeps import slow

BLOCKS = [block for page in PAGES for block in blocks(page)]
PYTHON = [block for block in BLOCKS if block.info == "python"]
# Their commands race, train or download, or start many processes.
SLOW_PAGES = ("README.md", "bench.md", "cli.md", "distributed.md", "fp8.md", "performance.md")


def each_page_of(chosen):
    pages = sorted({block.page for block in chosen})
    pages = [slow(page) if page.name in SLOW_PAGES else page for page in pages]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each_page_of(BLOCKS)
def test_the_blocks_run_without_a_gpu(page, tmp_path):
    furnish(tmp_path)
    status, printed = read(page, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert status == 0, printed


def test_the_python_blocks_of_the_readme_run_by_themselves(tmp_path):
    status, printed = read(ROOT / "README.md", tmp_path, "--only-python", CUDA_VISIBLE_DEVICES="")
    assert status == 0, printed


@pytest.mark.gpu
@each_page_of(PYTHON)
def test_the_python_blocks_run_on_a_gpu(page, tmp_path):
    furnish(tmp_path)
    status, printed = read(page, tmp_path, "--only-python", HF_HUB_OFFLINE="1")
    assert status == 0, printed


def test_every_claim_is_about_a_block():
    made = {check for block in PYTHON for check in claims_of(block)}
    assert [key for key, check in CLAIMS.items() if check not in made] == []


def test_every_stand_in_and_status_is_for_a_command():
    commands = [line for block in BLOCKS if block.info == "sh" for line in lines(block.code)]
    for pattern, _, _ in STAND_INS:
        assert any(re.fullmatch(pattern, line) for line in commands), pattern
    assert STATUSES.keys() <= set(commands)
