"""FP8 accuracy beside cuDNN's, on the same inputs."""

import pytest
import torch

from tests.support import checks, oracle
from tests.support.cases import (
    BACKWARD_SCALES,
    FORWARD_SCALES,
    GRADIENTS,
    add_backward,
    add_forward,
)
from tests.support.kinds import FP8_CAUSAL_GQA, FP8_PLAIN
from tests.support.runners import GPU, cases_on
from tests.support.trial import OPERANDS, Trial

SHAPES = [case.but(s_q=n, s_kv=n) for case in (FP8_PLAIN, FP8_CAUSAL_GQA) for n in (1024, 3072)]


@pytest.fixture
def cudnn():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("cuDNN has no FP8 attention on this GPU")
    return pytest.importorskip("cudnn")


def run_cudnn(cudnn, method, case, inputs, output_names, **options):
    types = {case.dtype: cudnn.data_type.FP8_E4M3, torch.float32: cudnn.data_type.FLOAT}
    handle = cudnn.create_handle()
    graph = cudnn.pygraph(
        io_data_type=types[case.dtype],
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        handle=handle,
    )

    def buffer(name, value):
        is_scalar = "scale" in name or "amax" in name
        dtype = torch.float32 if is_scalar or name.lower() == "stats" else case.dtype
        dim = (1, 1, 1, 1) if is_scalar else case.dim(name)
        return torch.empty(dim, dtype=dtype, device="cuda").copy_(torch.as_tensor(value))

    ports, pack = {}, {}
    for name, value in inputs.items():
        x = buffer(name, value)
        ports[name] = graph.tensor(dim=x.shape, stride=x.stride(), data_type=types[x.dtype])
        pack[ports[name]] = x
    options |= {"attn_scale": case.scale, "use_causal_mask": case.causal}
    outputs = {name: buffer(name, 0.0) for name in output_names}
    for tensor, x in zip(getattr(graph, method)(**ports, **options), outputs.values(), strict=True):
        tensor.set_output(True).set_dim(x.shape).set_stride(x.stride()).set_data_type(
            types[x.dtype]
        )
        pack[tensor] = x
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device="cuda")
    graph.execute(pack, workspace, handle=handle)
    torch.cuda.synchronize()
    return {name: x.double() for name, x in outputs.items()}


def fair_trial(case, runner):
    """Reciprocal scales. cuDNN scales weights before normalising them, so scale_s is under 448."""
    scales = {"scale_s": 256.0, "descale_s": 1 / 256}
    calibrated = Trial(case, runner, scales=scales).scales
    for name in ("o", "dP"):
        scale = calibrated[f"scale_{name}"]
        scales |= {f"scale_{name}": scale, f"descale_{name}": 1 / scale}
    return Trial(case, runner, scales=scales)


def assert_no_worse(trial, ours, theirs, scale_names):
    real = [trial.data[name] * trial.scales[f"descale_{name}"] for name in OPERANDS]
    exact = oracle.differentiate(*real, trial.keep, trial.case.scale)
    for name, scale in scale_names.items():
        want = exact[name] * trial.scales[scale]
        our_error, their_error = (checks.total_error(x[name], want) for x in (ours, theirs))
        assert their_error < 0.1 * want.norm(), f"cuDNN's {name} is no yardstick"
        assert our_error <= 1.05 * their_error, name


@cases_on((GPU, SHAPES))
def test_forward_error_is_within_five_percent_of_cudnns(cudnn, runner, case):
    trial = fair_trial(case, runner)
    inputs = {n: x for n, x in trial.inputs().items() if n in ("q", "k", "v", *FORWARD_SCALES)}
    outputs = ("O", "Stats", "amax_s", "amax_o")
    theirs = run_cudnn(cudnn, "sdpa_fp8", case, inputs, outputs, generate_stats=True)
    assert_no_worse(trial, trial.run(add_forward), theirs, {"O": "scale_o"})


@cases_on((GPU, SHAPES))
def test_backward_error_is_within_five_percent_of_cudnns(cudnn, runner, case):
    trial = fair_trial(case, runner)
    ports = (*OPERANDS, "o", "stats", *BACKWARD_SCALES)
    inputs = {name: x for name, x in trial.inputs().items() if name in ports}
    outputs = (*GRADIENTS, *(f"amax_{name}" for name in (*GRADIENTS, "dP")))
    theirs = run_cudnn(cudnn, "sdpa_fp8_backward", case, inputs, outputs)
    scale_names = {name: f"scale_{name}" for name in GRADIENTS}
    assert_no_worse(trial, trial.run(add_backward), theirs, scale_names)
