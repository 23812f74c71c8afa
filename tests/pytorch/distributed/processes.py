"""A group of processes on loopback that starts once, and then runs any function on every rank."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

TIME_LIMIT = 600
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_SLOW_IMPORTS = [
    *("pytest", "sdpa_graph.pytorch.distributed.dtensor"),
    *("torch._dynamo", "torch._inductor.compile_fx", "sdpa_graph.backends.triton.interpreter"),
]


class Processes:
    def __init__(self, size, backend="gloo"):
        self.size, self._backend = size, backend
        self._workers, self._pipes = [], []

    def run(self, function, *args):
        """Each rank's result. After a failure the ranks may be out of step, so they start anew."""
        if not self._workers:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send((function, args))
            return self._results()
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for worker in self._workers:
            worker.kill()
            worker.join()
        if self._workers:
            self._folder.cleanup()
        self._workers, self._pipes = [], []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        # Forks share one import of torch, but an import may touch CUDA, which no fork survives.
        context = multiprocessing.get_context(
            "spawn" if torch.cuda.is_available() else "forkserver"
        )
        context.set_forkserver_preload(_SLOW_IMPORTS)
        for rank in range(self.size):
            near, far = context.Pipe()
            settings = far, f"file://{self._folder.name}/store", self._backend, rank, self.size
            self._workers.append(context.Process(target=_serve, args=settings, daemon=True))
            self._workers[-1].start()
            self._pipes.append(near)
            far.close()

    def _results(self):
        results, deadline = {}, time.monotonic() + TIME_LIMIT
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"{len(waiting)} ranks gave no result in {TIME_LIMIT} s"
            for pipe in ready:
                failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                assert not failure, f"on rank {self._pipes.index(pipe)}:\n{failure}"
        return [results[pipe] for pipe in self._pipes]


def _serve(pipe, store, backend, rank, size):
    os.environ |= LOOPBACK
    gc.freeze()  # a collection would copy every page of the imports
    torch.set_num_threads(1)
    dist.init_process_group(backend, store, timedelta(seconds=TIME_LIMIT), size, rank)
    while True:
        try:
            function, args = pipe.recv()
            reply = pickle.dumps((None, function(*args)))
        except EOFError:
            return
        except BaseException:  # pytest's failures are not Exceptions
            reply = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)
