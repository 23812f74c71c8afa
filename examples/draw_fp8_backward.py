"""Draws what the compiler makes of a causal FP8 backward pass on an H100. It needs no GPU."""

import argparse
from pathlib import Path

import sdpa_graph as sg
from sdpa_graph.whole_files import write_whole

DESCALED = ("q", "k", "v", "o", "dO", "s", "dP")
SCALED = ("s", "dQ", "dK", "dV", "dP")


def fp8_backward():
    fp8, fp32 = sg.data_type.FP8_E4M3, sg.data_type.FLOAT
    graph = sg.pygraph("FP8 backward", fp8, fp32, fp32, target="sm_90", sm_count=132)
    operands = {name: graph.tensor((2, 16, 4096, 128)) for name in ("q", "k", "v", "o", "dO")}
    stats = graph.tensor((2, 16, 4096, 1), data_type=fp32)
    names = [*(f"descale_{x}" for x in DESCALED), *(f"scale_{x}" for x in SCALED)]
    scales = {name: graph.tensor((1, 1, 1, 1), data_type=fp32) for name in names}
    for result in graph.sdpa_fp8_backward(**operands, stats=stats, **scales, use_causal_mask=True):
        result.set_output(True)
    return graph


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the SVG file to write")
    write_whole(parser.parse_args().out, fp8_backward().to_svg("primitives").encode())
