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
    """A running process, with the tasks that it has been given and has not yet answered."""

    def __init__(self, context: Any, pooled_jobs: list[PooledJob]) -> None:
        is_fork = context.get_start_method() == "fork"
        inherited_jobs = {}
        self._pieces: dict[Hashable, Any] = {}
        if is_fork:
            for pooled in pooled_jobs:
                if pooled.serialized:
                    self._pieces.update(pooled.serialized.pieces)
                else:
                    inherited_jobs[pooled.id] = pooled.job
        self.tasks: collections.deque[Task] = collections.deque()
        self.is_ready = False
        self._known_jobs = set(inherited_jobs)
        self._known_slots: set[int] = set()

        self.connection, their_connection = context.Pipe()
        # Not `send_handle`: on macOS, and from Python 3.14, that waits for an acknowledgement.
        self._descriptors: socket.socket | None = None
        their_descriptors = None
        if not system.IS_WINDOWS:
            self._descriptors, their_descriptors = socket.socketpair()
        with their_connection, their_descriptors or contextlib.nullcontext():
            arguments = (their_connection, their_descriptors, inherited_jobs, self._pieces, is_fork)
            self.process = context.Process(
                target=child.serve, args=arguments, name="keras_h5seq worker", daemon=True
            )
            ends = (self.connection, self._descriptors)
            self.stop = weakref.finalize(self, _stop, self.process, ends, os.getpid())
            try:
                self.process.start()
            except BaseException:
                self.stop()
                raise

    def give(self, task: Task, pieces_in_use: set[Hashable]) -> None:
        """Ask for a batch, after sending its job and its slot if the worker lacks them."""
        pooled = task.pooled
        self.tasks.append(task)
        with contextlib.suppress(ConnectionError):  # the process has died, which the pool will find
            if pooled.id not in self._known_jobs and pooled.serialized:
                self._send_job(pooled.id, pooled.serialized, pieces_in_use)
            slot_number = None
            if slot := task.slot:
                self._send_slot_if_new(slot)
                slot_number = slot.number
            self.connection.send(Make(pooled.id, task.number, slot_number))

    def drop(self, job: int) -> None:
        if job in self._known_jobs:
            self._known_jobs.remove(job)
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

    def _send_job(self, job: int, serialized: SerializedJob, pieces_in_use: set[Hashable]) -> None:
        new = {key: piece for key, piece in serialized.pieces.items() if key not in self._pieces}
        for key in self._pieces.keys() - pieces_in_use:
            del self._pieces[key]
        self._pieces.update(new)
        pickled = cloudpickle.dumps(new, protocol=5)
        self.connection.send(AddJob(job, serialized.body, pickled, set(self._pieces)))
        self._known_jobs.add(job)

    def _send_slot_if_new(self, slot: Slot) -> None:
        if self._descriptors and slot.number not in self._known_slots:
            socket.send_fds(self._descriptors, [b"."], [slot.descriptor])
            self.connection.send(AddSlot(slot.number))
            self._known_slots.add(slot.number)


def _stop(process: Any, ends: tuple[Any, ...], parent: int) -> None:
    if os.getpid() == parent:  # a fork inherits the finalizer
        if process.pid is not None:
            process.kill()
            process.join()
        for end in filter(None, ends):
            end.close()
