"""Where a cache file lives: a path agreed before the file exists, so that workers can find it."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import hashlib
import multiprocessing.util
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any, Literal

import filelock

from keras_h5seq import machine
from keras_h5seq.io import scratch

# "auto", False or an absolute path.
CacheSetting = str | Literal[False]

PREFIX = "keras_h5seq-"
# With more private files than this, their folder is not searched again for each.
_FEW_PLACES = 32


class NoRoomError(Exception):
    """The cache cannot be written. The source is fine, and reading goes on from there."""


@dataclasses.dataclass(frozen=True)
class CachePath:
    """A private place is emptied when its owner exits or loses interest. A kept one stays."""

    path: str
    is_private: bool
    mode: int = 0o600

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_private:
            return private_path, (self.path,)
        return CachePath, (self.path, False, self.mode)

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path)

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def release(self) -> None:
        """Remove a private file, unless this is only a worker of the process that owns it."""
        if self.is_private and scratch.local_owner(self.path) == os.getpid():
            scratch.remove(self.path)

    def is_foreign(self, status: os.stat_result) -> bool:
        is_secret = self.mode == 0o600 and sys.platform != "win32"
        return is_secret and status.st_uid != os.geteuid()

    def require_room(self, size: int) -> None:
        with self.writing():
            os.makedirs(self.folder, exist_ok=True)
            free = machine.free_space(self.folder)
        if size > free / 2:
            raise NoRoomError(
                f"it would take {machine.format_size(size)}, more than half of the "
                f"{machine.format_size(free)} free in {self.folder}"
            )

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Tell the cache's own failures from the source's, which must reach the user."""
        try:
            yield
        except OSError as error:
            raise NoRoomError(f"writing in {self.folder} failed: {error.strerror}") from error

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for whichever thread or process is at work here. Without locks, work is repeated."""
        with self.writing():
            os.makedirs(self.folder, exist_ok=True)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):
                stack.enter_context(filelock.FileLock(f"{self.path}.lock", mode=self.mode))
                stack.callback(scratch.remove, f"{self.path}.lock")
            yield

    @contextlib.contextmanager
    def draft(self) -> Iterator[tuple[int, str]]:
        """A new file to fill and then `publish`: its descriptor and its path."""
        path = scratch.new_name(f"{self.path}.part-")
        with self.writing():
            self._clear_leftovers()
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
            descriptor = os.open(path, flags, self.mode)
        try:
            yield descriptor, path
        finally:
            os.close(descriptor)
            scratch.remove(path)

    def publish(self, draft: str) -> None:
        with self.writing():
            scratch.remove(self.path)
            try:
                os.link(draft, self.path)  # Windows cannot rename an open file
            except FileExistsError:  # another job got there first
                pass
            except OSError:
                os.replace(draft, self.path)

    def _clear_leftovers(self) -> None:
        if self.is_private:
            if self.folder not in _swept or len(_private) < _FEW_PLACES:
                _swept.add(self.folder)
                scratch.remove_abandoned(self.folder, PREFIX)
            return
        # Files of earlier versions of the same source, and the drafts of jobs that were killed.
        stale = glob.glob(f"{glob.escape(self.path.rpartition('-')[0])}-*")
        scratch.remove(*(path for path in stale if not path.startswith(self.path)))
        if any(".part-" in path for path in stale):
            scratch.remove_abandoned(self.folder, f"{os.path.basename(self.path)}.part-")


_private: weakref.WeakValueDictionary[str, CachePath] = weakref.WeakValueDictionary()
_swept: set[str] = set()


def private_path(path: str | None = None) -> CachePath:
    if path is None or scratch.local_owner(path) is None:
        path = os.path.join(tempfile.gettempdir(), scratch.new_name(PREFIX))
    place = _private.get(path)
    if place is None:
        place = _private[path] = CachePath(path, True)
        if scratch.local_owner(path) == os.getpid():
            # Unlike atexit, this also runs when a multiprocessing child ends, and never in a fork.
            multiprocessing.util.Finalize(place, _remove_all, (path,), exitpriority=0)
    return place


def _remove_all(path: str) -> None:
    # A lock is left only by a worker that was ended while it wrote.
    drafts = glob.glob(f"{glob.escape(path)}.*") if os.path.exists(f"{path}.lock") else []
    scratch.remove(path, *drafts)


def cache_path_for(
    cache: CacheSetting, what: object, version: object, is_secret: bool
) -> CachePath | None:
    """None for `cache=False`. In a folder, a new `version` of `what` replaces the old."""
    if not cache or cache == "auto":
        return private_path() if cache else None
    name = "-".join(digest_of(each) for each in (what, version))
    return CachePath(
        os.path.join(cache, PREFIX + name), False, 0o600 if is_secret else 0o666 & ~_umask()
    )


def digest_of(plain: object) -> str:
    return hashlib.sha256(ascii(plain).encode()).hexdigest()[:24]


def _umask() -> int:
    """Asked without setting it, which other threads would feel."""
    with contextlib.suppress(OSError, IndexError), open("/proc/self/status") as status:
        return int(status.read().split("Umask:")[1].split()[0], 8)
    return 0o022
