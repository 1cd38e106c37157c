"""The quickest way to the bytes of one array, in one file or in many."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_h5seq import waits
from keras_h5seq.io import page_cache
from keras_h5seq.io.file import ByteSource, File, Located
from keras_h5seq.io.mirrored import background
from keras_h5seq.io.mmap_pool import MmapPool, mmap_pool_of
from keras_h5seq.rows import Rows, grouped, spanned

# A file, and the offsets and sizes of some ranges in it.
FileRanges = tuple[ByteSource, Rows, Rows]
Ranges = Iterator[FileRanges]
# For each range, the number of its file. It may be None where there is only one file.
Owners = Rows | None

# While a remote array is being fetched, asking whether it is complete takes at most this share of
# the time, and is done at most this often.
_RETRY_SHARE = 1 / 50
_RETRY_SECONDS = 0.05


class RangeReader:
    """Reads ranges of an array whose bytes are `sizes[i]` at `offsets[i]` in `files[owners[i]]`.

    It reads from maps as soon as all those bytes can be mapped: at once for local files, and after
    they have been fetched for remote ones.
    """

    def __init__(
        self, files: Sequence[ByteSource], owners: Owners, offsets: Rows, sizes: Rows | int
    ) -> None:
        self.files = tuple(files)
        self.detector = page_cache.ColdReadDetector()
        self._extents = (owners, offsets, sizes)
        self._is_remote = any(file.is_remote for file in self.files)
        self._pool: MmapPool | None = None
        # The `File.generation` in which the maps were found to hold everything.
        self._mappable_in = -1
        self._next_try_at = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return RangeReader, (self.files, *self._extents)

    def extents(self) -> Ranges:
        """All the bytes of the array, file by file."""
        return self.by_file(*self._extents)

    def by_file(self, owners: Owners, offsets: Rows, sizes: Rows | int) -> Ranges:
        """The ranges, file by file. `offsets` has one value or a line of them for each owner."""
        sizes = np.broadcast_to(sizes, offsets.shape)
        if len(self.files) == 1:
            yield self.files[0], offsets.ravel(), sizes.ravel()
            return
        assert owners is not None
        for owner, where in grouped(owners):
            yield self.files[owner], offsets[where].ravel(), sizes[where].ravel()

    def mapped(self, owners: Owners, offsets: Rows, random: bool = True) -> Located | None:
        """A map that holds all of the array, and where these offsets lie in it."""
        if self._mappable_in != File.generation and not self._try_maps():
            return None
        if len(self.files) == 1:
            buffer = self.files[0].mapped(random=random)
        elif pool := self._pool:
            assert owners is not None
            try:
                pool.open(owners)
            except OSError:  # plain reads will tell if a file is at fault
                self._pool = None
                return None
            buffer = pool.buffer
            offsets = (offsets.T + pool.starts[owners]).T
        else:
            return None
        has_lost_mirror = self._is_remote and self._mappable_in != File.generation
        if buffer is None or has_lost_mirror:
            return None
        return buffer, offsets

    def view(
        self, owners: Owners, offsets: Rows, sizes: Rows | int, random: bool = True
    ) -> Located:
        """Ranges to be copied from at once, from maps if possible."""
        if located := self.mapped(owners, offsets, random):
            if self.detector.cold and (random or len(self.files) > 1):
                page_cache.announce_mapped(*located, sizes)
            return located
        if len(self.files) == 1:
            return self.files[0].view(offsets, sizes)
        assert owners is not None
        return self._read_from_each_file(owners, offsets, sizes)

    def close(self) -> None:
        self._pool = None
        self._mappable_in = -1
        self._next_try_at = 0.0

    def _read_from_each_file(self, owners: Rows, offsets: Rows, sizes: Rows | int) -> Located:
        ranges = list(self.by_file(owners, offsets, sizes))
        if self.detector.cold or self._is_remote:
            for file, starts, lengths in ranges:
                file.expect(starts, lengths)
        pieces = [
            piece for file, starts, lengths in ranges for piece in file.pieces(starts, lengths)
        ]
        # The pieces come file by file, and those of each file in the order asked for.
        piece_sizes = np.concatenate([lengths for _, _, lengths in ranges])
        order = owners.argsort(kind="stable")
        ranges_per_owner = offsets.size // len(owners)
        positions = spanned(order * ranges_per_owner, np.full(len(order), ranges_per_owner))
        places = np.empty(offsets.size, np.int64)
        places[positions] = piece_sizes.cumsum() - piece_sizes
        return memoryview(b"".join(pieces)), places.reshape(offsets.shape)

    def _try_maps(self) -> bool:
        """Whether all the array's bytes can be mapped by now. If so, make the maps ready."""
        began = time.monotonic()
        generation = File.generation
        if self._is_remote:
            if began < self._next_try_at:
                return False
            if not all(file.can_map(offsets, sizes) for file, offsets, sizes in self.extents()):
                seconds = time.monotonic() - began
                self._next_try_at = began + max(_RETRY_SECONDS, seconds / _RETRY_SHARE)
                return False
        if len(self.files) > 1:
            self._pool = None
            with contextlib.suppress(OSError):
                self._pool = mmap_pool_of(self.files)
        self._mappable_in = generation
        return True


def load_ranges(ranges: Iterable[FileRanges]) -> None:
    """Load all the ranges, and wait for that. Remote files are asked side by side."""
    futures = []
    for file, offsets, sizes in ranges:
        if file.is_remote:
            futures.append(background().submit(file.load, offsets, sizes))
        elif len(offsets):
            file.load(offsets, sizes)
    for future in futures:
        waits.Wait().result_of(future)
