"""FP8 attention, forward and backward: build, validate, explain, run and check against float64.

Without a GPU, the Hopper kernels are compiled, and the portable ones interpreted at a small size.
"""

import sys

import torch

import sdpa_graph
from sdpa_graph import data_type
from sdpa_graph.bench.data.inputs import Inputs
from sdpa_graph.bench.data.oracle import Oracle, error_limit
from sdpa_graph.bench.entrants.declaration import operand_ports
from sdpa_graph.bench.entrants.graph import operand
from sdpa_graph.bench.rows.problem import Problem

HAS_GPU = torch.cuda.is_available()
LENGTH = 4096 if HAS_GPU else 200
PROBLEM = Problem(
    batch=2 if HAS_GPU else 1,
    heads=16 if HAS_GPU else 4,
    kv_heads=4 if HAS_GPU else 2,
    queries=LENGTH,
    keys=LENGTH,
    head_size=128,
    value_size=128,
    layout="bhsd",
    causal=True,
    fp8=True,
)


def new_graph(name, inputs):
    """An empty graph, and a tensor in it like each of `inputs`."""
    graph = sdpa_graph.pygraph(
        name,
        io_data_type=data_type.FP8_E4M3,
        intermediate_data_type=data_type.FLOAT,
        compute_data_type=data_type.FLOAT,
        backend="triton",
    )
    ports = {
        port: graph.tensor(x.shape, x.stride(), x.dtype, name=port) for port, x in inputs.items()
    }
    return graph, ports


def forward_graph(inputs):
    graph, ports = new_graph("forward", inputs)
    o, stats, amax_s, amax_o = graph.sdpa_fp8(
        **ports, attn_scale=PROBLEM.scale, use_causal_mask=PROBLEM.causal, generate_stats=True
    )
    keep(o=o, stats=stats, amax_s=amax_s, amax_o=amax_o)
    return graph


def backward_graph(inputs):
    graph, ports = new_graph("backward", inputs)
    dQ, dK, dV, amax_dQ, amax_dK, amax_dV, amax_dP = graph.sdpa_fp8_backward(
        **ports, attn_scale=PROBLEM.scale, use_causal_mask=PROBLEM.causal
    )
    keep(dQ=dQ, dK=dK, dV=dV, amax_dQ=amax_dQ, amax_dK=amax_dK, amax_dV=amax_dV, amax_dP=amax_dP)
    return graph


def keep(**results):
    for name, tensor in results.items():
        tensor.set_output(True).set_name(name)


def run(graph, inputs):
    report = graph.check()
    print(report)
    report.raise_problems()
    print(graph.explain())
    if not HAS_GPU:
        print(f"compiled for {report.target}:", ", ".join(graph.compile()))
        graph = sdpa_graph.from_json(graph.to_json(), backend="interpreter")
    outputs = graph(**inputs)
    where = torch.cuda.get_device_name() if HAS_GPU else "Triton's interpreter"
    print(f"ran the {graph.get_plan_name_at_index(0)} kernels on {where}\n")
    return outputs


def main():
    # The benchmark rounds Q, K, V and dO to FP8, and calibrates every scale from a float64 run.
    data = Inputs(PROBLEM, "cuda" if HAS_GPU else "cpu", "triton")
    oracle = Oracle(data, with_gradients=True, stride=1)

    def inputs_of(is_backward, **saved):
        ports = operand_ports(PROBLEM, is_backward)
        return {port: operand(data, data.tensors | saved, port) for port in ports}

    inputs = inputs_of(is_backward=False)
    forward = run(forward_graph(inputs), inputs)
    inputs = inputs_of(is_backward=True, o=forward["o"], stats=forward["stats"])
    backward = run(backward_graph(inputs), inputs)

    print("relative error against float64:")
    wrong = []
    for port, output in (forward | backward).items():
        (error,), limit = oracle.errors({port.lower(): output}).values(), error_limit(PROBLEM, port)
        print(f"  {port:8} {error:.2e}  (limit {limit})")
        if not error <= limit:
            wrong.append(port)
    if wrong:
        sys.exit(f"wrong: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
