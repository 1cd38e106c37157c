"""The threads that read ahead, and what becomes of their errors."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError

from keras_h5seq import notify, waits

# A thread that is reading from a local disk cannot be hurried. It ends when its read does.
_LONGEST_JOIN_SECONDS = 5


class BackgroundThreads:
    """Threads that run until their work is done or `stop` is set, which cancels their waits too.

    An `OSError` only stops them: the batch that needs those bytes meets it again, and reports it.
    Any other exception is a bug, and is kept for the loop to raise.
    """

    def __init__(self, name: str) -> None:
        self.stop = threading.Event()
        self._name = name
        self._process = os.getpid()
        self._threads: list[threading.Thread] = []
        self._bug: BaseException | None = None

    @property
    def are_running(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    @property
    def are_ours(self) -> bool:
        """False in a fork, which has copies of its parent's objects but none of its threads."""
        return os.getpid() == self._process

    def start(self, work: Callable[[], None], at_end: Callable[[], None] | None = None) -> None:
        """Run `work` on one more thread. `at_end` follows once any failure has been noted."""
        name = f"keras_h5seq {self._name}"
        thread = threading.Thread(target=self._run, args=(work, at_end), name=name, daemon=True)
        self._threads.append(thread)
        thread.start()

    def raise_any_bug(self) -> None:
        bug = self._bug
        if bug is not None:
            self._bug = None
            raise bug

    def join(self) -> None:
        if not self.are_running:  # as at exit, when the name `time` may be gone
            return
        deadline = time.monotonic() + _LONGEST_JOIN_SECONDS
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _run(self, work: Callable[[], None], at_end: Callable[[], None] | None) -> None:
        try:
            with waits.cancelled_by(self.stop):
                work()
        except (OSError, CancelledError) as error:
            notify.log.info("The %s has stopped: %s", self._name, error)
            self.stop.set()
        except BaseException as error:
            self._bug = error
            self.stop.set()
        if at_end:
            at_end()
