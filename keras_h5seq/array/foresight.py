"""Having bytes ready before they are asked for. Only speed depends on it."""

from __future__ import annotations

import contextlib
import multiprocessing
import threading
import time
import weakref
from typing import Any

from keras_h5seq.array.assemble import Contents
from keras_h5seq.io.prefetch import ColdReadDetector
from keras_h5seq.io.remote.file import RemoteFile, recheck_all
from keras_h5seq.io.remote.filling import start_filling
from keras_h5seq.io.sweep import start_sweep
from keras_h5seq.rows import Coming, Rows

# Fewer batches than this are a glance, and a smaller share of the rows is best read by row.
_GLANCE, _LEAST_SHARE = 3, 1 / 4
_BATCHES_AHEAD = 2


class Foresight:
    """Acts for one store, in one process."""

    def __init__(self) -> None:
        self._stop: threading.Event | None = None
        self._notices = 0
        # The pass and the batch of the latest notice, and the first batch not yet asked for.
        self._latest: tuple[Any, int, int] = None, 0, 0
        self._watch, self._fits = ColdReadDetector(), False
        self._is_local, self._due, self._is_asked_for = False, 0.0, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Foresight, ()

    def recheck(self, contents: Contents) -> None:
        recheck_all([file for file in contents.guard.files if isinstance(file, RemoteFile)])

    def begin(self, contents: Contents, share: float) -> None:
        """Bring in all the array's bytes in the background, if that will pay."""
        if self._stop or share < _LEAST_SHARE or multiprocessing.current_process().daemon:
            return
        self._stop = stop = threading.Event()
        weakref.finalize(self, stop.set)
        with contextlib.suppress(OSError):  # the next read reports it
            ranges = list(contents.reader.ranges())
            start_filling(ranges, stop)
            self._fits = start_sweep([each for each in ranges if not each[0].is_remote], stop)

    def notice(self, contents: Contents, coming: Coming) -> None:
        self._notices += 1
        if self._notices > _GLANCE:
            self.begin(contents, coming.share)
        if contents.is_remote:
            is_due = not self._has_all(contents)
        elif is_due := not self._fits and self._notices > _GLANCE and _is_alone():
            self._watch.look()
            is_due = self._watch.cold > 0  # then the disk is kept busy while a batch is copied
        if is_due:
            (order, latest, reached), index = self._latest, coming.index
            is_in_turn = order == coming.order and 0 < index - latest <= _BATCHES_AHEAD
            stop = min(coming.count, index + 1 + _BATCHES_AHEAD * is_in_turn)
            batches = range(max(index, reached) if is_in_turn else index, stop)
            self._latest, self._is_asked_for = (coming.order, index, stop), True
            if batches:
                self._expect(contents, coming.rows_of(batches))

    def request(self, contents: Contents, rows: Rows) -> None:
        """Ask all the servers' files for these rows at once."""
        is_asked_for, self._is_asked_for = self._is_asked_for, False
        if len(contents.guard.files) > 1 and not (is_asked_for or self._has_all(contents)):
            self._expect(contents, rows)

    def stop(self) -> None:
        if self._stop:
            self._stop.set()
        self._stop, self._notices, self._is_local = None, 0, False

    def _expect(self, contents: Contents, rows: Rows) -> None:
        with contextlib.suppress(OSError, ValueError):  # the read itself reports it
            for file, offsets, sizes in contents.reader.ranges(rows) if len(rows) else ():
                file.expect(offsets, sizes)

    def _has_all(self, contents: Contents) -> bool:
        began = time.monotonic()
        if not self._is_local and began >= self._due:
            # Listing an array's ranges may itself take requests, which only a mirror keeps.
            files = [file for file in contents.guard.files if isinstance(file, RemoteFile)]
            if self._notices > _GLANCE and files[0].mirror():
                ranges = (each for each in contents.reader.ranges() if each[0].is_remote)
                self._is_local = all(file.can_map(at, sizes) for file, at, sizes in ranges)
            self._due = began + max(0.05, 50 * (time.monotonic() - began))
        return self._is_local


def _is_alone() -> bool:
    """Workers keep the disk busy between them, and would each ask for the others' rows."""
    is_pooled = threading.current_thread().name.startswith("keras_h5seq")
    return not (is_pooled or multiprocessing.current_process().daemon)
