"""The parent's side of one worker process: starting it, and telling it only what is new."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import signal
import socket
import weakref
from collections.abc import Hashable
from typing import Any

import cloudpickle

from keras_h5seq import system
from keras_h5seq.workers import child
from keras_h5seq.workers.job import Job
from keras_h5seq.workers.messages import AddJob, AddSlot, DropJob, Make, Reply
from keras_h5seq.workers.serialization import SerializedJob
from keras_h5seq.workers.slots import Slot


@dataclasses.dataclass(eq=False)
class PooledJob:
    """A job as the pool holds it.

    Attributes:
        job: None once its loop is over, so that the pool does not keep the loader alive.
        serialized: None if the job cannot be pickled, and must be inherited by a fork.
    """

    id: int
    job: Job | None
    serialized: SerializedJob | None
    count: int


@dataclasses.dataclass(eq=False)
class Task:
    """One batch. `reply` is the worker's answer, or the exception to raise in its place."""

    pooled: PooledJob
    number: int
    slot: Slot | None = None
    reply: Reply | Exception | None = None
    is_cancelled: bool = False
    deaths: int = 0


class Worker:
    def __init__(self, context: Any, pooled_jobs: list[PooledJob]) -> None:
        is_fork = context.get_start_method() == "fork"
        inherited = pooled_jobs if is_fork else []
        jobs = {each.id: each.job for each in inherited if each.serialized is None}
        self._pieces = {
            k: v for each in inherited if each.serialized for k, v in each.serialized.pieces.items()
        }
        self.tasks: collections.deque[Task] = collections.deque()
        self.is_ready = False
        self._jobs, self._slots = set(jobs), set[int]()
        self.connection, theirs = context.Pipe()
        self._descriptors: socket.socket | None
        # Not `send_handle`: on macOS, and from Python 3.14, that waits for an acknowledgement.
        self._descriptors, their_descriptors = (
            (None, None) if system.IS_WINDOWS else socket.socketpair()
        )
        with theirs, their_descriptors or contextlib.nullcontext():
            arguments = theirs, their_descriptors, jobs, self._pieces, is_fork
            self.process = context.Process(
                target=child.serve, args=arguments, name="keras_h5seq worker", daemon=True
            )
            self.process.start()
        # The pieces own the temporary files, which so outlive the process that may write them.
        ends = self.connection, self._descriptors
        self.stop = weakref.finalize(self, _stop, self.process, ends, os.getpid(), self._pieces)

    def give(self, task: Task, pieces_in_use: set[Hashable]) -> None:
        pooled, serialized, slot = task.pooled, task.pooled.serialized, task.slot
        self.tasks.append(task)
        with contextlib.suppress(ConnectionError):  # the process has died, which the pool will find
            if pooled.id not in self._jobs and serialized:
                new = {k: v for k, v in serialized.pieces.items() if k not in self._pieces}
                for key in self._pieces.keys() - pieces_in_use:
                    del self._pieces[key]
                self._pieces.update(new)
                self.connection.send(
                    AddJob(pooled.id, serialized.body, cloudpickle.dumps(new, 5), set(self._pieces))
                )
                self._jobs.add(pooled.id)
            if slot and self._descriptors and slot.number not in self._slots:
                socket.send_fds(self._descriptors, [b"."], [slot.descriptor])
                self.connection.send(AddSlot(slot.number))
                self._slots.add(slot.number)
            self.connection.send(Make(pooled.id, task.number, slot.number if slot else None))

    def drop(self, job: int) -> None:
        if job in self._jobs:
            self._jobs.remove(job)
            with contextlib.suppress(ConnectionError):
                self.connection.send(DropJob(job))

    def cause_of_death(self) -> str:
        self.process.join(1)
        status = self.process.exitcode
        self.stop()
        if status is None or status >= 0:
            return f"exit status {status}"
        with contextlib.suppress(ValueError):
            return signal.Signals(-status).name
        return f"signal {-status}"


def _stop(process: Any, ends: tuple[Any, ...], parent: int, pieces: object) -> None:
    if os.getpid() == parent:  # a fork inherits the finalizer
        process.kill()
        process.join()
        for end in filter(None, ends):
            end.close()
