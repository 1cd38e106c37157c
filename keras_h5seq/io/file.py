"""Sources of bytes, and the bounded set of handles that are open on files."""

from __future__ import annotations

import abc
import contextlib
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, Literal, TypeVar

import h5py

from keras_h5seq import machine
from keras_h5seq.io.ranges import sliced
from keras_h5seq.rows import Rows

T = TypeVar("T")
# A buffer that holds some byte ranges, and where each of them starts in it.
Located = tuple[memoryview, Rows]

# A disk streams about this much in the time of one more request, so smaller gaps are read through.
DISK_REQUEST_BYTES = 2**16

# The files that have handles, oldest first.
_opened: weakref.WeakKeyDictionary[File, None] = weakref.WeakKeyDictionary()


class ByteSource(abc.ABC):
    """Gives byte ranges: a local file, a remote one or a cached copy."""

    size: int
    is_remote = False

    @property
    def request_bytes(self) -> int:
        """The bytes that the storage streams in the time that one more request takes."""
        return DISK_REQUEST_BYTES

    @abc.abstractmethod
    def open(self) -> int:
        """A new descriptor on the local bytes, which the caller closes."""

    @abc.abstractmethod
    def mapped(self, *, random: bool = True) -> memoryview | None:
        """All the bytes, mapped, if they can be. `random` turns the system's read-ahead off."""

    @abc.abstractmethod
    def view(self, offsets: Rows, sizes: Rows | int) -> Located:
        """A buffer with the ranges, and where they lie in it. Copy them soon: it may be a map."""

    @abc.abstractmethod
    def expect(self, offsets: Rows, sizes: Rows | int) -> None:
        """Start loading ranges that will soon be asked for, and return at once."""

    @abc.abstractmethod
    def load(self, offsets: Rows, sizes: Rows | int) -> None:
        """Load ranges into the page cache or the mirror, in file order and in large requests."""

    def can_map(self, offsets: Rows, sizes: Rows | int) -> bool:
        """Whether `mapped` holds these ranges already."""
        return True

    def pieces(self, offsets: Rows, sizes: Rows) -> Iterator[bytes | memoryview]:
        """Each range in turn, for a decoder."""
        buffer, starts = self.view(offsets, sizes)
        return sliced(buffer, starts, sizes)


class File(ByteSource):
    """One version of one file. It is picklable, and safe to share between threads and with forks.

    Handles are never closed outright, only dropped: whichever thread is still reading keeps its
    own reference, and the last reference closes it. That needs no lock, and so survives a fork.

    Attributes:
        path: The file's name in messages. That of a remote file holds no secrets.
        key: The file's name in caches.
        fingerprint: Plain data that tells this version from any other.
        writer: The id of the process that scanned the file, if it had the file open for writing.
        is_confined: Whether links to other files are refused, as from a server or an archive.
        url: The address of a remote file, which carries its secrets; else None.
        cache: The user's setting, which the files that this one links to take over.
        has_copy: Whether reading may make a temporary copy of the file, which `close` removes.
        can_settle: Whether waiting a moment can make `is_settled` true.
        is_scanned_by_thread: Whether a scan mostly waits for a server, and so gets a thread.
        was_downloaded_whole: Whether a server ignored a request for a range, since last noticed.
    """

    path: str
    key: str
    fingerprint: tuple[Any, ...]
    locking: bool | None = None
    writer = 0
    is_confined = False
    cache: str | Literal[False] = "auto"
    url: str | None = None
    has_copy = False
    can_settle = True
    is_scanned_by_thread = False
    was_downloaded_whole = False
    # Rises when a remote file's mirror is lost, so that readers check again what is in mirrors.
    generation: ClassVar[int] = 0

    def __init__(self) -> None:
        self._handles: dict[Hashable, Any] = {}

    @abc.abstractmethod
    def is_unchanged(self) -> bool:
        """Whether the file is still this version. Quick enough to ask for every batch."""

    def seems_unchanged(self) -> bool:
        """As `is_unchanged`, but it never waits for a network, and so may be some seconds late."""
        return self.is_unchanged()

    @abc.abstractmethod
    def change_error(self) -> OSError:
        """The error to raise once the file has changed, which says how it did."""

    @abc.abstractmethod
    def is_settled(self) -> bool:
        """Whether any later change is sure to give another fingerprint."""

    @abc.abstractmethod
    def hdf5(self, *, despite_writers: bool = False) -> h5py.File:
        """A new, read-only h5py handle."""

    @property
    def identity(self) -> Hashable:
        """Equal for all the names of one file, such as a link and its target."""
        return self.key

    def hdf5_for_rows(self) -> h5py.File:
        """A handle for reading rows that lie in this very file. It need not follow links."""
        return self.hdf5(despite_writers=True)

    def for_one_pass(self) -> File:
        """The same file for a reader that goes through it once, and so needs no mirror."""
        return self

    def retried(self, action: Callable[[], T]) -> T:
        """Run `action`, which reads this file by its path, again after any passing fault."""
        return action()

    def scanned(self, scan: Callable[[], T]) -> T:
        """Run `scan`, which reads this file through h5py, without keeping h5py from others."""
        return scan()

    def location(self) -> tuple[File, int]:
        """The file that holds this one's bytes, and where they start in it."""
        return self, 0

    def handle(self, kind: Hashable, make: Callable[[], T]) -> T:
        """A handle that is kept until the file is closed, or too many others are open."""
        handle: T | None = self._handles.get(kind)
        if handle is None:
            handle = self._handles[kind] = make()
            _opened[self] = None
            budget = machine.handle_budget()
            with contextlib.suppress(RuntimeError, StopIteration):  # another thread is evicting too
                while len(_opened) > budget:
                    next(iter(_opened)).drop_handles()
        return handle

    def drop_handles(self) -> None:
        self._handles.clear()
        _opened.pop(self, None)

    def close(self) -> None:
        self.drop_handles()


_LONGEST_TICK_SECONDS = 2.1


def can_tell_changes(files: Sequence[File]) -> bool:
    """Whether a later run could tell that one of these files has changed.

    It could not if a server gives no tag, or if a file was written within the present tick of the
    file system's clock. That is over within about two seconds, and is waited for.
    """
    deadline = time.monotonic() + _LONGEST_TICK_SECONDS
    for file in files:
        while file.can_settle and not (file.is_settled() or time.monotonic() > deadline):
            time.sleep(0.005)
    return all(file.is_settled() for file in files)
