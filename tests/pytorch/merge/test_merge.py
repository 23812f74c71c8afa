import math

import pytest
import torch
from torch.autograd import forward_ad

import sdpa_graph as sg
from sdpa_graph.pytorch.merge.ops import merge_op

BACKENDS = ["reference", "interpreter", pytest.param("triton", marks=pytest.mark.gpu)]


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


def device_of(backend):
    return "cuda" if backend == "triton" else "cpu"


def random_parts(count, shape, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    outputs = [torch.randn(shape, dtype=dtype, device=device) for _ in range(count)]
    lses = [3 * torch.randn(shape[:-1], device=device) for _ in range(count)]
    return [x.requires_grad_() for x in outputs], [x.requires_grad_() for x in lses]


def exact_merge(outputs, lses):
    outputs, lses = (torch.stack([x.double() for x in parts]) for parts in (outputs, lses))
    peak = lses.amax(0).detach()  # beside a huge one, even float64 would lose the sum
    return (lses.softmax(0)[..., None] * outputs).sum(0), peak + (lses - peak).logsumexp(0)


def results_and_gradients(merge, outputs, lses):
    out, lse = merge(outputs, lses)
    generator = torch.Generator().manual_seed(1)
    incoming = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in (out, lse)]
    return out, lse, *torch.autograd.grad((out, lse), (*outputs, *lses), incoming)


def assert_exact(merge, outputs, lses):
    found, exact = (results_and_gradients(f, outputs, lses) for f in (merge, exact_merge))
    for got, want in zip(found, exact, strict=True):
        torch.testing.assert_close(got, want.to(got.dtype))


def on(backend):
    return lambda outputs, lses: sg.merge_attention(outputs, lses, backend=backend)


@pytest.mark.parametrize(
    ("count", "shape", "dtype"),
    [
        (2, (2, 3, 37, 64), torch.bfloat16),
        (3, (21, 4, 40), torch.float16),
        (1, (5, 8), torch.float32),
        (2, (7,), torch.float32),
        (2, (2, 1, 3, 2, 5, 1), torch.float32),
        (2, (0, 3, 8), torch.float32),
        (2, (2, 3, 0), torch.float32),
    ],
)
def test_results_and_gradients_are_exact(count, shape, dtype, backend):
    assert_exact(on(backend), *random_parts(count, shape, dtype, device_of(backend)))


def test_many_parts_are_rounded_once():
    outputs, lses = random_parts(19, (2, 33, 16), torch.bfloat16)
    out, _ = sg.merge_attention(outputs, lses)
    assert out.dtype == torch.bfloat16
    assert (out != exact_merge(outputs, lses)[0].bfloat16()).float().mean() < 0.01
    assert_exact(sg.merge_attention, outputs, lses)


def test_parts_may_differ_in_dtype_and_strides(backend):
    (a, b), (lse_a, lse_b) = random_parts(2, (9, 4, 16), device=device_of(backend))
    outputs = [a.bfloat16().transpose(0, 1).contiguous().transpose(0, 1), b[:1].expand(9, 4, 16)]
    lses = [lse_a.T.contiguous().T, lse_b]
    assert on(backend)(outputs, lses)[0].dtype == torch.float32
    assert_exact(on(backend), outputs, lses)


def test_empty_parts_give_an_empty_row_and_no_gradient(backend):
    device = device_of(backend)
    outputs = [torch.zeros(3, 8, device=device, requires_grad=True) for _ in range(2)]
    lses = [torch.full((3,), -math.inf, device=device, requires_grad=True) for _ in range(2)]
    out, lse, *gradients = results_and_gradients(on(backend), outputs, lses)
    assert (lse == -math.inf).all()
    assert all((x == 0).all() for x in (out, *gradients))


def test_an_empty_part_may_hold_anything(backend):
    (live, empty), (lse, no_lse) = random_parts(2, (3, 8), device=device_of(backend))
    empty.data.fill_(math.nan)
    no_lse.data.fill_(-math.inf)
    out, total, d_live, d_empty, d_lse, d_no_lse = results_and_gradients(
        on(backend), [live, empty], [lse, no_lse]
    )
    alone = results_and_gradients(exact_merge, [live], [lse])
    torch.testing.assert_close([out, total, d_live, d_lse], [x.float() for x in alone])
    assert (d_empty == 0).all()
    assert (d_no_lse == 0).all()


@pytest.mark.parametrize("offset", [-1e30, -2e4, 2e4, 1e30])
def test_extreme_lses_do_not_overflow(offset, backend):
    outputs, lses = random_parts(2, (3, 8), device=device_of(backend))
    assert_exact(on(backend), outputs, [x + offset for x in lses])


def test_parts_count_by_their_keys(backend):
    """The weights are natural exponentials: in base 2, the answer would be another."""
    q = torch.zeros(1, 1, 1, 16, device=device_of(backend))
    keys = [q.expand(1, 1, count, 16) for count in (3072, 64)]
    parts = [sg.attention(q, k, k + value, return_lse=True) for value, k in enumerate(keys)]
    out, lse = on(backend)(*zip(*parts, strict=True))
    torch.testing.assert_close(out, torch.full_like(out, 64 / 3136))
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(3136)))


def test_merged_attention_has_the_gradients_of_the_whole():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 2, 24, 16, requires_grad=True) for _ in range(3))
    visible = torch.ones(24, 24, dtype=torch.bool).tril()
    parts = [
        sg.attention(q, k[:, :, keys], v[:, :, keys], visible[:, keys], return_lse=True)
        for keys in (slice(0, 5), slice(5, 17), slice(17, 24))
    ]
    merged, _ = sg.merge_attention(*zip(*parts, strict=True))
    whole = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible)
    found, wanted = ((x, *torch.autograd.grad(x.sin().sum(), (q, k, v))) for x in (merged, whole))
    torch.testing.assert_close(found, wanted)


def test_opcheck(backend):
    outputs, lses = random_parts(2, (2, 5, 8), device=device_of(backend))
    torch.library.opcheck(merge_op, (outputs, lses, torch.float32, backend))


@pytest.mark.parametrize(
    ("device", "compiler"),
    [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)],
)
def test_it_compiles_whole_and_once_for_all_lengths(device, compiler):
    torch.compiler.reset()
    merge = torch.compile(sg.merge_attention, fullgraph=True, dynamic=True, backend=compiler)
    assert_exact(merge, *random_parts(3, (2, 5, 8), device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_exact(merge, *random_parts(3, (3, 11, 8), device=device))


OUT, LSE = torch.zeros(2, 3, 8), torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("outputs", "lses", "error", "message"),
    [
        (OUT, LSE, TypeError, "outputs.*list or tuple"),
        ([], [], ValueError, "at least one part"),
        ([OUT, OUT], [LSE], ValueError, "2 outputs and 1 lses"),
        ([OUT, None], [LSE, LSE], TypeError, r"outputs\[1\]"),
        ([OUT.double()], [LSE], TypeError, r"outputs\[0\] has dtype torch.float64"),
        ([OUT], [LSE.half()], TypeError, r"lses\[0\] has dtype torch.float16"),
        ([OUT, OUT[:1]], [LSE, LSE], ValueError, r"outputs\[1\] has shape \(1, 3, 8\)"),
        ([OUT], [LSE[..., None]], ValueError, r"lses\[0\] has shape \(2, 3, 1\).*\(2, 3\)"),
        ([OUT[0, 0, 0]], [LSE], ValueError, r"outputs\[0\].*features"),
        ([OUT], [LSE.to("meta")], ValueError, r"lses\[0\] is on meta"),
    ],
)
def test_bad_parts_are_named(outputs, lses, error, message):
    with pytest.raises(error, match=message):
        sg.merge_attention(outputs, lses)


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="backend must be one of"):
        sg.merge_attention([OUT], [LSE], backend="fast")


def test_a_tangent_is_refused_and_not_lost():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        sg.merge_attention([OUT], [forward_ad.make_dual(LSE, LSE)])


@pytest.mark.parametrize("count", [3, 11])
@pytest.mark.parametrize("huge", [torch.finfo(torch.float32).min, -1e9, 3e38])
def test_parts_with_one_huge_lse_weigh_alike(backend, count, huge):
    outputs, lses = random_parts(count, (4, 8), device=device_of(backend))
    for lse in lses:
        lse.detach()[:2] = huge
    lses[1].detach()[0] = -math.inf
    assert_exact(on(backend), outputs, lses)
