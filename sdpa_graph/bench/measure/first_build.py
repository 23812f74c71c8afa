"""A program that builds a forward and a backward graph, and prints the seconds that it took."""

import json
import time
from contextlib import nullcontext

import sdpa_graph
from sdpa_graph.backends import driver
from sdpa_graph.bench.entrants.declaration import Declaration
from sdpa_graph.bench.rows.drawing import shape


def main() -> None:
    # Nothing has waited yet, so the processor's time is the time since Python started.
    start_up = time.thread_time()
    gpu, problem = driver.present_device(), shape((32, 8, 128), 2, 4096, causal=True, layout="bhsd")
    # Any program that has tensors on the GPU has already paid for its context.
    with driver.driver().current(gpu.ordinal) if gpu else nullcontext():
        start = time.perf_counter()
        for is_backward in (False, True):
            Declaration(sdpa_graph, problem, is_backward).graph.build()
        seconds = time.perf_counter() - start
    print(json.dumps([seconds, start_up + seconds]))


if __name__ == "__main__":
    main()
