"""Worker processes that build side by side, and take turns at the GPU.

A worker that raises, dies or hangs is replaced, and costs only the job that it was on.
"""

import multiprocessing
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from multiprocessing.connection import Connection, wait
from typing import Any, Self

# Called with what the worker's setup returned. Jobs and their results must pickle.
Job = Callable[[Any], Any]

_TURN_SECONDS, _BUILD_SECONDS, _EXIT_SECONDS = 30.0, 300.0, 5.0


@dataclass(frozen=True)
class Loss:
    """Stands for the result of a job that did not finish."""

    reason: str
    suspect: str | None = None  # whose code was running


@dataclass(frozen=True)
class _Suspect:
    name: str | None


class _Signal(Enum):
    WANTS_GPU = auto()
    LEAVES_GPU = auto()


class Turn:
    """Sole use of the GPU, as a context. A process with no crew always has it."""

    def __init__(self, pipe: Connection | None = None) -> None:
        self._pipe = pipe

    def take(self) -> None:
        if self._pipe:
            self._pipe.send(_Signal.WANTS_GPU)
            self._pipe.recv()

    def give_back(self) -> None:
        if self._pipe:
            self._pipe.send(_Signal.LEAVES_GPU)

    @contextmanager
    def suspecting(self, name: str) -> Iterator[None]:
        """If the job is lost in here, `name` gets the blame."""
        if self._pipe:
            self._pipe.send(_Suspect(name))
        yield
        if self._pipe:
            self._pipe.send(_Suspect(None))

    def __enter__(self) -> None:
        self.take()

    def __exit__(self, *_: object) -> None:
        self.give_back()


def _serve(setup: Callable[[Turn], object], pipe: Connection) -> None:
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):  # the command has ended
        try:
            state = setup(Turn(pipe))
            while True:
                pipe.send(pipe.recv()(state))
        except (EOFError, ConnectionError):
            raise
        except Exception as error:
            # After a fault on the GPU, a process can run nothing more.
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            pipe.send(Loss(f"{type(error).__name__}: {first_line}"))


class _Worker:
    def __init__(self, setup: Callable[[Turn], object], lane: str) -> None:
        self.lane = lane
        self.chain: deque[Job] = deque()  # the first is running
        self.deadline: float | None = None
        self.suspect: str | None = None
        # A forked process cannot use the GPU driver that its parent has started.
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(setup, far_end), daemon=True)
        self.process.start()
        far_end.close()

    def send(self, message: object, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        with suppress(OSError):  # its death shows when the pipe is next read
            self.pipe.send(message)

    def receive(self) -> object:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(1)
            return Loss(f"its process died with status {self.process.exitcode}")

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Crew:
    """`lanes` gives the number of workers for each kind of job. Earlier lanes get the GPU first."""

    def __init__(self, setup: Callable[[Turn], object], lanes: Mapping[str, int]) -> None:
        self._setup = setup
        self._chains: dict[str, deque[Sequence[Job]]] = {lane: deque() for lane in lanes}
        self._workers = [_Worker(setup, lane) for lane, size in lanes.items() for _ in range(size)]
        self._gpu_queue: list[_Worker] = []  # the first has the GPU

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # An idle worker ends by itself once its pipe is closed, and so tidies up.
        for worker in self._workers:
            worker.pipe.close()
        for worker in self._workers:
            worker.process.join(0 if worker.chain else _EXIT_SECONDS)
            worker.stop()

    def submit(self, lane: str, chain: Sequence[Job]) -> None:
        """One worker takes all of a chain's jobs, so that they can share what it has cached."""
        self._chains[lane].append(chain)

    def results(self) -> Iterator[tuple[Job, Any]]:
        """Each job with its result, as they finish. More may be submitted meanwhile."""
        while busy := self._busy_workers():
            soonest = min(worker.deadline for worker in busy if worker.deadline)
            ready = wait([worker.pipe for worker in busy], max(soonest - time.monotonic(), 0))
            now = time.monotonic()
            for worker in busy:
                if worker.pipe in ready:
                    message = worker.receive()
                elif worker.deadline and worker.deadline <= now:
                    message = Loss("it hung, and its process was ended")
                else:
                    continue
                if isinstance(message, _Signal):
                    self._signalled(worker, message)
                elif isinstance(message, _Suspect):
                    worker.suspect = message.name
                else:
                    if isinstance(message, Loss):
                        message = replace(message, suspect=worker.suspect)
                    yield self._finished(worker, message), message

    def _busy_workers(self) -> list[_Worker]:
        for worker in self._workers:
            if not worker.chain and self._chains[worker.lane]:
                worker.chain.extend(self._chains[worker.lane].popleft())
                worker.send(worker.chain[0], _BUILD_SECONDS)
        return [worker for worker in self._workers if worker.chain]

    def _signalled(self, worker: _Worker, signal: _Signal) -> None:
        if signal is _Signal.LEAVES_GPU:
            worker.deadline = time.monotonic() + _BUILD_SECONDS
            self._leave_queue(worker)
            return
        worker.deadline = None
        self._gpu_queue.append(worker)
        lanes = [*self._chains]
        self._gpu_queue[1:] = sorted(self._gpu_queue[1:], key=lambda x: lanes.index(x.lane))
        if len(self._gpu_queue) == 1:
            worker.send(None, _TURN_SECONDS)

    def _leave_queue(self, worker: _Worker) -> None:
        had_gpu = self._gpu_queue[0] is worker
        self._gpu_queue.remove(worker)
        if had_gpu and self._gpu_queue:
            self._gpu_queue[0].send(None, _TURN_SECONDS)

    def _finished(self, worker: _Worker, result: object) -> Job:
        job, worker.deadline = worker.chain.popleft(), None
        if isinstance(result, Loss):
            worker.stop()
            if worker in self._gpu_queue:
                self._leave_queue(worker)
            if worker.chain:
                self._chains[worker.lane].appendleft(worker.chain)
            self._workers[self._workers.index(worker)] = _Worker(self._setup, worker.lane)
        elif worker.chain:
            worker.send(worker.chain[0], _BUILD_SECONDS)
        return job
