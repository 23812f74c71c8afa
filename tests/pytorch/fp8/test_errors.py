"""What the module refuses, by name."""

import inspect

import pytest
import torch

import sdpa_graph
from tests.pytorch.fp8.support import batch_of, module_of, recipes


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"scaling": "row"}, ValueError, 'scaling must be "block", "current" or "delayed"'),
        ({"scaling": "block", "fp8_format": "hybrid"}, ValueError, 'pass scaling="current"'),
        ({"fp8_format": "e5m2"}, ValueError, "fp8_format must be"),
        ({"fp8_backward": "no"}, TypeError, "fp8_backward must be True or False"),
        ({"margin": 0}, ValueError, 'margin is given, but only scaling="delayed"'),
        ({"amax_history_len": 8}, ValueError, "amax_history_len is given"),
        ({"amax_compute_algo": "max"}, ValueError, "amax_compute_algo is given"),
        ({"scaling": "delayed", "amax_compute_algo": max}, ValueError, "amax_compute_algo must"),
        ({"scaling": "delayed", "amax_history_len": 0}, ValueError, "amax_history_len is 0"),
        ({"scaling": "delayed", "margin": -1}, ValueError, "margin is -1"),
        ({"scaling": "delayed", "margin": 0.5}, TypeError, "margin must be an int"),
        ({"backend": "cudnn"}, ValueError, "backend must be one of"),
        ({"context_parallel": 2}, TypeError, "context_parallel must be a ContextParallel"),
    ],
)
def test_constructor(arguments, error, message):
    with pytest.raises(error, match=message):
        sdpa_graph.Fp8Attention(**arguments)


@recipes("block", "current")
def test_forward(recipe):
    module, (q, k, v, _) = module_of(recipe), batch_of("cpu").values()
    with pytest.raises(TypeError, match=r"query has dtype torch\.float32, but outside autocast"):
        module(q.float(), k.float(), v.float())
    with pytest.raises(ValueError, match="key has shape"):
        module(q, k[..., :8], v)
    with pytest.raises(ValueError, match="page_table cannot go with Fp8Attention"):
        module(q, k, v, page_table=torch.zeros(2, 1, dtype=torch.int32))


def test_scales_that_cannot_be_used():
    module, (q, k, v, _) = module_of("current"), batch_of("cpu").values()
    with pytest.raises(ValueError, match="scales of this Fp8Attention are on meta"):
        module_of("current", "meta")(q, k, v)
    module.scale.data = module.scale.bfloat16()
    with pytest.raises(TypeError, match="buffer_dtype"):
        module(q, k, v)


def test_forward_takes_the_arguments_of_attention():
    own = inspect.signature(module_of("current").forward).parameters
    plain = dict(inspect.signature(sdpa_graph.attention).parameters)
    del plain["backend"]
    assert list(own.values()) == list(plain.values())


@recipes("block", "block_forward", "current")
def test_a_second_derivative(recipe):
    q, k, v, _ = (x.requires_grad_() for x in batch_of("cpu").values())
    (d_q,) = torch.autograd.grad(module_of(recipe)(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="cannot differentiate twice"):
        (d_q.sum() + q.sum()).backward()


def test_a_history_of_another_length_does_not_load():
    with pytest.raises(RuntimeError, match="size mismatch for amax_history"):
        module_of("delayed").load_state_dict(module_of("delayed_e4m3").state_dict())


def test_repr_shows_the_recipe():
    assert repr(module_of("block")) == "Fp8Attention(scaling='block', fp8_backward=True)"
    assert repr(module_of("delayed_e4m3", margin=1)) == (
        "Fp8Attention(scaling='delayed', fp8_format='e4m3', fp8_backward=True, "
        "amax_history_len=4, amax_compute_algo='max', margin=1)"
    )
