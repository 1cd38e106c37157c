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
from keras_h5seq.workers.forks import DeadlockWatch
from keras_h5seq.workers.job import Job
from keras_h5seq.workers.parcel import Parcel
from keras_h5seq.workers.slots import Slot


@dataclasses.dataclass(eq=False)
class Order:
    """A job as the pool holds it. It has no parcel if it cannot be pickled, and must be forked."""

    id: int
    job: Job
    parcel: Parcel | None
    count: int


@dataclasses.dataclass(eq=False)
class Task:
    """One batch. `reply` is the worker's answer, or the exception to raise in its place."""

    order: Order
    number: int
    slot: Slot | None = None
    reply: Any = None
    is_cancelled: bool = False
    deaths: int = 0


class Worker:
    def __init__(self, context: Any, orders: list[Order]) -> None:
        is_fork = context.get_start_method() == "fork"
        inherited = orders if is_fork else []
        jobs = {order.id: order.job for order in inherited if order.parcel is None}
        pieces = {
            k: v for order in inherited if order.parcel for k, v in order.parcel.pieces.items()
        }
        self.tasks: collections.deque[Task] = collections.deque()
        self.is_ready = False
        self.watch = DeadlockWatch() if is_fork else None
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
        order, slot = task.order, task.slot
        if self.watch and not self.tasks:
            self.watch.reset()
        self.tasks.append(task)
        with contextlib.suppress(ConnectionError):  # it has died, which the pool will find
            if order.id not in self._jobs and order.parcel:
                new = {k: v for k, v in order.parcel.pieces.items() if k not in self._pieces}
                self._pieces = (self._pieces | new.keys()) & pieces_in_use
                self.connection.send(("pieces", cloudpickle.dumps(new, 5), self._pieces))
                self.connection.send(("job", order.id, order.parcel.body))
                self._jobs.add(order.id)
            if slot and slot.number not in self._slots:
                self.connection.send(("slot", slot.number))
                multiprocessing.reduction.send_handle(
                    self.connection, slot.descriptor, self.process.pid
                )
                self._slots.add(slot.number)
            self.connection.send(("make", order.id, task.number, slot and slot.number))

    def drop(self, order: Order) -> None:
        if order.id in self._jobs:
            self._jobs.remove(order.id)
            with contextlib.suppress(ConnectionError):
                self.connection.send(("drop", order.id))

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
