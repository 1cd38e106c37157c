"""The file that holds a decoded copy: where it lives, and how it is written and recognised.

A copy is one page of header, then the rows in C order. The header repeats what the copy was made
from and the file's own modification time, so any file that is stale, foreign or edited fails one
comparison and is rebuilt.
"""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import hashlib
import io
import multiprocessing.util
import os
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_h5seq import machine, notify
from keras_h5seq.storage import scratch
from keras_h5seq.storage.files import file_at, stamp_of
from keras_h5seq.storage.reader import Reader, as_rows
from keras_h5seq.storage.strided import Strided

if sys.platform != "win32":
    import fcntl

_PREFIX = "keras_h5seq-"
_HEADER_BYTES = 4096


class NoRoomError(Exception):
    """The copy cannot be written. The source is fine, and reading goes on from there."""


@dataclasses.dataclass(frozen=True)
class Place:
    """The path agreed for a copy before it exists, so that any worker can make or find it."""

    path: str
    is_private: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return (private_place, (self.path,)) if self.is_private else (Place, (self.path, False))

    def release(self) -> None:
        """Remove a private copy, unless this is only a worker of the process that owns it."""
        if self.is_private and scratch.local_owner(self.path) == os.getpid():
            scratch.remove(self.path)

    def clear_leftovers(self) -> None:
        if self.is_private:
            scratch.sweep(os.path.dirname(self.path), _PREFIX)
        else:  # copies of earlier versions of the same source
            stem = self.path.rpartition("-")[0]
            stale = glob.glob(f"{glob.escape(stem)}-*")
            scratch.remove(*(path for path in stale if not path.startswith(self.path)))


_private: weakref.WeakValueDictionary[str, Place] = weakref.WeakValueDictionary()


def private_place(path: str | None = None) -> Place:
    """A place in the temporary folder, emptied when its owner exits or loses interest."""
    if path is None or scratch.local_owner(path) is None:
        path = os.path.join(tempfile.gettempdir(), scratch.new_name(_PREFIX))
    place = _private.get(path)
    if place is None:
        place = _private[path] = Place(path, True)
        if scratch.local_owner(path) == os.getpid():
            # Unlike atexit, this also runs when a multiprocessing child ends, and never in a fork.
            multiprocessing.util.Finalize(
                place, scratch.remove, (path, f"{path}.part"), exitpriority=0
            )
    return place


def kept_place(folder: str, request: str, version: str) -> Place:
    name = "-".join(hashlib.sha256(text.encode()).hexdigest()[:24] for text in (request, version))
    return Place(os.path.join(folder, f"{_PREFIX}{name}"), False)


def open_copy(place: Place, source: Reader) -> Reader | None:
    try:
        with open(place.path, "rb") as stream:
            status, header = os.fstat(stream.fileno()), stream.read(_HEADER_BYTES)
    except OSError:
        return None
    is_foreign = place.is_private and sys.platform != "win32" and status.st_uid != os.geteuid()
    size = _HEADER_BYTES + source.shape[0] * source.row_bytes
    if is_foreign or status.st_size != size or header != _header(place, source, status.st_mtime_ns):
        return None
    file = file_at(place.path, stamp=stamp_of(status))
    return Strided(file, _HEADER_BYTES, source.shape, source.dtype) if file.can_map() else None


def write_copy(place: Place, source: Reader, label: str, check: Callable[[], None]) -> None:
    """Make the copy, or wait for whichever thread or process is already making it.

    `check` raises if any file of the source has changed.
    """
    check()
    folder, size = os.path.dirname(place.path), source.shape[0] * source.row_bytes
    with contextlib.ExitStack() as stack:
        with _writing(folder):
            os.makedirs(folder, exist_ok=True)
            place.clear_leftovers()
            stream, partial = stack.enter_context(_claimed(place))
            if open_copy(place, source):
                return
            stream.truncate(0)
            free = machine.free_space(folder)
        if size > free / 2:
            raise NoRoomError(
                f"it would take {machine.format_size(size)}, more than half of the "
                f"{machine.format_size(free)} free in {folder}"
            )
        notify.log.info(
            "Decoding %s once into %s (%s)", label, place.path, machine.format_size(size)
        )
        # Earlier than any later edit, and exact on file systems that count in two-second steps.
        modified = (int(time.time()) // 2 - 1) * 2 * 10**9
        with _writing(folder):
            _write_all(stream, memoryview(_header(place, source, modified)))
        with notify.progress(f"Decoding {machine.format_size(size)}", source.shape[0]) as advance:
            for block in source.blocks():
                values = np.ascontiguousarray(source.read(as_rows(block)))
                with _writing(folder):
                    _write_all(stream, values.reshape(-1).view(np.uint8).data)
                advance(len(block))
        check()
        with _writing(folder):
            if not place.is_private:
                os.fsync(stream.fileno())
            if sys.platform == "win32":  # an open file cannot be renamed there
                stream.close()
            os.utime(partial, ns=(modified, modified))
            try:
                os.link(partial, place.path)  # never over a good copy that another job is reading
            except OSError:
                if not open_copy(place, source):
                    os.replace(partial, place.path)


def _header(place: Place, source: Reader, modified: int) -> bytes:
    content = ascii((os.path.basename(place.path), source.shape, source.dtype.str, modified))
    digest = hashlib.sha256(content.encode()).hexdigest()
    return f"keras_h5seq decoded copy 1\n{digest}\n".encode().ljust(_HEADER_BYTES, b"\0")


def _write_all(stream: io.FileIO, data: memoryview) -> None:
    while data:
        data = data[stream.write(data) :]


@contextlib.contextmanager
def _writing(folder: str) -> Iterator[None]:
    """Tell the copy's own failures from the source's, which must reach the user."""
    try:
        yield
    except OSError as error:
        raise NoRoomError(f"writing in {folder} failed: {error.strerror}") from error


@contextlib.contextmanager
def _claimed(place: Place) -> Iterator[tuple[io.FileIO, str]]:
    """Exclusive use of the partial file. It is its own lock, so a kill leaves no stale one."""
    partial = f"{place.path}.part"
    mode = 0o600 if place.is_private else 0o666

    def create(path: str, flags: int) -> int:
        return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), mode)

    while True:
        stream = io.FileIO(partial, "a", opener=create)
        if not _lock(stream, True):
            # Without locks each job writes its own file: work is repeated, but none is mixed.
            stream.close()
            scratch.remove(partial)
            partial = scratch.new_name(f"{partial}-")
            stream = io.FileIO(partial, "x", opener=create)
        if _is_at(stream, partial):
            break
        stream.close()  # the job before this one renamed or removed it
    try:
        yield stream, partial
    finally:
        if not stream.closed:
            if sys.platform != "win32" and _is_at(stream, partial):
                scratch.remove(partial)
            _lock(stream, False)  # a fork may hold the descriptor open for longer
            stream.close()
        if sys.platform == "win32":
            scratch.remove(partial)


def _lock(stream: io.FileIO, hold: bool) -> bool:
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(stream, fcntl.LOCK_EX if hold else fcntl.LOCK_UN)
    except OSError:
        return False
    return True


def _is_at(stream: io.FileIO, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(stream.fileno()), os.stat(path))
    except FileNotFoundError:
        return False
