"""The kernel store: what makes a new kernel, and what happens to a damaged one."""

import pytest
import torch
import triton

from sdpa_graph.backends.triton import compiler, store
from sdpa_graph.backends.triton.compiler import compile_plan
from tests.support import kinds
from tests.support.cases import FP16, add_backward, add_forward, rig_of
from tests.support.rig import Rig


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SDPA_GRAPH_CACHE_DIR", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture
def compilations(monkeypatch):
    """Grows by one each time that Triton is asked to compile."""
    calls, compile_kernel = [], triton.compile

    def counted(*args, **options):
        calls.append(args)
        return compile_kernel(*args, **options)

    monkeypatch.setattr(triton, "compile", counted)
    return calls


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
    monkeypatch.setattr(triton, "__version__", "3.99.0")
    compile_plan(small_plan())
    assert len(list(folder.iterdir())) == 4


def flip_a_byte_of_the_image(data):
    at = data.index(b"\x7fELF") + 100
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], flip_a_byte_of_the_image],
    ids=["empty", "truncated", "one bit"],
)
def test_a_damaged_entry_is_compiled_again_and_repaired(folder, compilations, damage):
    original = compile_plan(small_plan())
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compile_plan(small_plan()) == compile_plan(small_plan()) == original
    assert len(compilations) == 2


def test_a_store_that_cannot_be_written_costs_only_a_warning(folder):
    folder.write_text("a file, where the folder should be")
    with pytest.warns(UserWarning, match="SDPA_GRAPH_CACHE_DIR"):
        (binary,) = compile_plan(small_plan())
    assert binary.image.startswith(b"\x7fELF")


@pytest.fixture
def keys_of(monkeypatch):
    """The store keys of a case's kernels, found without compiling them."""

    def keys(add_nodes, case, portable):
        return compile_plan(rig_of(add_nodes, case).plan_for(portable=portable))

    class Entry(str):
        shared_bytes = 0

    monkeypatch.setattr(store, "read", Entry)
    monkeypatch.delattr(compiler, "_compile")
    return keys


families = pytest.mark.parametrize("portable", [False, True], ids=["hopper", "portable"])
directions = pytest.mark.parametrize("add_nodes", [add_forward, add_backward])


@families
@directions
@pytest.mark.parametrize("case", [kinds.CAUSAL_PADDED_MQA, kinds.FP8_CAUSAL_GQA], ids=str)
def test_a_new_length_batch_layout_or_scale_needs_no_new_kernel(keys_of, case, add_nodes, portable):
    first = keys_of(add_nodes, case, portable)
    for other in (
        case.but(s_q=8192, s_kv=16384),
        case.but(s_q=65, s_kv=1001, b=7, attn_scale=-0.3),
        case.but(layout="packed", attn_scale=1.0),
    ):
        assert keys_of(add_nodes, other, portable) == first, other


@families
@directions
def test_a_new_type_head_size_or_mask_is_a_new_kernel(keys_of, add_nodes, portable):
    plain = kinds.PLAIN
    cases = plain, plain.but(dtype=FP16), plain.but(d=128), plain.but(causal=True)
    assert len({keys_of(add_nodes, case, portable) for case in cases}) == len(cases)
