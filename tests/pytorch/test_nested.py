import pytest
import torch
import torch.nn.functional as F

from sdpa_graph import attention
from tests.pytorch.support import DEVICES, randn


def jagged(values, offsets, **options):
    return torch.nested.nested_tensor_from_jagged(values, offsets, **options).transpose(1, 2)


def flat(nested):
    return nested.transpose(1, 2).values()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_each_sequence_is_attended_alone(device, is_compiled):
    torch.manual_seed(0)
    wide = {"dtype": torch.float32, "device": device}
    leaves = q, k, v = randn(12, 2, 16, **wide), randn(20, 2, 16, **wide), randn(20, 2, 8, **wide)
    of_q, of_k = (torch.tensor(starts, device=device) for starts in ([0, 5, 12], [0, 11, 20]))
    function = attention
    if is_compiled:
        function = torch.compile(attention, backend="aot_eager", fullgraph=True)
    query = jagged(q, of_q, max_seqlen=7)
    o = function(query, jagged(k, of_k), jagged(v, of_k), is_causal=True)
    assert o.shape[:3] == query.shape[:3]

    parts = zip(q.split([5, 7]), k.split([11, 9]), v.split([11, 9]), strict=True)
    heads_first = ([x.transpose(0, 1).double() for x in part] for part in parts)
    exact = [F.scaled_dot_product_attention(*part, is_causal=True) for part in heads_first]
    want = torch.cat(exact, 1).transpose(0, 1).float()
    found, wanted = ([x, *torch.autograd.grad(x.square().sum(), leaves)] for x in (flat(o), want))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_gaps_between_sequences_and_the_log_sum_exp():
    values = randn(12, 2, 8, dtype=torch.float32)
    x = jagged(values, torch.tensor([0, 5, 12]), lengths=torch.tensor([3, 7]))
    o, lse = attention(x, x, x, return_lse=True)
    first = values[:3].transpose(0, 1)
    wanted = attention(first, first, first, return_lse=True)
    torch.testing.assert_close((o.unbind()[0], lse.unbind()[0]), wanted)


def test_what_cannot_go_with_them_is_named():
    values = randn(12, 2, 8)
    x, other = (jagged(values, torch.tensor([0, cut, 12])) for cut in (5, 6))
    with pytest.raises(TypeError, match="key must be nested"):
        attention(x, values, x)
    with pytest.raises(ValueError, match=r"query has shape .* \(batch, heads, ragged rows"):
        attention(x.transpose(1, 2), x, x)
    with pytest.raises(ValueError, match=r"value has shape .* the offsets of key"):
        attention(x, x, other)
    with pytest.raises(ValueError, match="max_seqlen cannot go with nested"):
        attention(x, x, x, max_seqlen=7)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_older_layout_is_refused():
    x = torch.nested.nested_tensor([torch.zeros(2, 3, 8), torch.zeros(2, 5, 8)])
    with pytest.raises(TypeError, match=r"query is nested.*torch\.jagged"):
        attention(x, x, x)
