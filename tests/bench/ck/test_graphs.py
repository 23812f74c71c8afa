import torch

from sdpa_graph.bench.ck.graphs import Buffers, CkGraph
from tests.bench.ck.parsing import problem_of


def data_of(flags):
    data = Buffers(problem_of(f"-h=2 -d=8 -s=5 {flags}"), "cpu")
    CkGraph(data.problem, True, dumps="p_" in flags, backend="reference").bind(data)()
    return data


def test_each_init_fills_as_ck_does():
    uniform, integers, cosines = (data_of(f"-init={x}")["q"] for x in ("uf", "ui", "tf"))
    assert 0 <= uniform.min() < 0.1 < 0.9 < uniform.max() <= 1
    assert integers.unique().tolist() == [-2, -1, 0, 1, 2]
    torch.testing.assert_close(cosines.flatten(), torch.arange(160).cos().half())
    assert not data_of("-seed=2")["q"].equal(uniform)


def test_a_group_is_packed_in_ck_s_layouts_with_nan_for_padding():
    data = data_of("-mode=1 -s=3,2 -s_qpad=4,3 -iperm=1 -operm=0")
    is_live = torch.tensor([1, 1, 1, 0, 1, 1, 0]).bool()
    assert data["q"].view(2, 7, 8).isfinite().eq(is_live[:, None]).all()
    assert data["o"].transpose(1, 2).view(7, 2, 8).isfinite().eq(is_live[:, None, None]).all()


def test_dropout_follows_its_rate_seed_and_offset():
    flags = "", "-drop_prefs=1", "-drop_seed=2", "-drop_offset=1"
    first, same, *others = (data_of(f"-s=40 -p_drop=0.25 {x}")["rng_dump"] for x in flags)
    assert abs(first.float().mean() - 0.75) < 0.03
    assert first.equal(same)
    assert not any(map(first.equal, others))
