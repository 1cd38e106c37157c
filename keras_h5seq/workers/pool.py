"""Worker processes that last from epoch to epoch, and are replaced when they die.

The pool has no thread of its own: whoever waits for a batch collects the answers.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import multiprocessing
import multiprocessing.connection
import threading
import time
import weakref
from collections.abc import Hashable, Iterator
from concurrent.futures import CancelledError
from typing import Any

import psutil

from keras_h5seq import notify, waits
from keras_h5seq.workers.draws import CallTrace
from keras_h5seq.workers.failures import WorkerFailure
from keras_h5seq.workers.job import Job, NeedsThreads, ProcessesFailed
from keras_h5seq.workers.messages import Ready, Skipped
from keras_h5seq.workers.serialization import SerializedJob
from keras_h5seq.workers.slots import PackedBatch, Slots
from keras_h5seq.workers.worker import PooledJob, Task, Worker

_POLL_SECONDS = 0.05
# If a fork's batch takes this long, the consumer makes it too, to see whether the fork hangs.
_PATIENCE_SECONDS = 3
# Training, validation and a callback's `predict` take turns, and each keeps its pieces.
_RECENT_JOBS = 4
# A worker that uses less of a core than this, in per cent, over so many seconds, is idle.
_IDLE_PERCENT = 10
_IDLE_SECONDS = 0.3


class Pool:
    """Worker processes that were all started by one `method`, and the batches asked of them."""

    def __init__(self, method: str) -> None:
        self._context = multiprocessing.get_context(method)
        self._lock = threading.RLock()
        self._workers: list[Worker] = []
        self._pooled_jobs: weakref.WeakSet[PooledJob] = weakref.WeakSet()
        self._ended_jobs: collections.deque[int] = collections.deque()
        self._recent_pieces: collections.deque[set[Hashable]]
        self._recent_pieces = collections.deque(maxlen=_RECENT_JOBS)
        self._unassigned: collections.deque[Task] = collections.deque()
        self._slots = Slots()
        self._job_ids = itertools.count()
        self._warnings: list[str] = []
        self._patience = _PATIENCE_SECONDS if method == "fork" else math.inf

    def accept(self, job: Job, serialized: SerializedJob | None, count: int) -> PooledJob:
        """Take on a job for `count` workers. `serialized` is None if it cannot be pickled."""
        with self._exclusively():
            pooled = PooledJob(next(self._job_ids), job, serialized, count)
            self._pooled_jobs.add(pooled)
            if serialized is None:  # only a new fork can have it
                self._stop_all()
            else:
                self._recent_pieces.append(set(serialized.pieces))
            self._start_workers(count)
        return pooled

    def forget(self, pooled: PooledJob) -> None:
        """End a job. It takes no lock, since the garbage collector may call it in mid-message."""
        pooled.job = None
        self._ended_jobs.append(pooled.id)

    def submit(self, pooled: PooledJob, number: int) -> Task:
        task = Task(pooled, number)
        with self._exclusively():
            self._unassigned.append(task)
            self._assign()
        return task

    def result(self, task: Task, most_lent: int) -> Any:
        """Wait for a batch. Beyond `most_lent` batches in shared memory, it is copied."""
        began = time.monotonic()
        wait = waits.Wait()
        while task.reply is None:
            wait.check()
            self._collect()
            waited = time.monotonic() - began
            job = task.pooled.job
            is_late = task.reply is None and waited > self._patience
            if is_late and (job is None or job.runs_user_code()):
                return self._make_here(task, waited)
        while self._warnings:
            notify.warn(self._warnings.pop(0))
        if isinstance(task.reply, Exception):
            raise task.reply
        if isinstance(task.reply, WorkerFailure):
            raise task.reply.rebuilt()
        if isinstance(task.reply, Skipped):
            raise CancelledError
        slot = task.slot
        task.slot = None
        return self._slots.unpack(task.reply, slot, most_lent)

    def cancel(self, task: Task) -> None:
        task.is_cancelled = True
        if task.reply is not None:
            self._free_slot(task)

    def close(self) -> None:
        """End the processes. A loop that is still under way starts others."""
        with self._lock:
            self._stop_all()
            self._slots = Slots()

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except BaseException:  # Ctrl-C may have cut a message in two
                self._stop_all()
                raise

    def _make_here(self, task: Task, waited: float) -> Any:
        """Make a late batch in this process, which shows whether its fork can ever finish it.

        A backend's threads do not survive a fork, and code that waits for them waits for ever.
        """
        self.cancel(task)
        job = task.pooled.job
        if job is None:
            raise CancelledError
        began = time.monotonic()
        trace = CallTrace(lambda: job(task.number))
        self._collect()
        if trace.backend and task.reply is None and self._is_worker_idle(task):
            raise NeedsThreads(
                f"A forked worker hangs inside {trace.backend}, whose threads do not survive a "
                "fork: `preprocess` uses keras.ops, a Keras layer or the backend itself."
            )
        self._patience = 2 * (waited + time.monotonic() - began)  # batches are just slow
        return trace.batch

    def _is_worker_idle(self, task: Task) -> bool:
        """Whether the worker that has this task uses no processor time for a moment."""
        worker = next((worker for worker in self._workers if task in worker.tasks), None)
        if worker is None:
            return False
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(worker.process.pid)
            return bool(process.cpu_percent(_IDLE_SECONDS) < _IDLE_PERCENT)
        return False

    def _start_workers(self, count: int) -> None:
        while len(self._workers) < count:
            live_jobs = [pooled for pooled in self._pooled_jobs if pooled.job is not None]
            with waits.interrupts_put_off():  # until the new process is on the list
                self._workers.append(Worker(self._context, live_jobs))

    def _assign(self) -> None:
        """Tell the workers of the jobs that have ended, and give each task to the least busy."""
        while self._ended_jobs:
            job = self._ended_jobs.popleft()
            for worker in self._workers:
                worker.drop(job)
        while self._unassigned:
            task = self._unassigned[0]  # it stays in the queue if starting a worker fails
            pooled = task.pooled
            if task.is_cancelled or pooled.job is None:
                task.reply = Skipped()
                self._unassigned.popleft()
                continue
            self._start_workers(pooled.count)
            task.slot = self._slots.acquire()
            least_busy = min(self._workers[: pooled.count], key=lambda worker: len(worker.tasks))
            pieces_in_use = set[Hashable]().union(*self._recent_pieces)
            if pooled.serialized:
                pieces_in_use.update(pooled.serialized.pieces)
            least_busy.give(self._unassigned.popleft(), pieces_in_use)

    def _collect(self) -> None:
        """Wait a moment for replies, take in those that have come, and notice dead workers."""
        with self._exclusively():
            self._assign()
            busy = {worker.connection: worker for worker in self._workers if worker.tasks}
        try:
            ready = multiprocessing.connection.wait(busy, _POLL_SECONDS)
        except (OSError, ValueError):  # another thread has closed one
            return
        with self._exclusively():
            for connection, worker in busy.items():
                if worker not in self._workers:
                    continue
                if connection in ready:
                    self._receive(worker)
                elif not worker.process.is_alive():  # a process that it started may hold its pipe
                    self._receive(worker)
                    if worker in self._workers:
                        self._handle_death(worker)

    def _receive(self, worker: Worker) -> None:
        try:
            while worker.connection.poll():
                reply = worker.connection.recv()
                if isinstance(reply, Ready):
                    worker.is_ready = True
                    continue
                task = worker.tasks.popleft()
                task.reply = reply
                if task.is_cancelled or not isinstance(reply, PackedBatch):
                    self._free_slot(task)
        except (EOFError, OSError):
            self._handle_death(worker)

    def _handle_death(self, worker: Worker) -> None:
        """Give a dead worker's tasks to others, unless the first has now killed two."""
        cause = worker.cause_of_death()
        task = next(iter(worker.tasks), None)
        self._stop_worker(worker)
        if task is None or task.is_cancelled:
            return
        job = task.pooled.job
        if job is None:
            return
        task.deaths += 1
        if task.deaths > 1:
            self._unassigned.remove(task)
            task.reply = _death_error(job.describe(task.number), cause, worker.is_ready)
        elif cause != "SIGINT" and (worker.is_ready or cause.startswith("SIG")):
            # Ctrl-C reaches the workers too, and ends them by design.
            self._warnings.append(
                f"A worker process died ({cause}) and was replaced; no batch is lost. If the "
                "system killed it for memory, lower `workers` or `max_queue_size`."
            )

    def _stop_worker(self, worker: Worker) -> None:
        worker.stop()
        self._workers.remove(worker)
        for task in worker.tasks:
            self._free_slot(task)
        self._unassigned += worker.tasks

    def _stop_all(self) -> None:
        for worker in list(self._workers):
            self._stop_worker(worker)

    def _free_slot(self, task: Task) -> None:
        if slot := vars(task).pop("slot", None):  # in one step, as two threads may be at it
            self._slots.release(slot)


def _death_error(batch: str, cause: str, had_started: bool) -> RuntimeError:
    if not had_started:
        return ProcessesFailed(
            f"Worker processes die as they start ({cause}). Unless they are forked, they import "
            'the main script, so start training under `if __name__ == "__main__":`, or use threads.'
        )
    return RuntimeError(
        f"A worker process died twice ({cause}) while making "
        f"{batch}. Read that batch as loader[index] to find a "
        "crash in native code; if the system killed it for memory, lower `batch_size`, `workers` "
        "or `max_queue_size`."
    )


class ProcessRunner:
    """A pool at the service of one job."""

    def __init__(self, pool: Pool, pooled: PooledJob, depth: int) -> None:
        self._pool = pool
        self._pooled = pooled
        self._depth = depth

    def submit(self, number: int) -> _PooledFuture:
        return _PooledFuture(self._pool, self._pool.submit(self._pooled, number), self._depth)

    def close(self) -> None:
        self._pool.forget(self._pooled)


class _PooledFuture:
    def __init__(self, pool: Pool, task: Task, depth: int) -> None:
        self._pool = pool
        self._task = task
        self._depth = depth

    def result(self) -> Any:
        return self._pool.result(self._task, most_lent=self._depth + 1)

    def cancel(self) -> None:
        self._pool.cancel(self._task)
