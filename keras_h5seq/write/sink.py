"""A file for HDF5 to write to, on which no write is ever seen to fail.

HDF5 cannot close a file after a failed write: it raises again, or crashes the process. So the first
failure is noted, what follows is held in memory, and the writer stops at its next check.
"""

from __future__ import annotations

import io
import os
from typing import Any


class Sink(io.RawIOBase):
    """Passes writes on to `stream`. `failure` is the first error, which HDF5 was not told of."""

    def __init__(self, stream: io.FileIO) -> None:
        self.failure: OSError | None = None
        self._stream = stream
        self._position = 0
        self._size = 0
        self._held: list[tuple[int, bytes]] = []  # the writes since the failure, with their offsets

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            self._stream.seek(self._position)
            while rest and not self.failure:
                rest = rest[self._stream.write(rest) :]
        except OSError as error:
            self.failure = error
        if self.failure:
            self._held.append((self._position, bytes(whole)))
        self._position += len(whole)
        self._size = max(self._size, self._position)
        return len(whole)

    def readinto(self, target: Any) -> int:
        target = memoryview(target).cast("B")
        start = self._position
        self._stream.seek(start)
        count = self._stream.readinto(target)
        target[count:] = bytes(len(target) - count)
        for offset, data in self._held:
            low = max(start, offset)
            high = min(start + len(target), offset + len(data))
            if low < high:
                target[low - start : high - start] = data[low - offset : high - offset]
        self._position += len(target)
        return len(target)

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        try:
            self._stream.truncate(self._size)
        except OSError as error:
            self.failure = self.failure or error
        return self._size

    def sync(self) -> None:
        try:
            os.fsync(self._stream.fileno())
        except OSError as error:  # a network file system may report a full disk only now
            self.failure = self.failure or error
