"""Noticing that a file has changed, before any of its rows are read.

Reading a mapped file that has shrunk kills the process, and reading one that was rewritten gives
wrong rows, so every read starts here.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable

import numpy as np

from keras_h5seq.storage.files import File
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
        layout = counts, [[(file.path, file.stamp) for file in files] for files in self._files]
        self.digest = hashlib.sha256(ascii(layout).encode()).hexdigest()

    @property
    def files(self) -> list[File]:
        return list(dict.fromkeys(itertools.chain.from_iterable(self._files)))

    def changed(self, starts: Rows, length: int = 1) -> File | None:
        """A file that is no longer as scanned, among those under `length` rows from each start."""
        zones: Iterable[int] = (0,)
        if len(self._files) > 1:
            first = self._stops.searchsorted(starts, side="right").tolist()
            zones = set(first)
            if length > 1:
                last = self._stops.searchsorted(starts + length, side="left").tolist()
                zones.update(*(range(a, b + 1) for a, b in zip(first, last, strict=True) if a < b))
        for zone in zones:
            for file in self._files[zone]:
                if not file.is_unchanged():
                    return file
        return None
