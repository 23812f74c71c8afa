"""Worker processes that compile side by side, and have the GPU to themselves while they time.

A library compiles inside its first call and then launches with no warning, so a lock on the GPU
would have to be held through every compilation. Instead the other workers are suspended while one
times. A worker that raises, dies or hangs is replaced, and costs only the job that it was on.
"""

import ctypes
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Self

_COMPILING_SECONDS, _RUNNING_SECONDS = 600.0, 30.0
_DRAINING_SECONDS = 0.03  # for what the suspended workers had queued on the GPU
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Crash:
    """Stands for the result of a job that did not finish."""

    reason: str
    suspect: str | None  # whose code was running


@dataclass(frozen=True)
class _Status:
    suspect: str | None = None
    is_compiling: bool = True
    is_alone: bool = False


class Supervisor:
    """A job's line to its pool. Outside a pool it does nothing."""

    def __init__(self, pipe: Connection | None = None) -> None:
        self._pipe, self._status = pipe, _Status()

    @contextmanager
    def watching(self, suspect: str, is_compiling: bool = False) -> Iterator[None]:
        """If the job raises, dies or hangs in here, `suspect` gets the blame."""
        outer = self._status
        self._report(_Status(suspect, is_compiling, outer.is_alone))
        yield
        self._report(outer)

    @contextmanager
    def alone(self) -> Iterator[None]:
        self._report(_Status(is_compiling=False, is_alone=True))
        if self._pipe:
            self._pipe.recv()
            time.sleep(_DRAINING_SECONDS)
        yield
        self._report(_Status())

    def _report(self, status: _Status) -> None:
        self._status = status
        if self._pipe:
            self._pipe.send(status)


# Jobs and their results must pickle.
Job = Callable[[Supervisor], Any]


def _serve(pipe: Connection) -> None:
    # Or a suspended worker would outlive a command that is killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with suppress(EOFError, KeyboardInterrupt):  # the command has ended
        while job := pipe.recv():
            try:
                pipe.send(job(Supervisor(pipe)))
            except Exception as error:  # after a fault on the GPU, a process can run nothing more
                traceback.print_exc()
                first_line = str(error).strip().partition("\n")[0]
                pipe.send(Crash(f"{type(error).__name__}: {first_line}", None))
                return


class _Worker:
    def __init__(self) -> None:
        self.job: Job | None = None
        self.expect(_Status())
        # A forked process cannot use the GPU driver that its parent has started.
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end,), daemon=True)
        self.process.start()
        far_end.close()

    def expect(self, status: _Status) -> None:
        seconds = _COMPILING_SECONDS if status.is_compiling else _RUNNING_SECONDS
        self.status, self.deadline = status, time.monotonic() + seconds

    def send(self, message: object) -> None:
        with suppress(OSError):  # its death shows when the pipe is next read
            self.pipe.send(message)

    def receive(self) -> object:
        if not self.pipe.poll():
            return Crash("it hung, and its process was ended", None)
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(1)
            return Crash(f"its process died with status {self.process.exitcode}", None)

    def signal(self, number: int) -> None:
        if self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, number)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Pool:
    def __init__(self, size: int) -> None:
        self.jobs: deque[Job] = deque()
        self._size, self._workers = size, list[_Worker]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.signal(signal.SIGKILL)
        for worker in self._workers:
            worker.stop()

    def results(self) -> Iterator[tuple[Job, Any]]:
        """Each job with its result or its `Crash`, as they finish. Jobs may be added meanwhile."""
        while busy := self._assign():
            worker, message = self._next_message(busy)
            if isinstance(message, _Status) and message.is_alone:
                worker.expect(message)
                message = self._leave_alone(worker)
            if isinstance(message, _Status):
                worker.expect(message)
                continue
            job, worker.job = worker.job, None
            if isinstance(message, Crash):
                message = Crash(message.reason, worker.status.suspect)
                worker.stop()
                self._workers.remove(worker)
            assert job
            yield job, message

    def _assign(self) -> list[_Worker]:
        idle = [worker for worker in self._workers if not worker.job]
        while self.jobs and (idle or len(self._workers) < self._size):
            if not idle:
                self._workers.append(_Worker())
            worker = idle.pop() if idle else self._workers[-1]
            worker.job = self.jobs.popleft()
            worker.expect(_Status())
            worker.send(worker.job)
        return [worker for worker in self._workers if worker.job]

    def _next_message(self, workers: list[_Worker]) -> tuple[_Worker, object]:
        soonest = min(workers, key=lambda worker: worker.deadline)
        patience = soonest.deadline - time.monotonic()
        ready = wait([worker.pipe for worker in workers], patience) if patience > 0 else []
        worker = next((x for x in workers if x.pipe in ready), soonest)
        return worker, worker.receive()

    def _leave_alone(self, worker: _Worker) -> object:
        """Returns its first message after that."""
        others, start = [x for x in self._workers if x is not worker], time.monotonic()
        for other in others:
            other.signal(signal.SIGSTOP)
        worker.send(None)
        while isinstance(message := self._next_message([worker])[1], _Status) and message.is_alone:
            worker.expect(message)
        if isinstance(message, Crash):
            worker.signal(signal.SIGKILL)
        for other in others:
            other.signal(signal.SIGCONT)
            other.deadline += time.monotonic() - start
        return message
