"""The parent's side of one worker process: starting it, and telling it only what is new."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import multiprocessing.reduction
import os
import signal
import weakref
from collections.abc import Hashable
from typing import Any

import cloudpickle

from keras_h5seq.workers import child
from keras_h5seq.workers.forks import DeadlockDetector
from keras_h5seq.workers.job import Job
from keras_h5seq.workers.serialization import SerializedJob
from keras_h5seq.workers.slots import Slot


@dataclasses.dataclass(eq=False)
class PooledJob:
    """A job as the pool holds it. It has no parcel if it cannot be pickled, and must be forked."""

    id: int
    job: Job
    serialized: SerializedJob | None
    count: int


@dataclasses.dataclass(eq=False)
class Task:
    """One batch. `reply` is the worker's answer, or the exception to raise in its place."""

    pooled: PooledJob
    number: int
    slot: Slot | None = None
    reply: Any = None
    is_cancelled: bool = False
    deaths: int = 0


class Worker:
    def __init__(self, context: Any, pooled_jobs: list[PooledJob]) -> None:
        is_fork = context.get_start_method() == "fork"
        inherited = pooled_jobs if is_fork else []
        jobs = {pooled.id: pooled.job for pooled in inherited if pooled.serialized is None}
        pieces = {
            k: v
            for pooled in inherited
            if pooled.serialized
            for k, v in pooled.serialized.pieces.items()
        }
        self.tasks: collections.deque[Task] = collections.deque()
        self.is_ready = False
        self.watch = DeadlockDetector() if is_fork else None
        self._jobs, self._pieces, self._slots = set(jobs), set(pieces), set[int]()
        self.connection, theirs = context.Pipe()
        with theirs:
            arguments = theirs, jobs, pieces, self.watch and self.watch.pipe
            self.process = context.Process(
                target=child.serve, args=arguments, name="keras_h5seq worker", daemon=True
            )
            self.process.start()
        self.stop = weakref.finalize(self, _stop, self.process, self.connection, os.getpid())

    def give(self, task: Task, pieces_in_use: set[Hashable]) -> None:
        pooled, slot = task.pooled, task.slot
        if self.watch and not self.tasks:
            self.watch.reset()
        self.tasks.append(task)
        with contextlib.suppress(ConnectionError):  # it has died, which the pool will find
            if pooled.id not in self._jobs and pooled.serialized:
                new = {k: v for k, v in pooled.serialized.pieces.items() if k not in self._pieces}
                self._pieces = (self._pieces | new.keys()) & pieces_in_use
                self.connection.send(("pieces", cloudpickle.dumps(new, 5), self._pieces))
                self.connection.send(("job", pooled.id, pooled.serialized.body))
                self._jobs.add(pooled.id)
            if slot and slot.number not in self._slots:
                self.connection.send(("slot", slot.number))
                multiprocessing.reduction.send_handle(
                    self.connection, slot.descriptor, self.process.pid
                )
                self._slots.add(slot.number)
            self.connection.send(("make", pooled.id, task.number, slot and slot.number))

    def drop(self, pooled: PooledJob) -> None:
        if pooled.id in self._jobs:
            self._jobs.remove(pooled.id)
            with contextlib.suppress(ConnectionError):
                self.connection.send(("drop", pooled.id))

    def cause_of_death(self) -> str:
        self.process.join(1)
        status = self.process.exitcode
        self.stop()
        if status is None or status >= 0:
            return f"exit status {status}"
        with contextlib.suppress(ValueError):
            return signal.Signals(-status).name
        return f"signal {-status}"


def _stop(process: Any, connection: Any, parent: int) -> None:
    if os.getpid() == parent:
        process.kill()
        process.join()
        connection.close()
