"""The quickest way to the bytes of one array, in one file or in many."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_h5seq.io import page_cache
from keras_h5seq.io.file import ByteSource, File, Located
from keras_h5seq.io.mirrored import background
from keras_h5seq.io.mmap_pool import MmapPool, mmap_pool_of
from keras_h5seq.rows import Rows, grouped, spanned

# A file, and the offsets and sizes of some ranges in it.
FileRanges = tuple[ByteSource, Rows, Rows]
Ranges = Iterator[FileRanges]

_RETRY_SECONDS = 0.05


class RangeReader:
    """Serves an array whose bytes are `sizes[e]` at `offsets[e]` in `files[owners[e]]`.

    It reads from maps once all those bytes can be mapped: at once, or after a download. With one
    file, `owners` may be None, here and in every method.
    """

    def __init__(self, files: Sequence[ByteSource], owners: Any, offsets: Rows, sizes: Any) -> None:
        self.files, self._extents = tuple(files), (owners, offsets, sizes)
        self.detector = page_cache.ColdReadDetector()
        self._is_remote = any(file.is_remote for file in self.files)
        self._pool: MmapPool | None = None
        # The `File.generation` in which maps were found to hold everything, and when to look again.
        self._mappable_in, self._due = -1, 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return RangeReader, (self.files, *self._extents)

    def extents(self) -> Ranges:
        return self.by_file(*self._extents)

    def by_file(self, owners: Any, offsets: Rows, sizes: Rows | int) -> Ranges:
        """`offsets` has a line of one or more for each of `owners`."""
        sizes = np.broadcast_to(sizes, offsets.shape)
        for owner, where in grouped(owners) if len(self.files) > 1 else [(0, slice(None))]:
            yield self.files[owner], offsets[where].ravel(), sizes[where].ravel()

    def mapped(self, owners: Any, offsets: Rows, random: bool = True) -> Located | None:
        """A map that holds all of the array, and where these offsets lie in it."""
        if self._mappable_in != File.generation and not self._try_maps():
            return None
        if len(self.files) == 1:
            buffer = self.files[0].mapped(random=random)
        elif pool := self._pool:
            try:
                pool.open(owners)
            except OSError:  # plain reads will tell if a file is at fault
                self._pool = None
                return None
            buffer, offsets = pool.buffer, (offsets.T + pool.starts[owners]).T
        else:
            return None
        is_lost = self._is_remote and self._mappable_in != File.generation
        return None if buffer is None or is_lost else (buffer, offsets)

    def view(self, owners: Any, offsets: Rows, sizes: Rows | int, random: bool = True) -> Located:
        """Ranges to be copied from at once, from maps if possible."""
        if located := self.mapped(owners, offsets, random):
            if self.detector.cold and (random or len(self.files) > 1):
                page_cache.announce_mapped(*located, sizes)
            return located
        if len(self.files) == 1:
            return self.files[0].view(offsets, sizes)
        ranges = list(self.by_file(owners, offsets, sizes))
        for file, starts, lengths in ranges if self.detector.cold or self._is_remote else ():
            file.expect(starts, lengths)
        pieces = [piece for file, *each in ranges for piece in file.pieces(*each)]
        # The pieces come file by file, each file's in the order asked for.
        order, width = owners.argsort(kind="stable"), offsets.size // len(owners)
        places, lengths = np.empty(offsets.size, np.int64), np.concatenate([r[2] for r in ranges])
        places[spanned(order * width, np.full(len(order), width))] = lengths.cumsum() - lengths
        return memoryview(b"".join(pieces)), places.reshape(offsets.shape)

    def close(self) -> None:
        self._pool, self._mappable_in, self._due = None, -1, 0.0

    def _try_maps(self) -> bool:
        began, generation = time.monotonic(), File.generation
        if self._is_remote:
            if began < self._due:
                return False
            if not all(file.can_map(offsets, sizes) for file, offsets, sizes in self.extents()):
                self._due = began + max(_RETRY_SECONDS, 50 * (time.monotonic() - began))
                return False
        if len(self.files) > 1:
            self._pool = None
            with contextlib.suppress(OSError):
                self._pool = mmap_pool_of(self.files)
        self._mappable_in = generation
        return True


def load_ranges(ranges: Iterable[FileRanges], stop: threading.Event) -> None:
    """Load them all and wait. Remote files are asked together."""
    futures = []
    for file, offsets, sizes in ranges:
        if file.is_remote:
            futures.append(background().submit(file.load, offsets, sizes, stop))
        elif len(offsets):
            file.load(offsets, sizes, stop)
    for future in futures:
        future.result()
