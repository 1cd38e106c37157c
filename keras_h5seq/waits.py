"""Waiting for servers and mounts, in a way that Ctrl-C, `close()` and exiting can cancel."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import contextvars
import functools
import math
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from keras_h5seq import system

T = TypeVar("T")

_POLL_SECONDS = 0.1

# The events that cancel the waits of the present task.
_stops: contextvars.ContextVar[tuple[threading.Event, ...]]
_stops = contextvars.ContextVar("stops", default=())
# As the program ends, the first is set before Python joins its threads, and the second after that.
_pools_ending = threading.Event()
_program_ending = threading.Event()
# The two ends of the socket on which Python reports signals, and when it last reported Ctrl-C.
_signal_sockets: list[socket.socket] = []
_interrupted_at = -math.inf


class Interrupted(CancelledError):
    """Ctrl-C has cancelled a wait in another thread than the main one."""


class Wait:
    """One wait, from now on. Once it is cancelled, its methods raise `CancelledError`."""

    def __init__(self) -> None:
        _note_interrupts()
        self._began = time.monotonic()

    def check(self) -> None:
        _note_interrupts()
        if _interrupted_at > self._began:
            raise Interrupted
        is_left_behind = _program_ending.is_set() and threading.current_thread().daemon
        is_stopped = any(stop.is_set() for stop in _stops.get())
        if is_left_behind or is_stopped:
            raise CancelledError("The data was closed while this thread was waiting for it.")

    def sleep(self, seconds: float, unless: Callable[[], bool] = bool) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0 and not unless():
            self.check()
            time.sleep(min(left, _POLL_SECONDS))

    def result_of(self, future: Future[T]) -> T:
        try:
            while not concurrent.futures.wait([future], _POLL_SECONDS).done:
                self.check()
        finally:
            future.cancel()
        return future.result()


@contextlib.contextmanager
def cancelled_by(stop: threading.Event) -> Iterator[None]:
    """Have `stop` cancel the waits in this block, and those of the tasks that it submits."""
    token = _stops.set((*_stops.get(), stop))
    try:
        yield
    finally:
        _stops.reset(token)


class ThreadPool(ThreadPoolExecutor):
    """Threads whose waits are cancelled along with those of whoever submitted the task."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        stops = (*_stops.get(), _pools_ending)

        def run() -> T:
            _stops.set(stops)
            return function(*arguments, **options)

        return super().submit(run)


class DaemonPool(Executor):
    """Threads for calls that nothing can cancel, such as a read from a mount that hangs.

    Whoever waits for such a call can give up on it, and the program can exit without it.
    """

    def __init__(self, most_threads: int, name: str) -> None:
        self._name = name
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._unstarted = threading.Semaphore(most_threads)
        self._idle = threading.Semaphore(0)

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, functools.partial(function, *arguments, **options)))
        if not self._idle.acquire(blocking=False) and self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        return future

    def _serve(self) -> None:
        while True:
            _run(*self._tasks.get())
            self._idle.release()


def _run(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


@contextlib.contextmanager
def interrupts_put_off() -> Iterator[None]:
    """Have a Ctrl-C in this block take effect at its end."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    pending: list[tuple[Any, ...]] = []
    signal.signal(signal.SIGINT, lambda *arguments: pending.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending.pop())


def watch_for_interrupts() -> None:
    """Let every thread learn of Ctrl-C, unless another library is already told of signals.

    Python raises `KeyboardInterrupt` only in the main thread, and only when that thread runs Python
    code. Under TensorFlow it runs none until another thread has brought the next batch.
    """
    if _signal_sockets or threading.current_thread() is not threading.main_thread():
        return
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(False)
    _signal_sockets.extend(ends)
    others = signal.set_wakeup_fd(ends[1].fileno(), warn_on_full_buffer=False)
    if others != -1:
        signal.set_wakeup_fd(others)


def _note_interrupts() -> None:
    global _interrupted_at
    if not _signal_sockets:
        return
    with contextlib.suppress(OSError):  # there is nothing to read
        has_come = signal.SIGINT in _signal_sockets[0].recv(2**16)
        # A program with a handler of its own may want to go on.
        if has_come and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            _interrupted_at = time.monotonic()


@system.after_fork
def _leave_the_parents_signals() -> None:
    if _signal_sockets:
        present = signal.set_wakeup_fd(-1)
        if present != _signal_sockets[1].fileno():
            signal.set_wakeup_fd(present)
    while _signal_sockets:
        _signal_sockets.pop().close()


# The handlers of `atexit` run only after Python has joined the threads of the pools.
threading._register_atexit(_pools_ending.set)  # type: ignore[attr-defined]
atexit.register(_program_ending.set)
