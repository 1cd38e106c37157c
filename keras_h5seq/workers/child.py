"""The main loop of a worker process."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import queue
import signal
import socket
import sys
import threading
from collections.abc import Hashable
from typing import Any

from keras_h5seq import system
from keras_h5seq.workers import forks, serialization, slots
from keras_h5seq.workers.draws import GeneratorWatch, first_refusal
from keras_h5seq.workers.failures import WorkerFailure
from keras_h5seq.workers.job import Job
from keras_h5seq.workers.messages import (
    AddJob,
    AddSlot,
    DropJob,
    Make,
    Ready,
    Reply,
    Skipped,
    WorkerRequest,
)

_PARENT_CHECK_SECONDS = 0.5


def serve(
    connection: Any,
    descriptors: socket.socket | None,
    jobs: dict[int, Any],
    pieces: dict[Hashable, Any],
    is_fork: bool,
) -> None:
    """Answer the parent's requests until it ends.

    Args:
        descriptors: The socket on which the descriptors of slots arrive.
        jobs: In a fork, the jobs that cannot be pickled.
        pieces: In a fork, the pieces of the pickled jobs.
    """
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # the parent's handlers are not ours
        signal.signal(signal_number, signal.SIG_DFL)
    if is_fork:
        gc.disable()  # until the first job has frozen the parent's objects
        forks.let_go_of_locks()
        forks.keep_torch_to_one_thread()
    system.keep_freed_memory()
    serialization.received.update(pieces)
    inbox: queue.SimpleQueue[WorkerRequest] = queue.SimpleQueue()
    dropped: set[int] = set()
    threading.Thread(target=_listen, args=(connection, inbox, dropped), daemon=True).start()
    maker = _BatchMaker(jobs)
    known_slots: dict[int | None, slots.Slot] = {}
    with contextlib.suppress(OSError):  # the parent has gone
        connection.send(Ready())
        while True:
            match inbox.get():
                case Make(job) if job in dropped:
                    connection.send(Skipped())
                case Make(job, number, slot):
                    connection.send(maker.make(job, number, known_slots.get(slot)))
                case AddSlot(slot) if descriptors:
                    _, (descriptor,), _, _ = socket.recv_fds(descriptors, 1, 1)
                    known_slots[slot] = slots.Slot(descriptor)
                case AddJob(job, body, new_pieces, kept_pieces):
                    for key in serialization.received.keys() - kept_pieces:
                        del serialization.received[key]
                    serialization.received.update(pickle.loads(new_pieces))
                    jobs[job] = body
                case DropJob(job):
                    maker.drop(job)
                    dropped.discard(job)


class _BatchMaker:
    """Makes the batches of a worker's jobs. `jobs` holds each job, or its pickle, by its id."""

    def __init__(self, jobs: dict[int, Any]) -> None:
        self._given = jobs
        self._loaded: dict[int, Job] = {}
        self._watch = GeneratorWatch()
        self._is_frozen = False

    def make(self, job: int, number: int, slot: slots.Slot | None) -> Reply:
        try:
            if job not in self._loaded:
                self._loaded[job] = self._load(job)
            batch = self._loaded[job](number)
            self._watch.check(job)
            return slots.pack(batch, slot)
        except BaseException as error:
            return WorkerFailure.of(first_refusal(error))
        finally:
            with contextlib.suppress(Exception):  # the process is ended without a chance to flush
                sys.stdout.flush()

    def drop(self, job: int) -> None:
        self._given.pop(job, None)
        self._loaded.pop(job, None)
        self._watch.drop(job)

    def _load(self, job: int) -> Job:
        given = self._given[job]
        loaded: Job = pickle.loads(given) if isinstance(given, bytes) else given
        if loaded.runs_user_code():
            self._watch.add(job)
        if not self._is_frozen:
            # Later searches for generators then see only what is new. In a fork it has a second
            # use: a backend's garbage waits, when collected, for threads that were not forked.
            gc.freeze()
            gc.enable()
            self._is_frozen = True
        return loaded


def _listen(connection: Any, inbox: queue.SimpleQueue[WorkerRequest], dropped: set[int]) -> None:
    """Read at all times, so that the parent never blocks; end the process when the parent ends."""
    parent = multiprocessing.parent_process()
    parent_id = os.getppid()
    assert parent is not None
    try:
        # Other forks may hold the parent's end of both pipes open, hence the id.
        while os.getppid() == parent_id:
            watched = [connection, parent.sentinel]
            ready = multiprocessing.connection.wait(watched, _PARENT_CHECK_SECONDS)
            if parent.sentinel in ready:
                break
            if ready:
                message = connection.recv()
                if isinstance(message, DropJob):  # so that its batches in the inbox are skipped
                    dropped.add(message.job)
                inbox.put(message)
    finally:
        os._exit(0)
