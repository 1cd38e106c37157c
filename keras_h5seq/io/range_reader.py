"""The quickest way to copy equal ranges out of one file or many."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_h5seq.io import prefetch, ranges
from keras_h5seq.io.file import File
from keras_h5seq.io.mmap_pool import MmapPool, mmap_pool_of
from keras_h5seq.rows import Array, Rows, grouped

# Each file, and the ranges in it.
Ranges = Iterator[tuple[File, Rows, Rows]]

_RETRY_SECONDS = 0.05


class RangeReader:
    """Serves one reader, whose bytes are `sizes[e]` at `offsets[e]` in `files[owners[e]]`.

    It reads from maps once all those bytes can be mapped: at once, or after a download.
    """

    def __init__(self, files: Sequence[File], owners: Rows, offsets: Rows, sizes: Rows) -> None:
        self.files, self._extents = tuple(files), (owners, offsets, sizes)
        self._watch, self._due = prefetch.ColdReadDetector(), 0.0
        self._is_remote = any(file.is_remote for file in self.files)
        self._mappable_in: int | None = None  # a generation of files
        self._atlas: MmapPool | None = None

    @staticmethod
    def of(file: File, offsets: Any, sizes: Any) -> RangeReader:
        offsets = np.atleast_1d(offsets)
        return RangeReader(
            [file], np.broadcast_to(0, offsets.shape), *np.broadcast_arrays(offsets, sizes)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return RangeReader, (self.files, *self._extents)

    def ranges(self, extents: tuple[Rows, Rows, Rows | int] | None = None) -> Ranges:
        """These owners, offsets and sizes by file; by default, all of the reader's."""
        owners, offsets, sizes = np.broadcast_arrays(*(extents or self._extents))
        if len(self.files) == 1:
            yield self.files[0], offsets, sizes
        else:
            for owner, where in grouped(owners):
                yield self.files[owner], offsets[where], sizes[where]

    def mapped(self, *, random: bool = True) -> memoryview | None:
        """The map of the only file, if it can be read that way."""
        if not (self._is_mappable() or self._try_maps()):
            return None
        try:
            buffer = self.files[0].mapped(random=random)
        except OSError:  # plain reads will tell if the file is at fault
            return None
        return buffer if not self._is_remote or self._is_mappable() else None

    def gather(self, owners: Rows, offsets: Rows, size: int, is_in_order: bool = False) -> Array:
        """The `size` bytes at each offset. `offsets` has a row for each owner, or is flat."""
        began, buffer = time.perf_counter(), None
        if len(self.files) == 1:
            buffer = self.mapped(random=not is_in_order)
        elif atlas := self._atlas_for(owners):
            buffer, offsets = atlas.buffer, (offsets.T + atlas.starts[owners]).T
        if buffer is None:
            return self._gather_by_file(owners, offsets, size)
        if self._watch.cold and not (is_in_order and len(self.files) == 1):
            prefetch.announce_mapped(buffer, offsets, size)
        raw = ranges.gather(buffer, offsets, size)
        self._watch.finished(began)
        return raw

    def views(self, owners: Rows, offsets: Rows, sizes: Rows) -> list[bytes | memoryview]:
        """Ranges of any size, to be copied at once."""
        buffer = None
        if len(self.files) == 1:
            buffer = self.mapped()
        elif atlas := self._atlas_for(owners):
            buffer, offsets = atlas.buffer, offsets + atlas.starts[owners]
        if buffer is None:
            views = np.empty(len(owners), object)
            for owner, where in grouped(owners):
                views[where] = np.fromiter(
                    self.files[owner].pieces(offsets[where], sizes[where]), object
                )
            return list(views)
        if self._watch.cold:
            prefetch.announce_mapped(buffer, offsets, sizes)
        self._watch.look()
        return [
            buffer[a:b] for a, b in zip(offsets.tolist(), (offsets + sizes).tolist(), strict=True)
        ]

    def close(self) -> None:
        self._mappable_in, self._atlas, self._due = None, None, 0.0

    def _is_mappable(self) -> bool:
        known = self._mappable_in
        return known == File.generation if self._is_remote else known is not None

    def _try_maps(self) -> bool:
        began, generation = time.monotonic(), File.generation
        if began < self._due:
            return False
        self._atlas, is_many = None, len(self.files) > 1
        asked = self.ranges() if self._is_remote or not is_many else ()
        if all((is_many and not f.is_remote) or f.can_map(at, sizes) for f, at, sizes in asked):
            with contextlib.suppress(OSError):
                self._atlas = mmap_pool_of(self.files) if is_many else None
            self._mappable_in = generation
        self._due = began + max(_RETRY_SECONDS, 50 * (time.monotonic() - began))
        return self._is_mappable()

    def _atlas_for(self, owners: Rows) -> MmapPool | None:
        atlas = self._atlas if self._is_mappable() or self._try_maps() else None
        try:
            if atlas:
                atlas.open(owners)
        except OSError:
            self._atlas = None
            return None
        return atlas if self._is_mappable() else None

    def _gather_by_file(self, owners: Rows, offsets: Rows, size: int) -> Array:
        if len(self.files) == 1:
            return self.files[0].gather(offsets, size)
        began, groups = time.perf_counter(), list(grouped(owners))
        if self._watch.cold or self._is_remote:
            for owner, where in groups:
                self.files[owner].expect(offsets[where], size)
        raw = np.empty((len(owners), offsets.size // len(owners) * size), np.uint8)
        for owner, where in groups:
            raw[where] = self.files[owner].gather(offsets[where], size).reshape(len(where), -1)
        self._watch.finished(began)
        return raw.ravel()
