"""Scanning many files on all cores.

h5py has one lock, so it takes processes. They are plain programs that import only this layer: a
fork of a program that has started a backend is not safe, and a spawned child would run the user's
script again.
"""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Generator
from typing import Any

from keras_h5seq import machine
from keras_h5seq.index.queries import Answers, MetadataQuery, answer_all
from keras_h5seq.io.file import File

Work = list[tuple[File, list[MetadataQuery]]]

# A scanning process takes about a fifth of this to start.
_SECONDS_FOR_EACH_HELPER = 1.0
_SECONDS_A_SHARE = 0.05
_MOST_HELPERS = 15
_HELPERS_FOR_A_MOUNT = 7
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]\n"
    "from keras_h5seq.index.parallel_scan import serve; serve()"
)


def scan(work: Work) -> Generator[tuple[File, Answers], None, None]:
    """Each file's answers, in any order."""
    todo, done = collections.deque(work), queue.SimpleQueue[tuple[File, Answers]]()
    began, count, scanners = time.monotonic(), 0, list[_Scanner]()
    room = _room(work)
    try:
        while todo or any(scanner.is_busy for scanner in scanners) or not done.empty():
            while not done.empty():
                yield done.get()
            try:
                file, queries = todo.popleft()
            except IndexError:
                time.sleep(0.002)
                continue
            yield file, answer_all(file, queries)
            count, elapsed = count + 1, time.monotonic() - began
            if not scanners and elapsed > _SECONDS_A_SHARE:
                each = elapsed / count
                wanted = min(int(each * len(todo) / _SECONDS_FOR_EACH_HELPER), len(todo), room)
                with contextlib.suppress(OSError):
                    for _ in range(wanted):
                        scanners.append(_Scanner(todo, done, 1 + int(_SECONDS_A_SHARE / each)))
    finally:
        for scanner in scanners:
            scanner.stop()


def _room(work: Work) -> int:
    """The most helpers that are worth starting."""
    is_python = bool(sys.executable) and not getattr(sys, "frozen", False)
    if not is_python or len(work) < 2:
        return 0
    spare_cores = machine.usable_cores() - 1
    if work[0][0].is_remote:  # a scan of a mount mostly waits
        spare_cores = max(spare_cores, _HELPERS_FOR_A_MOUNT)
    return min(spare_cores, _MOST_HELPERS)


class _Scanner:
    """A process, and the thread that feeds it shares of the work."""

    def __init__(
        self, todo: collections.deque[Any], done: queue.SimpleQueue[Any], size: int
    ) -> None:
        self.is_busy = False
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._thread = threading.Thread(target=self._feed, args=(todo, done, size), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._process.kill()
        self._thread.join()
        with contextlib.suppress(OSError):
            self._process.communicate()

    def _feed(self, todo: collections.deque[Any], done: queue.SimpleQueue[Any], size: int) -> None:
        # Whatever a scanner leaves unanswered is asked again by whoever needs it.
        theirs, ours = self._process.stdin, self._process.stdout
        assert theirs and ours  # noqa: PT018
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            pickle.load(ours)  # it is ready
            while todo:
                self.is_busy, share = True, list[Any]()
                with contextlib.suppress(IndexError):
                    while len(share) < size:
                        share.append(todo.popleft())
                pickle.dump(share, theirs)
                theirs.flush()
                for (file, _), answers in zip(share, pickle.load(ours), strict=True):
                    done.put((file, answers))
        self.is_busy = False


def serve() -> None:
    results: Any = None
    with contextlib.suppress(EOFError, OSError):
        while True:
            pickle.dump(results, sys.stdout.buffer)
            sys.stdout.buffer.flush()
            share: Work = pickle.load(sys.stdin.buffer)
            # Only the process that is writing a file knows what it holds.
            results = [{} if file.writer else answer_all(file, queries) for file, queries in share]
