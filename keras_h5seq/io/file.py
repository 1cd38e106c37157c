"""The byte source: one version of one file, and the bounded set of handles open on such files."""

from __future__ import annotations

import abc
import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

import h5py

from keras_h5seq import machine
from keras_h5seq.rows import Array, Rows

T = TypeVar("T")

# Those with handles, oldest first.
_opened: weakref.WeakKeyDictionary[File, None] = weakref.WeakKeyDictionary()


class File(abc.ABC):
    """Gives byte ranges. It is picklable, and safe to share between threads and with forks.

    Handles are never closed outright, only dropped: whichever thread is still reading keeps its
    own reference, and the last reference closes it. That needs no lock, and so survives a fork.

    Attributes:
        path: Its name in messages. That of a remote file holds no secrets.
        key: Its name in caches.
        fingerprint: Plain data that tells this version from any other.
        writer: The id of the process that scanned it, if that had it open for writing; else 0.
    """

    path: str
    key: str
    fingerprint: tuple[Any, ...]
    size: int
    locking: bool | None = None
    writer = 0
    is_remote = False
    # Goes up when a mirror is lost, so that what was known to be in one is looked for again.
    generation: ClassVar[int] = 0

    def __init__(self) -> None:
        self._handles: dict[Any, Any] = {}

    @abc.abstractmethod
    def is_unchanged(self) -> bool:
        """Quick enough to ask for every batch."""

    @abc.abstractmethod
    def change_error(self) -> OSError: ...

    @abc.abstractmethod
    def is_settled(self) -> bool:
        """Whether any later change is sure to give another stamp."""

    @abc.abstractmethod
    def gather(self, offsets: Rows, size: int) -> Array:
        """The `size` bytes at each offset, end to end, in a new array."""

    @abc.abstractmethod
    def pieces(self, offsets: Rows, sizes: Rows) -> Iterator[bytes | memoryview]:
        """Each range in turn, to be used and let go."""

    @abc.abstractmethod
    def expect(self, offsets: Rows, sizes: Rows | int) -> None:
        """Begin to bring in ranges that will soon be asked for."""

    @abc.abstractmethod
    def hdf5(self, *, despite_writers: bool = False) -> h5py.File:
        """A new, read-only handle."""

    @abc.abstractmethod
    def open(self) -> int:
        """A descriptor of the caller's own, to map the file through and then close."""

    @abc.abstractmethod
    def mapped(self, *, random: bool = True) -> memoryview:
        """The whole file, mapped. `random` turns read-ahead off: see `prefetch`."""

    def can_map(self, offsets: Rows, sizes: Rows | int) -> bool:
        """Whether these ranges can be read from a map."""
        return True

    def handle(self, kind: Any, make: Callable[[], T]) -> T:
        """A handle that is kept until the file is closed, or too many others are open."""
        handle: T | None = self._handles.get(kind)
        if handle is None:
            handle = self._handles[kind] = make()
            _opened[self] = None
            budget = machine.handle_budget()
            with contextlib.suppress(RuntimeError, StopIteration):  # another thread is at it too
                while len(_opened) > budget:
                    next(iter(_opened)).drop_handles()
        return handle

    def drop_handles(self) -> None:
        self._handles.clear()
        _opened.pop(self, None)

    def close(self) -> None:
        self.drop_handles()


def has_handles_to_spare() -> bool:
    return len(_opened) < machine.handle_budget() // 2
