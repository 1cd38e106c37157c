"""The life of a worker process.

It receives ("pieces", new, kept), ("job", id, body), ("drop", id), ("slot", number) with a
descriptor, and ("make", id, batch number, slot number). It says READY once, and then answers each
"make", in turn, with what `deposit` gave, a `Failure`, or None if the job was dropped.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.reduction
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Hashable
from typing import Any

from keras_h5seq import system
from keras_h5seq.workers import forks, serialization
from keras_h5seq.workers.failures import Failure
from keras_h5seq.workers.slots import Slot, deposit

READY = "ready"
_PARENT_CHECK_SECONDS = 0.5


def serve(
    connection: Any, jobs: dict[int, Any], pieces: dict[Hashable, Any], stack_pipe: int | None
) -> None:
    """A fork inherits `jobs` that cannot be pickled, `pieces`, and a pipe to show its stack."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent's handlers are not ours
        signal.signal(number, signal.SIG_DFL)
    if stack_pipe is not None:
        gc.freeze()  # a backend's garbage waits, when collected, for threads that were not forked
        forks.let_go_of_locks()
        forks.keep_torch_to_one_thread()
        forks.show_stack_on_request(stack_pipe)
    system.keep_freed_memory()
    serialization.received.update(pieces)
    inbox: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    dropped: set[int] = set()
    threading.Thread(target=_listen, args=(connection, inbox, dropped), daemon=True).start()
    slots: dict[int, Slot] = {}
    with contextlib.suppress(OSError):  # the parent has gone
        connection.send(READY)
        while True:
            match inbox.get():
                case "make", job, number, slot:
                    is_wanted = job not in dropped
                    connection.send(
                        _made(jobs, job, number, slots.get(slot)) if is_wanted else None
                    )
                case "slot", number, descriptor:
                    slots[number] = Slot(descriptor)
                case "job", job, body:
                    jobs[job] = body
                case "drop", job:
                    jobs.pop(job, None)
                    dropped.discard(job)
                case "pieces", new, kept:
                    for key in serialization.received.keys() - kept:
                        del serialization.received[key]
                    serialization.received.update(pickle.loads(new))


def _made(jobs: dict[int, Any], job: int, number: int, slot: Slot | None) -> Any:
    try:
        if isinstance(jobs[job], bytes):
            jobs[job] = pickle.loads(jobs[job])
        return deposit(jobs[job](number), slot)
    except BaseException as error:
        return Failure.of(error)
    finally:
        with contextlib.suppress(Exception):  # the process is ended without a chance to flush
            sys.stdout.flush()


def _listen(connection: Any, inbox: queue.SimpleQueue[tuple[Any, ...]], dropped: set[int]) -> None:
    """Read at all times, so that the parent never blocks; end the process when the parent ends."""
    parent, parent_id = multiprocessing.parent_process(), os.getppid()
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
                if message[0] == "slot":
                    message = (*message, multiprocessing.reduction.recv_handle(connection))
                elif message[0] == "drop":
                    dropped.add(message[1])
                inbox.put(message)
    finally:
        os._exit(0)
