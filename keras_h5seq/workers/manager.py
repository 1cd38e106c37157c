"""The threads and processes that one loader and all its views share."""

from __future__ import annotations

import multiprocessing
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from keras_h5seq import notify, system, waits
from keras_h5seq.workers import serialization
from keras_h5seq.workers.draws import CallTrace
from keras_h5seq.workers.job import Job, ProcessesFailed, Runner, Workers
from keras_h5seq.workers.pool import Pool, ProcessRunner

_managers: weakref.WeakSet[WorkerManager] = weakref.WeakSet()


class WorkerManager:
    """Holds a loader's workers. It starts none until asked, and a copy in a process starts empty.

    Attributes:
        choices: What `workers="auto"` has chosen so far, for each kind of job.
        can_use_processes: False once they have failed at this loader's work.
        has_keras_draws: For each kind of job that was traced, whether it uses Keras's generators.
    """

    _closed: threading.Event
    _pools: dict[str, Pool]
    _executors: dict[int, waits.ThreadPool]

    def __init__(self) -> None:
        self.forget_workers()
        self.choices: dict[object, list[Workers]] = {}
        self.has_keras_draws: dict[object, bool] = {}
        self.can_use_processes = True
        _managers.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerManager, ()

    def runner(self, job: Job, workers: Workers, kind: object) -> Runner:
        """Threads or processes for a job, as `workers` asks and as far as they can be had."""
        assert isinstance(workers.count, int)
        if not (workers.is_processes and self.can_use_processes) or system.is_worker():
            return _ThreadRunner(self, job, workers.count, kind)
        method = start_method(job)
        try:
            serialized = serialization.pack(job)
        except Exception as error:  # pickling raises whatever the object at fault chooses
            if method != "fork":
                raise ProcessesFailed(
                    f"Worker processes that are started by {method!r} need to pickle the loader, "
                    f"but that failed: {error}. Keep paths and H5Arrays in its attributes, not "
                    "open files or locks, or use threads."
                ) from error
            notify.log.info("Forking anew, since the loader cannot be pickled: %s", error)
            serialized = None
        pool = self._pools.setdefault(method, Pool(method))
        return ProcessRunner(pool, pool.accept(job, serialized, workers.count), workers.depth)

    def submit(self, count: int, function: Callable[[int], Any], number: int) -> Future[Any]:
        """Run `function(number)` on a pool of so many threads."""
        with self._lock:
            if count not in self._executors:
                self._executors[count] = waits.ThreadPool(count, "keras_h5seq")
            with waits.cancelled_by(self._closed):
                return self._executors[count].submit(function, number)

    def stop_using_processes(self) -> None:
        self.can_use_processes = False
        for pool in list(self._pools.values()):
            pool.close()

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.close()
        with self._lock:
            executors = self._executors
            self._executors = {}
            self._closed.set()
            self._closed = threading.Event()
        for executor in executors.values():
            executor.shutdown()

    def forget_workers(self) -> None:
        self._lock = threading.Lock()
        self._closed = threading.Event()  # which cancels the threads' waits for servers
        self._pools = {}
        self._executors = {}


@system.after_fork
def _leave_the_parents_workers() -> None:
    for manager in list(_managers):
        manager.forget_workers()


def start_method(job: Job) -> str:
    """How the job's processes start. Asking leaves the program free to choose later."""
    chosen = job.start_method() or multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


class _ThreadRunner:
    """Threads at the service of one job.

    Keras's generators have no lock, so threads that use one at once can make the same draw. The
    first batch is traced to see whether the job does. If so, batches are made one at a time.
    """

    def __init__(self, manager: WorkerManager, job: Job, count: int, kind: object) -> None:
        self._manager = manager
        self._job = job
        self._count = count
        self._kind = kind
        self._runs_user_code = job.runs_user_code()
        self._lock = threading.Lock()

    def submit(self, number: int) -> Future[Any]:
        return self._manager.submit(self._count, self._make, number)

    def close(self) -> None:
        pass

    def _make(self, number: int) -> Any:
        has_keras_draws = self._manager.has_keras_draws
        if self._runs_user_code and has_keras_draws.get(self._kind) is not False:
            with self._lock:
                if self._kind not in has_keras_draws:
                    trace = CallTrace(lambda: self._job(number))
                    has_keras_draws[self._kind] = trace.has_keras_draw
                    return trace.batch
                if has_keras_draws[self._kind]:
                    return self._job(number)
        return self._job(number)
