"""Noticing that a file has changed, before any of its rows are read.

Reading a mapped file that has shrunk kills the process, and reading one that was rewritten gives
wrong rows, so every read starts here.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_h5seq.io.file import File
from keras_h5seq.io.watch import Watcher, quiet_watcher
from keras_h5seq.rows import Array, Rows, spanned

# So many consecutive rows, and the files they depend on.
Zone = tuple[int, tuple[File, ...]]

_FEW_FILES = 4
# A watch does not see a folder above the file being renamed. The rows stay right, since they come
# from the file that was scanned, and a look this often reports it.
_TRUSTED_SECONDS = 1.0


class FileChangeDetector:
    """Knows which files each row depends on."""

    def __init__(self, zones: Iterable[Zone]) -> None:
        counts = []
        self._files: list[tuple[File, ...]] = []
        for files, run in itertools.groupby(zones, key=lambda zone: zone[1]):
            counts.append(sum(count for count, _ in run))
            self._files.append(files if len(files) == 1 else tuple(dict.fromkeys(files)))
        self._stops = np.cumsum(counts)
        self.files = tuple(dict.fromkeys(itertools.chain.from_iterable(self._files)))
        # The watcher that vouches for some zones, until when, and the zones that it does not.
        self._trust: tuple[Watcher | None, float, Array] = None, 0.0, np.ones(0, bool)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trust": (None, 0.0, np.ones(0, bool))}

    def changed(self, starts: Rows, lengths: Rows | int = 1) -> File | None:
        """A file that is no longer as scanned, among those under so many rows from each start."""
        if len(self.files) <= _FEW_FILES:
            return first_changed(self.files)
        watcher, now = quiet_watcher(), time.monotonic()
        trusted, until, is_doubted = self._trust
        if trusted is not watcher or now > until:
            is_doubted = np.ones(len(self._files), bool)
            self._trust = watcher, now + _TRUSTED_SECONDS, is_doubted
        zones = self._stops.searchsorted(starts, side="right")
        if not isinstance(lengths, int) or lengths > 1:
            lasts = self._stops.searchsorted(starts + lengths, side="left")
            zones = spanned(zones, np.maximum(0, lasts - zones + 1))
        for zone in set(zones[is_doubted[zones]].tolist()):
            files = self._files[zone]
            is_watched = watcher is not None and all(map(watcher.add, files))
            if changed := first_changed(files):
                return changed
            is_doubted[zone] = not is_watched
        return None


def first_changed(files: Iterable[File]) -> File | None:
    for file in files:
        if not file.is_unchanged():
            return file
    return None


def require_unchanged(files: Iterable[File]) -> None:
    if changed := first_changed(files):
        raise changed.change_error()
