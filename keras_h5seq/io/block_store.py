"""A cache file that any number of threads and processes fill at once, block by block.

It holds the blocks, a table with an entry for each, the number of blocks, a random name and a line
that identifies the contents. A block's entry is written after its data. In a kept file the entry
is a checksum, which each process verifies once, so neither a power cut nor an edit between runs
can give a wrong byte.

Nothing is ever evicted. Under a fresh shuffle an LRU cache hits only its share of the data, as a
fixed part does, and a large chunk would be decoded again at each miss.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import imagecodecs
import numpy as np

from keras_h5seq import system
from keras_h5seq.io import page_cache
from keras_h5seq.io.cache_paths import CachePath, NoRoomError, digest_of, mapped_by
from keras_h5seq.io.file import ByteSource, Located
from keras_h5seq.rows import Array, Rows, round_up

_ENTRY = np.dtype([("checksum", "<u4"), ("claim", "<u4")])
_TRAILER = struct.Struct("<q16s64s")

# Held from asking for room until it is used, so that threads cannot overdraw it together.
_spending = threading.Lock()
# Held from finding blocks free until they are claimed. Two processes may still claim the same.
_claiming = threading.Lock()


class BlockStore(ByteSource):
    """Opens the cache file at `path`, or makes it. Raises `NoRoomError` if that fails.

    Args:
        count: The blocks wanted. Without room for all, the store holds the first `self.count`.
        least: The fewest blocks that are worth a file; by default all.
        is_sparse: Whether room is taken only as blocks are written. Otherwise it is all reserved,
            and `data` may be assigned to.
    """

    def __init__(
        self,
        path: CachePath,
        count: int,
        block_bytes: int,
        *,
        least: int | None = None,
        is_sparse: bool = False,
    ) -> None:
        name = digest_of((os.path.basename(path.path), count, block_bytes))
        self._title = f"\nkeras_h5seq block store 2 {name}\n".encode().ljust(64, b"\0")
        self.block_bytes = block_bytes
        self._is_sparse = is_sparse
        self._sealed_at: int | None = None
        if not self._map_if_adequate(path, count):
            with path.locked():
                if not self._map_if_adequate(path, count):  # whoever held the lock may have made it
                    self._create(path, count, least or count)
                    if not self._map_file(path):
                        raise NoRoomError(
                            f"{path.path} cannot be mapped or did not stay as written"
                        )
        self.size = self.count * block_bytes
        # The trailer holds a random name, and so tells this file from any that replaces it.
        self.identity = self._map[-_TRAILER.size :]
        self.data: Array = np.ndarray(self.size, np.uint8, self._map)
        self.buffer = memoryview(self._map)
        table: Array = np.ndarray(self.count, _ENTRY, self._map, self._table_start(self.count))
        self._checksums = table["checksum"]
        self._claims = table["claim"]
        # Not zero for each block that this process may use.
        if path.is_private:
            self._is_good = self._checksums
        else:
            self._is_good = np.zeros(self.count, np.uint8)
        mapped_by[self] = path.path
        self.path = path  # set last and so dropped last: a private file is then no longer mapped

    def is_intact(self) -> bool:
        """False once the file was removed, replaced or cut short, or edited after `seal`."""
        try:
            status = os.stat(self.path.path)
        except OSError:
            return False
        return (
            (status.st_ino, status.st_size) == (self._inode, len(self._map))
            and self._sealed_at in (None, status.st_mtime_ns)
            and self._map[-_TRAILER.size :] == self.identity
        )

    def seal(self) -> None:
        """Note that all blocks are filled, so that any later write is someone else's."""
        with self.path.writing():
            self._sealed_at = os.stat(self.path.path).st_mtime_ns

    def block(self, number: int) -> memoryview:
        return self.buffer[number * self.block_bytes : (number + 1) * self.block_bytes]

    def missing(self, blocks: Rows, content: Callable[[int], Any] | None = None) -> Rows:
        """Those of `blocks` that are yet to be filled.

        `content(block)` gives the bytes that a block's checksum covers; by default the whole block.
        """
        lacking: Rows = blocks[self._is_good[blocks] == 0]
        if len(lacking) and not self.path.is_private:
            unverified = np.unique(self.recorded(lacking))
            for block in unverified.tolist():
                checksum = _checksum((content or self.block)(block))
                self._is_good[block] = self._checksums[block] == checksum
            lacking = lacking[self._is_good[lacking] == 0]
        return lacking

    def recorded(self, blocks: Rows) -> Rows:
        """Those of `blocks` that were filled, without the check that `missing` makes."""
        return blocks.compress(self._checksums[blocks] != 0)

    def filled(self) -> int:
        """How many blocks have been filled."""
        return int(np.count_nonzero(self._checksums))

    def write(self, pieces: Sequence[tuple[int, Any]]) -> int:
        """Put each buffer at its offset while there is room, and return how many fitted.

        Writing is quicker than assigning to pages of `data` that were never touched.
        """
        lock = _spending if self._is_sparse else contextlib.nullcontext()
        with lock, self.path.writing(), open(self.open(), "r+b", buffering=0) as stream:
            for number, (offset, piece) in enumerate(pieces):
                rest = memoryview(piece)
                if self._is_sparse and not self.path.spend(len(rest)):
                    return number
                stream.seek(offset)
                while rest:
                    rest = rest[stream.write(rest) :]
        return len(pieces)

    def record(self, blocks: Rows, content: Callable[[int], Any] | None = None) -> None:
        """Note that these blocks have been written. `content` is as for `missing`."""
        if self.path.is_private:
            self._checksums[blocks] = 1
        else:
            contents = map(content or self.block, blocks.tolist())
            self._checksums[blocks] = list(map(_checksum, contents))
        self._is_good[blocks] = 1

    def claim(self, blocks: Rows, seconds: int) -> Rows:
        """Claim and return those of `blocks` that no one else is filling.

        A claim lapses after `seconds`. Claims only save repeated work: values never depend on them.
        """
        with _claiming:
            free: Rows = blocks[self._claims[blocks] <= time.time()]
            self._claims[free] = int(time.time()) + seconds
        return free

    def unclaim(self, blocks: Rows) -> None:
        self._claims[blocks] = 0

    def open(self) -> int:
        descriptor = os.open(self.path.path, os.O_RDWR | system.BINARY)
        if os.fstat(descriptor).st_ino != self._inode:
            os.close(descriptor)
            raise FileNotFoundError(2, "it was replaced", self.path.path)
        return descriptor

    def mapped(self, *, random: bool = True) -> memoryview:
        return self.buffer

    def view(self, offsets: Rows, sizes: Rows | int) -> Located:
        return self.buffer, offsets

    def expect(self, offsets: Rows, sizes: Rows | int) -> None:
        page_cache.announce_mapped(self.buffer, offsets, sizes)

    def load(self, offsets: Rows, sizes: Rows | int) -> None:
        page_cache.load(self, offsets, sizes)

    def _table_start(self, count: int) -> int:
        return round_up(count * self.block_bytes, mmap.PAGESIZE)

    def _file_size(self, count: int) -> int:
        return self._table_start(count) + count * _ENTRY.itemsize + _TRAILER.size

    def _map_if_adequate(self, path: CachePath, count: int) -> bool:
        return self._map_file(path) and not self._can_grow(path, count)

    def _map_file(self, path: CachePath) -> bool:
        """Map the file at `path`. False if there is none that is whole, ours and of this data."""
        with (
            contextlib.suppress(OSError, ValueError, struct.error),
            open(path.path, "r+b") as stream,
        ):
            status = os.fstat(stream.fileno())
            mapping = mmap.mmap(stream.fileno(), 0)
            count, _, title = _TRAILER.unpack(mapping[-_TRAILER.size :])
            is_whole = title == self._title and len(mapping) == self._file_size(count)
            if is_whole and not path.is_foreign(status):
                system.advise(mapping, "MADV_RANDOM")
                self._map = mapping
                self._inode = status.st_ino
                self.count: int = count
                return True
        return False

    def _can_grow(self, path: CachePath, count: int) -> bool:
        """Whether a kept file is partial, and there is now room for a whole one."""
        return self.count < count and not path.is_private and path.room() >= self._file_size(count)

    def _create(self, path: CachePath, count: int, least: int) -> None:
        with _spending, path.draft() as (descriptor, draft), path.writing():
            if self._is_sparse:
                # `spend` seldom measures the disk, which matters where there are many mirrors.
                if not path.spend(count * _ENTRY.itemsize):
                    path.require_room(count * _ENTRY.itemsize)
                system.make_sparse(descriptor)
                reserved_from = self._table_start(count)
            else:
                path.require_room(self._file_size(least))
                spare_bytes = path.room() - self._file_size(0) - mmap.PAGESIZE
                fitting = int(spare_bytes // (self.block_bytes + _ENTRY.itemsize))
                count = min(count, max(least, fitting))
                reserved_from = 0
            size = self._file_size(count)
            system.reserve(descriptor, reserved_from, size)
            os.lseek(descriptor, size - _TRAILER.size, os.SEEK_SET)
            os.write(descriptor, _TRAILER.pack(count, os.urandom(16), self._title))
            # Where there are no locks, another job may have got there first.
            if not self._map_file(path) or self.count < count:
                vars(self).pop("_map", None)  # Windows replaces no file that is mapped
                path.publish(draft)


def _checksum(content: Any) -> int:
    """A CRC that is never 0, since 0 marks a block that is not filled."""
    return int(imagecodecs.deflate_crc32(content)) or 1


@system.after_fork
def _renew_locks() -> None:
    global _spending, _claiming
    _spending = threading.Lock()
    _claiming = threading.Lock()
