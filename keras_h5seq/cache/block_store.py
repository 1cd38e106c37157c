"""A cache file that is filled cell by cell, by any number of threads and processes at once.

It holds the data, a table with an entry for each cell, a random name, and a line that names it.
A cell's entry is written after its data. In a kept file the entry is a checksum, which each
process verifies once, so neither a power cut nor an edit between runs can give a wrong byte.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

import imagecodecs
import numpy as np

from keras_h5seq.cache.paths import CachePath, NoRoomError, digest_of
from keras_h5seq.rows import Array, Rows

_NONCE_BYTES = 16
_ENTRY = np.dtype([("checksum", "<u4"), ("claim", "<u4")])


class BlockStore:
    """Open the file at `place`, or make it. Raises `NoRoomError` if that fails.

    Args:
        is_reserved: Whether to take all the room at once, so that `data` may be assigned to: on a
            full disk, a write to a map is a bus error.
    """

    def __init__(
        self, place: CachePath, size: int, cells: int, *, is_reserved: bool = True
    ) -> None:
        self.place, self._table_at = place, -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        name = digest_of((os.path.basename(place.path), size, cells))
        self._mark = f"\nkeras_h5seq ledger 1 {name}\n".encode()
        self._size = self._table_at + cells * _ENTRY.itemsize + _NONCE_BYTES + len(self._mark)
        if not self._open():
            with place.locked():
                if not self._open():
                    self._create(is_reserved)
                    if not self._open():
                        raise NoRoomError(
                            f"{place.path} cannot be mapped or did not stay as written"
                        )
        self.identity = self._map[-len(self._mark) - _NONCE_BYTES :]
        self.data: Array = np.frombuffer(self._map, np.uint8, size)
        table = np.frombuffer(self._map, _ENTRY, cells, self._table_at)
        self._checksums, self._claims = table["checksum"], table["claim"]
        self._is_good = self._checksums if place.is_private else np.zeros(cells, np.uint8)

    def is_intact(self) -> bool:
        """False once the file was removed, replaced or cut short."""
        with contextlib.suppress(OSError):
            status = os.stat(self.place.path)
            return status.st_size == self._size and status.st_ino == self._inode
        return False

    def missing(self, cells: Rows, content: Callable[[int], Any]) -> Rows:
        """Those of `cells` that are yet to be filled. `content` gives a cell's bytes in `data`."""
        lacking: Rows = cells[self._is_good[cells] == 0]
        if not self.place.is_private and len(lacking):
            for cell in np.unique(lacking[self._checksums[lacking] != 0]).tolist():
                self._is_good[cell] = self._checksums[cell] == _checksum(content(cell))
            lacking = lacking[self._is_good[lacking] == 0]
        return lacking

    def count(self) -> int:
        """How many cells have been filled."""
        return int(np.count_nonzero(self._checksums))

    def write(self, pieces: Iterable[tuple[int, Any]]) -> None:
        """Put each buffer at its offset. It is quicker than assigning to pages never touched."""
        with self.place.writing(), open(self.open(), "r+b", buffering=0) as stream:
            for offset, piece in pieces:
                rest = memoryview(piece)
                stream.seek(offset)
                while rest:
                    rest = rest[stream.write(rest) :]

    def record(self, cells: Rows, content: Callable[[int], Any]) -> None:
        """Note that these cells have been written."""
        is_private = self.place.is_private
        self._checksums[cells] = is_private or [_checksum(content(c)) for c in cells.tolist()]
        self._is_good[cells] = 1

    def claim(self, cells: Rows, seconds: int) -> None:
        """Tell others that these are on their way, for so long. Only speed depends on it."""
        self._claims[cells] = seconds and int(time.time()) + seconds

    def is_claimed(self, cells: Rows) -> Array:
        return self._claims[cells] > time.time()

    def open(self) -> int:
        descriptor = os.open(self.place.path, os.O_RDWR | getattr(os, "O_BINARY", 0))
        if os.fstat(descriptor).st_ino != self._inode:
            os.close(descriptor)
            raise FileNotFoundError(2, "it was replaced", self.place.path)
        return descriptor

    def _open(self) -> bool:
        with contextlib.suppress(OSError, ValueError), open(self.place.path, "r+b") as stream:
            status = os.fstat(stream.fileno())
            if status.st_size == self._size and not self.place.is_foreign(status):
                self._map, self._inode = mmap.mmap(stream.fileno(), 0), status.st_ino
                if hasattr(mmap, "MADV_RANDOM"):
                    self._map.madvise(mmap.MADV_RANDOM)
                return self._map[-len(self._mark) :] == self._mark
        return False

    def _create(self, is_reserved: bool) -> None:
        place = self.place
        place.require_room(self._size)
        with place.draft() as (descriptor, draft), place.writing():
            with open(descriptor, "r+b", closefd=False) as stream:
                stream.seek(self._table_at)
                end = os.urandom(_NONCE_BYTES) + self._mark
                stream.write(bytes(self._size - self._table_at - len(end)) + end)
            if is_reserved and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(descriptor, 0, self._size)
            place.publish(draft)


def _checksum(content: Any) -> int:
    return int(imagecodecs.deflate_crc32(content)) or 1
