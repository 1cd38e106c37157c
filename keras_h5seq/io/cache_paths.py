"""Where a cache file lives: a path agreed before the file exists, so that workers can find it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import glob
import hashlib
import multiprocessing.util
import os
import tempfile
import time
import weakref
from collections.abc import Iterator
from typing import Any, Literal

import filelock

from keras_h5seq import machine, system
from keras_h5seq.io import scratch
from keras_h5seq.rows import Array

# "auto", False or an absolute path.
CacheSetting = str | Literal[False]

PREFIX = "keras_h5seq-"
_DIGEST_LENGTH = 24
# With more cache files than this, their folder is not searched again for each.
_FEW_PATHS = 32
# How long a measurement of the free space is trusted.
_MEASURED_SECONDS = 1


class NoRoomError(Exception):
    """The cache cannot be written. The source is fine, and reading goes on from there."""


@dataclasses.dataclass(frozen=True)
class CachePath:
    """The path of a cache file.

    A private file is removed when the process that owns it exits or drops this object. A kept file,
    in a folder that the user named, stays for later runs.

    All the cache files that a process uses in one folder share one allowance of disk: half of the
    space that would be free without them.
    """

    path: str
    is_private: bool
    mode: int = 0o600

    def __post_init__(self) -> None:
        _in_use[id(self)] = self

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
        """Whether another user planted the file, where it should be readable by us alone."""
        if self.mode != 0o600 or not system.is_owned_by_another(status):
            return False
        # Some mounts report one owner for all files, whoever has written them.
        try:
            with tempfile.TemporaryFile(dir=self.folder) as ours:
                return status.st_uid != os.fstat(ours.fileno()).st_uid
        except OSError:
            return True

    def room(self) -> float:
        """The bytes that are left of the allowance of this file's folder."""
        folder = self.folder
        # `valuerefs` is a snapshot, which other threads cannot change under the loop.
        in_use = [reference() for reference in _in_use.valuerefs()]
        paths = {cache.path for cache in in_use if cache and cache.folder == folder}
        used = sum(map(system.allocated_bytes, paths))
        with self.writing():
            os.makedirs(folder, exist_ok=True)
            return machine.free_space(folder, used) / 2 - used

    def require_room(self, size: int) -> None:
        if size > (room := self.room()):
            left = machine.format_size(max(0, room))
            raise NoRoomError(
                f"it would take {machine.format_size(size)}, and caches take at most half of the "
                f"free space in {self.folder}, which leaves {left}"
            )

    def spend(self, size: int) -> bool:
        """Take `size` bytes from the allowance, and return whether they were left.

        The disk is measured only now and then. Between measurements, a credit is drawn on.
        """
        credit, expiry = _credits.get(self.folder, (0, 0))
        if time.monotonic() > expiry or 0 < credit < size:
            room = self.room()
            expiry = time.monotonic() + _MEASURED_SECONDS
            credit = 0
            if room >= size:
                # Other processes draw on the same allowance, so each takes a small part at a time.
                credit = size + room / 16
        is_granted = credit >= size
        if is_granted:
            credit -= size
        _credits[self.folder] = (credit, expiry)
        return is_granted

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turn an `OSError` into `NoRoomError`. Only the errors of users' files must reach them."""
        try:
            yield
        except OSError as error:
            raise NoRoomError(f"writing in {self.folder} failed: {error.strerror}") from error

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for whoever is writing this file. Where locks do not work, both do the work."""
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
        with scratch.draft(f"{self.path}.part-") as path:
            with self.writing():
                os.makedirs(self.folder, exist_ok=True)
                self._clear_leftovers()
                flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | system.BINARY
                descriptor = os.open(path, flags, self.mode)
            try:
                yield descriptor, path
            finally:
                os.close(descriptor)

    def publish(self, draft: str) -> None:
        """Give a finished draft this path, unless another job gets there first."""
        with self.writing():
            scratch.remove(self.path)  # Windows cannot rename the open draft over it
            scratch.publish(draft, self.path, overwrite=False)

    def _clear_leftovers(self) -> None:
        if self.is_private:
            if self.folder not in _searched or len(_private) < _FEW_PATHS:
                _searched.add(self.folder)
                scratch.remove_abandoned(self.folder, PREFIX)
            return
        # Files of earlier versions of the same source, and the drafts of jobs that were killed.
        relatives = _kept_files_in(self.folder)[_source_of(self.path)]
        scratch.remove(*(path for path in relatives if not path.startswith(self.path)))
        if any(".part-" in path for path in relatives):
            scratch.remove_abandoned(self.folder, f"{os.path.basename(self.path)}.part-")
        relatives.append(self.path)


_private: weakref.WeakValueDictionary[str, CachePath] = weakref.WeakValueDictionary()
# The folders that were searched for the files of dead processes.
_searched: set[str] = set()
# By folder and then by source: the files that were found there, and those that we have added.
_kept_files: dict[str, collections.defaultdict[str, list[str]]] = {}
_in_use: weakref.WeakValueDictionary[int, CachePath] = weakref.WeakValueDictionary()
# By folder: the bytes that may be written before the disk is measured again, and until when.
_credits: dict[str, tuple[float, float]] = {}
# The objects that hold a map of each cache file.
mapped_by: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def private_path(path: str | None = None) -> CachePath:
    """A new temporary path; or `path` again, if the process that owns it is alive on this host."""
    if path is None or scratch.local_owner(path) is None:
        path = os.path.join(tempfile.gettempdir(), scratch.new_name(PREFIX))
    known = _private.get(path)
    if known is None:
        known = _private[path] = CachePath(path, is_private=True)
        if scratch.local_owner(path) == os.getpid():
            # Unlike atexit, this also runs when a multiprocessing child ends, and never in a fork.
            # A negative priority puts it after the end of the workers, which could write again.
            multiprocessing.util.Finalize(known, _remove_all, (path,), exitpriority=-1)
    return known


def _kept_files_in(folder: str) -> collections.defaultdict[str, list[str]]:
    """The paths in a folder, by the source of which each is a cache file."""
    is_small = len(_kept_files.get(folder, ())) < _FEW_PATHS
    if is_small or len(_in_use) < _FEW_PATHS:
        by_source = collections.defaultdict(list)
        for name in os.listdir(folder):
            by_source[_source_of(name)].append(os.path.join(folder, name))
        _kept_files[folder] = by_source
    return _kept_files[folder]


def _source_of(path: str) -> str:
    """The start of a kept file's name, which all versions of one source share."""
    return os.path.basename(path)[: len(f"{PREFIX}-") + _DIGEST_LENGTH]


def _remove_all(path: str) -> None:
    drafts = []
    if os.path.exists(f"{path}.lock"):  # left only by a worker that was ended while it wrote
        drafts = glob.glob(f"{glob.escape(path)}.*")
    scratch.remove(path, *drafts)
    if os.path.exists(path):  # Windows removes no file that is still mapped, as it is at exit
        for holder in [holder for holder, mapped in mapped_by.items() if mapped == path]:
            vars(holder).clear()
        scratch.remove(path)


def cache_path_for(
    cache: CacheSetting, what: object, version: object, is_secret: bool, *, is_mapped: bool = True
) -> CachePath | None:
    """Where to cache `what`, or None for `cache=False`. A new `version` replaces the old one.

    Args:
        is_secret: Whether only this user may read the file.
        is_mapped: Whether the file is written through a map. Hosts never share such a file: over
            NFS, each writes whole pages back, and would put zeros over another's new block.
    """
    if not cache:
        return None
    if cache == "auto":
        return private_path()
    if is_mapped and machine.may_be_shared(cache):
        what = (what, scratch.HOST)
    name = f"{PREFIX}{digest_of(what)}-{digest_of(version)}"
    mode = 0o600 if is_secret else 0o666 & ~system.umask()
    return CachePath(os.path.join(cache, name), is_private=False, mode=mode)


def digest_of(plain: object) -> str:
    return hashlib.sha256(ascii(plain).encode()).hexdigest()[:_DIGEST_LENGTH]


def digest_of_arrays(*arrays: Array) -> str:
    """As `digest_of`, without spelling out the values."""
    hashes = [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays]
    return digest_of(([array.shape for array in arrays], hashes))
