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
from typing import NamedTuple

from keras_h5seq import machine
from keras_h5seq.index.queries import Answers, MetadataQuery, answer_all
from keras_h5seq.io.file import File

# A helper process takes about 0.2 s to start, so one is started for each second of work left.
_SECONDS_FOR_EACH_HELPER = 1.0
# A helper is handed about this much work at a time.
_SECONDS_A_SHARE = 0.05
_MOST_HELPERS = 15
_HELPERS_FOR_A_MOUNT = 7
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]\n"
    "from keras_h5seq.index.parallel_scan import serve; serve()"
)


class ScanTask(NamedTuple):
    file: File
    queries: list[MetadataQuery]


def scan(tasks: list[ScanTask]) -> Generator[tuple[File, Answers], None, None]:
    """Each file's answers, in any order. This process scans, and starts helpers if it is slow."""
    todo = collections.deque(tasks)
    done: queue.SimpleQueue[tuple[File, Answers]] = queue.SimpleQueue()
    helpers: list[_Helper] = []
    most_helpers = _most_helpers(tasks)
    began = time.monotonic()
    scanned_here = 0
    try:
        while todo or any(helper.is_busy for helper in helpers) or not done.empty():
            while not done.empty():
                yield done.get()
            try:
                file, queries = todo.popleft()
            except IndexError:
                time.sleep(0.002)
                continue
            yield file, answer_all(file, queries)
            scanned_here += 1
            elapsed = time.monotonic() - began
            if not helpers and elapsed > _SECONDS_A_SHARE:
                seconds_a_file = elapsed / scanned_here
                worthwhile = int(seconds_a_file * len(todo) / _SECONDS_FOR_EACH_HELPER)
                share_size = 1 + int(_SECONDS_A_SHARE / seconds_a_file)
                with contextlib.suppress(OSError):
                    for _ in range(min(worthwhile, len(todo), most_helpers)):
                        helpers.append(_Helper(todo, done, share_size))
    finally:
        for helper in helpers:
            helper.stop()


def _most_helpers(tasks: list[ScanTask]) -> int:
    can_run_python = bool(sys.executable) and not getattr(sys, "frozen", False)
    if not can_run_python or len(tasks) < 2:
        return 0
    spare_cores = machine.usable_cores() - 1
    if tasks[0].file.is_remote:  # a scan of a mount mostly waits
        spare_cores = max(spare_cores, _HELPERS_FOR_A_MOUNT)
    return min(spare_cores, _MOST_HELPERS)


class _Helper:
    """A scanning process, and the thread that feeds it `share_size` tasks at a time."""

    def __init__(
        self,
        todo: collections.deque[ScanTask],
        done: queue.SimpleQueue[tuple[File, Answers]],
        share_size: int,
    ) -> None:
        self.is_busy = False
        self._todo = todo
        self._done = done
        self._share_size = share_size
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._thread = threading.Thread(target=self._feed, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._process.kill()
        self._thread.join()
        with contextlib.suppress(OSError):
            self._process.communicate()

    def _feed(self) -> None:
        # Whatever a helper leaves unanswered is asked again by whoever needs it.
        to_helper = self._process.stdin
        from_helper = self._process.stdout
        assert to_helper is not None
        assert from_helper is not None
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            pickle.load(from_helper)  # which says that it is ready
            while self._todo:
                self.is_busy = True
                share = self._take_share()
                pickle.dump(share, to_helper)
                to_helper.flush()
                for task, answers in zip(share, pickle.load(from_helper), strict=True):
                    self._done.put((task.file, answers))
        self.is_busy = False

    def _take_share(self) -> list[ScanTask]:
        share: list[ScanTask] = []
        with contextlib.suppress(IndexError):  # others take from the queue too
            while len(share) < self._share_size:
                share.append(self._todo.popleft())
        return share


def serve() -> None:
    """The main loop of a helper process."""
    results: list[Answers] = []
    with contextlib.suppress(EOFError, OSError):
        while True:
            pickle.dump(results, sys.stdout.buffer)
            sys.stdout.buffer.flush()
            share: list[ScanTask] = pickle.load(sys.stdin.buffer)
            # Only the process that is writing a file knows what it holds.
            results = [{} if file.writer else answer_all(file, queries) for file, queries in share]
