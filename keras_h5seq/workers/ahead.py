"""Keeping workers busy on the batches that the consumer will probably ask for next."""

from __future__ import annotations

import dataclasses
import sys
import threading
import weakref
from concurrent.futures import CancelledError
from typing import Any

from keras_h5seq import notify, waits
from keras_h5seq.workers import auto
from keras_h5seq.workers.job import BatchFuture, Job, NeedsThreads, ProcessesFailed, Runner, Workers
from keras_h5seq.workers.manager import WorkerManager


class ReadAhead:
    """One pass over a job. Any batch may be taken at any time; ascending order is fast.

    Args:
        kind: Equal for jobs on which `workers="auto"` should choose alike.
    """

    def __init__(self, manager: WorkerManager, job: Job, workers: Workers, kind: object) -> None:
        self._manager = manager
        self._job = job
        self._kind = kind
        self._is_auto = workers.count == "auto"
        self._made: dict[int, Any] = {}  # the batches that were made in choosing the workers
        if self._is_auto:
            workers, self._made = auto.choose(manager, job, kind, workers.depth)
        self._workers = workers
        self._lock = threading.Lock()
        self._futures: dict[int, BatchFuture] = {}
        # It holds one runner or none. It is a list so that the finalizer sees a replacement.
        self._runners: list[Runner] = []
        if not workers.is_alone:
            self._start_runner()
        self._finalizer = weakref.finalize(self, _abandon, self._futures, self._runners)

    @property
    def has_workers(self) -> bool:
        return bool(self._runners)

    @property
    def has_processes(self) -> bool:
        return self._workers.has_processes and self._manager.can_use_processes

    @property
    def workers(self) -> Workers:
        """The workers in use, after `workers="auto"` has chosen or threads have taken over."""
        return dataclasses.replace(self._workers, is_processes=self.has_processes)

    def take(self, number: int, end: int = sys.maxsize) -> Any:
        """Batch `number`. Workers go on to later batches, but only to those before `end`."""
        if not self._runners:
            if number in self._made:
                return self._made.pop(number)
            return self._job(number)
        runners = self._runners[:]
        wait = waits.Wait()
        try:
            with self._lock:
                self._request(number, end)
                if number in self._made:
                    return self._made.pop(number)
                future = self._futures.pop(number, None)
            if future:
                return _wait_for(future)
        except CancelledError:
            wait.check()  # if it was not Ctrl-C or an exit, another thread has closed the runner
        except ProcessesFailed as error:
            if not (self._is_auto or isinstance(error, NeedsThreads)):
                raise
            self._switch_to_threads(runners, str(error).partition("\n")[0])
        return self.take(number, end)

    def resend_job(self) -> None:
        """Give worker processes the job as it is now. What they have made ahead is dropped."""
        with self._lock:
            if self._runners and self.has_processes:
                _abandon(self._futures, self._runners)
                self._start_runner()

    def close(self) -> None:
        """Stop reading ahead. What is taken after this is made on the spot."""
        with self._lock:
            self._finalizer()

    def _start_runner(self) -> None:
        self._runners.append(self._manager.runner(self._job, self._workers, self._kind))

    def _switch_to_threads(self, failed: list[Runner], reason: str) -> None:
        with self._lock:
            is_news = self._manager.can_use_processes
            if self._runners == failed:
                _abandon(self._futures, self._runners)
                self._manager.stop_using_processes()
                self._start_runner()
        if is_news:
            notify.warn(
                f"Threads take over from the worker processes, and no batch is lost. {reason}"
            )

    def _request(self, first: int, end: int) -> None:
        """Have the workers make batch `first` and those after it, and cancel all others."""
        end = min(end, first + self._workers.depth + 1, len(self._job))
        wanted = range(first, max(first + 1, end))
        for number in [number for number in self._futures if number not in wanted]:
            self._futures.pop(number).cancel()
        for runner in self._runners:
            for number in wanted:
                if number not in self._futures and number not in self._made:
                    self._futures[number] = runner.submit(number)


def _wait_for(future: BatchFuture) -> Any:
    try:
        return future.result()
    except BaseException:
        future.cancel()
        raise


def _abandon(futures: dict[int, BatchFuture], runners: list[Runner]) -> None:
    while futures:
        _, future = futures.popitem()
        future.cancel()
    while runners:
        runners.pop().close()
