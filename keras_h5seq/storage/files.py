"""A file as it was when scanned, and the bounded set of handles open on such files."""

from __future__ import annotations

import contextlib
import mmap
import multiprocessing
import operator
import os
import weakref
from collections.abc import Callable
from typing import Any

import h5py

from keras_h5seq import machine
from keras_h5seq.storage.opening import open_hdf5

Stamp = tuple[int, int, int]

_DATASETS_KEPT_OPEN = 64
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)

_known: weakref.WeakValueDictionary[tuple[str, bool | None], File] = weakref.WeakValueDictionary()
# Those with handles, oldest first.
_opened: weakref.WeakKeyDictionary[File, None] = weakref.WeakKeyDictionary()


stamp_of: Callable[[os.stat_result], Stamp] = operator.attrgetter(
    "st_ino", "st_size", "st_mtime_ns"
)


class File:
    """One version of one file. Get it from `file_at`, so that all readers share its handles.

    Handles are never closed outright, only dropped: whichever thread is still reading keeps its
    own reference, and the last reference closes it. That needs no lock, and so survives a fork.

    Attributes:
        writer: The id of the process that scanned it, if that had it open for writing; else 0.
        dependents: Whatever holds on to its map, and must be closed with it.
    """

    __slots__ = ("__weakref__", "_handles", "dependents", "locking", "path", "stamp", "writer")

    def __init__(self, path: str, locking: bool | None, stamp: Stamp, writer: int) -> None:
        self.path, self.locking, self.stamp, self.writer = path, locking, stamp, writer
        self._handles: dict[str, Any] = {}
        self.dependents: list[weakref.ref[Any]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return file_at, (self.path, self.locking, self.stamp, self.writer)

    @property
    def size(self) -> int:
        return self.stamp[1]

    def is_unchanged(self) -> bool:
        try:
            return stamp_of(os.stat(self.path)) == self.stamp
        except (FileNotFoundError, NotADirectoryError):
            return False

    def is_same_inode(self) -> bool:
        return os.path.exists(self.path) and os.stat(self.path).st_ino == self.stamp[0]

    def change_error(self) -> OSError:
        remedy = "Finish writing the file, then create the H5Sequence or H5Array again."
        try:
            inode, size, _ = stamp_of(os.stat(self.path))
        except OSError:
            return FileNotFoundError(
                f"{self.path} was deleted or moved after it was opened. Put it back, then create "
                "the H5Sequence or H5Array again."
            )
        if inode != self.stamp[0]:
            how = "replaced"
        else:
            how = "truncated" if size < self.size else "modified, or opened for writing"
        return OSError(
            f"{self.path} has changed since it was opened: it was {how}, so its rows may no longer "
            f"be the same. {remedy}"
        )

    def open(self) -> int:
        """A descriptor of the caller's own, to close with `os.close`."""
        return os.open(self.path, _READ_ONLY)

    def read_into(self, descriptor: int, target: memoryview, offset: int) -> None:
        while target:  # one call moves at most 2 GB
            if hasattr(os, "preadv"):
                count = os.preadv(descriptor, (target,), offset)
            else:
                os.lseek(descriptor, offset, os.SEEK_SET)
                data = os.read(descriptor, min(len(target), 2**24))
                count = len(data)
                target[:count] = data
            if count == len(target):
                return
            if count == 0:
                raise self.change_error()
            target, offset = target[count:], offset + count

    def mapped(self, *, random: bool = True) -> memoryview:
        """The whole file, mapped. `random` turns read-ahead off: see `prefetch`."""
        kind = "random" if random else "plain"
        view: memoryview | None = self._handles.get(kind)
        if view is None:
            with open(self.path, "rb", buffering=0) as stream:
                if stamp_of(os.fstat(stream.fileno())) != self.stamp:
                    raise self.change_error()
                mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            if random and hasattr(mmap, "MADV_RANDOM"):
                mapping.madvise(mmap.MADV_RANDOM)
            view = memoryview(mapping)
            self._keep(kind, view)
        return view

    def can_map(self) -> bool:
        """False on the few file systems that refuse, and under a tight `ulimit -v`."""
        try:
            self.mapped()
        except (OSError, ValueError):
            return False
        return True

    def dataset(self, key: bytes) -> h5py.Dataset:
        handle: tuple[h5py.File, dict[bytes, h5py.Dataset]] | None = self._handles.get("hdf5")
        if handle is None:
            # A writer's lock is no obstacle by now: the stamp tells whether the file has changed.
            # A worker outlasts `fit`, and its lock would keep the user from writing afterwards.
            locking = False if multiprocessing.current_process().daemon else self.locking
            handle = open_hdf5(self.path, locking, despite_writers=True), {}
            self._keep("hdf5", handle)
        root, datasets = handle
        dataset = datasets.get(key)
        if dataset is None:
            if len(datasets) >= _DATASETS_KEPT_OPEN:
                datasets.clear()
            dataset = datasets[key] = root[key]
        return dataset

    def close(self) -> None:
        self._handles.clear()
        _opened.pop(self, None)
        dependents, self.dependents = self.dependents, []
        for reference in dependents:
            if dependent := reference():
                dependent.close()

    def _keep(self, kind: str, handle: object) -> None:
        self._handles[kind] = handle
        _opened[self] = None
        budget = machine.handle_budget()
        with contextlib.suppress(RuntimeError, StopIteration):  # another thread is at it too
            while len(_opened) > budget:
                next(iter(_opened)).close()


def file_at(
    path: str, locking: bool | None = None, stamp: Stamp | None = None, writer: int = 0
) -> File:
    """The shared `File` for `path`, as it is now or as `stamp` says it was."""
    stamp = stamp or stamp_of(os.stat(path))
    file = _known.get((path, locking))
    if file is None or file.stamp != stamp:
        if file is not None:
            # HDF5 would answer a new open of this path from the old handle's cached metadata.
            file.close()
        file = _known[path, locking] = File(path, locking, stamp, writer)
    file.writer = file.writer or writer
    return file


def file_of(item: h5py.HLObject, locking: bool | None) -> File:
    """The file that really holds an open dataset or group: a link may have led elsewhere."""
    identifier = h5py.h5i.get_file_id(item.id)
    held = bool(identifier.get_intent() & h5py.h5f.ACC_RDWR)
    if held:
        # The user has it open for writing, and the direct readers see only what is on disk.
        h5py.h5f.flush(identifier)
    return file_at(
        os.path.abspath(os.fsdecode(identifier.name)), locking, writer=os.getpid() if held else 0
    )
