"""The threads and processes that one loader and all its views share."""

from __future__ import annotations

import multiprocessing
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from keras_h5seq import notify
from keras_h5seq.workers import serialization
from keras_h5seq.workers.job import Job, Runner, Setting
from keras_h5seq.workers.processes import Pool, Processes, ProcessesFailed


class WorkerManager:
    """Starts nothing until it is used. A copy in another process starts empty.

    Attributes:
        choices: What `workers="auto"` has chosen so far, for each kind of job.
        can_use_processes: False once they have failed at this loader's work.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._pools: dict[str, Pool] = {}
        self._executors: dict[int, ThreadPoolExecutor] = {}
        self.choices: dict[object, list[Setting]] = {}
        self.can_use_processes = True

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerManager, ()

    def runner(self, job: Job, setting: Setting) -> Runner:
        assert isinstance(setting.count, int)
        self._leave_parents_workers()
        may_have_children = not multiprocessing.current_process().daemon
        if not (setting.is_processes and self.can_use_processes and may_have_children):
            return _Threads(self, job, setting.count)
        method = start_method(job)
        try:
            packed = serialization.pack(job)
        except Exception as error:  # pickling raises whatever the object at fault chooses
            if method != "fork":
                raise ProcessesFailed(
                    f"Worker processes that are started by {method!r} need to pickle the loader, "
                    f"but that failed: {error}. Keep paths and H5Arrays in its attributes, not "
                    "open files or locks, or use threads."
                ) from error
            notify.log.info("Forking anew, since the loader cannot be pickled: %s", error)
            packed = None
        pool = self._pools.setdefault(method, Pool(method))
        return Processes(pool, pool.accept(job, packed, setting.count), setting.depth)

    def executor(self, count: int) -> ThreadPoolExecutor:
        self._leave_parents_workers()
        if count not in self._executors:
            self._executors[count] = ThreadPoolExecutor(count, "keras_h5seq")
        return self._executors[count]

    def close(self) -> None:
        self._leave_parents_workers()
        for pool in list(self._pools.values()):
            pool.close()
        while self._executors:
            self._executors.popitem()[1].shutdown()

    def _leave_parents_workers(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._pools, self._executors = os.getpid(), {}, {}


def start_method(job: Job) -> str:
    # Asked so as not to fix the choice, which the program may still want to make.
    chosen = job.start_method() or multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


class _Threads:
    def __init__(self, manager: WorkerManager, job: Job, count: int) -> None:
        self._manager, self._job, self._count = manager, job, count

    def submit(self, number: int) -> Future[Any]:
        return self._manager.executor(self._count).submit(self._job, number)

    def close(self) -> None:
        pass
