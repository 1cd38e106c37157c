"""Noticing that a file has changed, before any of its rows are read.

Reading a mapped file that has shrunk kills the process, and reading one that was rewritten gives
wrong rows, so every read starts here.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterable

import numpy as np

from keras_h5seq.storage.files import File, stamp_of
from keras_h5seq.storage.reader import Rows

# So many consecutive rows, and the files they depend on.
Zone = tuple[int, tuple[File, ...]]


class Guard:
    """Knows which files each row depends on.

    Attributes:
        digest: Equal for guards that would make the same checks, so that `x` and `y` from the
            same files pay for one.
    """

    def __init__(self, zones: Iterable[Zone]) -> None:
        counts = []
        self._files: list[tuple[File, ...]] = []
        for files, run in itertools.groupby(zones, key=lambda zone: zone[1]):
            counts.append(sum(count for count, _ in run))
            self._files.append(tuple(dict.fromkeys(files)))
        self._stops = np.cumsum(counts)
        self._paths = [[file.path for file in files] for files in self._files]
        self._stamps = {file.path: file.stamp for file in self.files}
        layout = counts, [[(file.path, file.stamp) for file in files] for files in self._files]
        self.digest = hashlib.sha256(ascii(layout).encode()).hexdigest()

    @property
    def files(self) -> list[File]:
        return list(dict.fromkeys(itertools.chain.from_iterable(self._files)))

    def changed(self, starts: Rows, length: int = 1) -> File | None:
        """A file that is no longer as scanned, among those under `length` rows from each start."""
        if len(self._files) == 1:
            return first_changed(self._files[0])
        first = self._stops.searchsorted(starts, side="right").tolist()
        zones = set(first)
        if length > 1:
            last = self._stops.searchsorted(starts + length, side="left").tolist()
            zones.update(*(range(a, b + 1) for a, b in zip(first, last, strict=True) if a < b))
        # Thousands of times a second over dozens of files, so the usual case stays out of Python.
        paths = [path for zone in zones for path in self._paths[zone]]
        with contextlib.suppress(OSError):
            if list(map(stamp_of, map(os.stat, paths))) == list(map(self._stamps.get, paths)):
                return None
        return first_changed(file for zone in zones for file in self._files[zone])


def first_changed(files: Iterable[File]) -> File | None:
    for file in files:
        if not file.is_unchanged():
            return file
    return None
