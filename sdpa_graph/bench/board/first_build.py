"""A program that builds a forward and a backward graph, and prints the seconds that it took."""

import json
import time
from contextlib import nullcontext

import sdpa_graph
from sdpa_graph.backends import driver
from sdpa_graph.bench.cases import Case, Mask, Pass, Shape
from sdpa_graph.bench.graphs import declare

SHAPE = Shape(2, 32, 8, 4096, 128, Mask.CAUSAL, 128**-0.5)


def main() -> None:
    # Nothing has waited yet, so the processor's time is the time since Python started.
    start_up = time.thread_time()
    gpu = driver.present_device()
    # Any program that has tensors on the GPU has already paid for its context.
    with driver.driver().current(gpu.ordinal) if gpu else nullcontext():
        start = time.perf_counter()
        for kind in (Pass.BF16_FORWARD, Pass.BF16_BACKWARD):
            declare(sdpa_graph, Case(kind, SHAPE))[0].build()
        seconds = time.perf_counter() - start
    print(json.dumps([seconds, start_up + seconds]))


if __name__ == "__main__":
    main()
