"""A file for HDF5 to write to, on which no write is ever seen to fail.

HDF5 cannot close a file after a failed write: it raises again, or crashes the process. So the first
failure is noted, what follows is held in memory, and the writer stops at its next check.
"""

from __future__ import annotations

import io
import os
from typing import Any


class Sink(io.RawIOBase):
    def __init__(self, stream: io.FileIO) -> None:
        self.failure: OSError | None = None
        self._stream, self._position, self._size = stream, 0, 0
        self._held: list[tuple[int, bytes]] = []

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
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
        target, start = memoryview(target).cast("B"), self._position
        self._stream.seek(start)
        count = self._stream.readinto(target)
        target[count:] = bytes(len(target) - count)
        for offset, data in self._held:
            low, high = max(start, offset), min(start + len(target), offset + len(data))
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
