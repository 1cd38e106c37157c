"""Files on a disk of this machine, or mounted on it."""

from __future__ import annotations

import contextlib
import mmap
import multiprocessing
import operator
import os
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np

from keras_h5seq.io import prefetch, ranges
from keras_h5seq.io.file import File, has_handles_to_spare
from keras_h5seq.io.opening import open_hdf5
from keras_h5seq.rows import Array, Rows

_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
# For more ranges than this, mapping a file is quicker than reading each.
_FEW_RANGES = 8

_known: weakref.WeakValueDictionary[tuple[str, bool | None], LocalFile]
_known = weakref.WeakValueDictionary()

# The change time catches a rewrite that kept the size and the modification time, as `cp -p` can.
fingerprint_of: Callable[[os.stat_result], tuple[int, ...]] = operator.attrgetter(
    *("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns", "st_mode", "st_nlink", "st_uid", "st_gid")
)


class LocalFile(File):
    """Get it from `file_at`, so that all readers share its handles."""

    def __init__(self, path: str, locking: bool | None, fingerprint: tuple[int, ...]) -> None:
        super().__init__()
        self.path, self.key, self.locking, self.fingerprint, self.size = (
            path,
            path,
            locking,
            fingerprint,
            fingerprint[1],
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return file_at, (self.path, self.locking, self.fingerprint, self.writer)

    def is_unchanged(self) -> bool:
        return self._present_fingerprint() == self.fingerprint

    def is_same_inode(self) -> bool:
        return self._present_fingerprint()[:1] == self.fingerprint[:1]

    def has_only_new_rights(self) -> bool:
        """Whether `chmod`, `chown` or `ln` accounts for the change."""
        now = self._present_fingerprint()
        return now[:3] == self.fingerprint[:3] and now[4:] != self.fingerprint[4:]

    def is_settled(self) -> bool:
        # File systems keep time by a coarse clock, and some in steps of two seconds.
        changed: int = self.fingerprint[3]
        return time.time_ns() - changed > (20 * 10**6 if changed % 10**9 else 2 * 10**9)

    def change_error(self) -> OSError:
        now = self._present_fingerprint()
        if not now:
            return FileNotFoundError(
                f"{self.path} was deleted or moved after it was opened. Put it back, then create "
                "the H5Sequence or H5Array again."
            )
        if now[0] != self.fingerprint[0]:
            how = "replaced"
        else:
            how = "truncated" if now[1] < self.size else "modified, or opened for writing"
        return OSError(
            f"{self.path} has changed since it was opened: it was {how}, so its rows may no longer "
            "be the same. Finish writing the file, then create the H5Sequence or H5Array again."
        )

    def gather(self, offsets: Rows, size: int) -> Array:
        if offsets.size > _FEW_RANGES and (buffer := self._map_if_possible()):
            return ranges.gather(buffer, offsets, size)
        raw = np.empty((offsets.size, size), np.uint8)
        with self._descriptor() as descriptor:
            for row, offset in zip(raw, offsets.ravel().tolist(), strict=True):
                self._read_into(descriptor, row.data, offset)
        return raw.ravel()

    def pieces(self, offsets: Rows, sizes: Rows) -> Iterator[bytes | memoryview]:
        spans = zip(offsets.tolist(), sizes.tolist(), strict=True)
        is_worth_mapping = True in self._handles or (len(sizes) > 1 and has_handles_to_spare())
        if is_worth_mapping and (buffer := self._map_if_possible()):
            yield from [buffer[offset : offset + size] for offset, size in spans]
            return
        with self._descriptor() as descriptor:
            for offset, size in spans:
                self._read_into(descriptor, piece := np.empty(size, np.uint8).data, offset)
                yield piece

    def expect(self, offsets: Rows, sizes: Rows | int) -> None:
        # Through a descriptor, each range would hand the GIL to another thread and wait for it.
        if buffer := self._handles.get(True):
            prefetch.announce_mapped(buffer, offsets, sizes)
            return
        with self._descriptor() as descriptor:
            prefetch.announce(descriptor, offsets, sizes)

    def hdf5(self, *, despite_writers: bool = False) -> h5py.File:
        # A worker outlasts `fit`, and its lock would keep the user from writing afterwards.
        is_lasting = despite_writers and multiprocessing.current_process().daemon
        locking = False if is_lasting else self.locking
        return open_hdf5(self.path, locking, despite_writers=despite_writers)

    def open(self) -> int:
        try:
            descriptor = os.open(self.path, _READ_ONLY)
        except FileNotFoundError:
            raise self.change_error() from None
        if fingerprint_of(os.fstat(descriptor))[:3] != self.fingerprint[:3]:
            os.close(descriptor)
            raise self.change_error()
        return descriptor

    def mapped(self, *, random: bool = True) -> memoryview:
        return self._handles.get(random) or self.handle(random, lambda: map_of(self, random))

    def can_map(self, offsets: Rows, sizes: Rows | int) -> bool:
        return self._map_if_possible() is not None

    def _map_if_possible(self) -> memoryview | None:
        """None on the few file systems that refuse, and under a tight `ulimit -v`."""
        try:
            return self.mapped()
        except (OSError, ValueError):
            return None

    def _present_fingerprint(self) -> tuple[int, ...]:
        try:
            return fingerprint_of(os.stat(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return ()

    @contextlib.contextmanager
    def _descriptor(self) -> Iterator[int]:
        descriptor = self.open()
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _read_into(self, descriptor: int, target: memoryview, offset: int) -> None:
        while target:  # one call moves at most 2 GB
            if hasattr(os, "preadv"):
                count = os.preadv(descriptor, (target,), offset)
            else:
                os.lseek(descriptor, offset, os.SEEK_SET)
                data = os.read(descriptor, min(len(target), 2**24))
                count = len(data)
                target[:count] = data
            if count == 0:
                raise self.change_error()
            target, offset = target[count:], offset + count


def map_of(file: File, random: bool) -> memoryview:
    descriptor = file.open()
    try:
        mapping = mmap.mmap(descriptor, file.size, access=mmap.ACCESS_READ)
    finally:
        os.close(descriptor)
    if random and hasattr(mmap, "MADV_RANDOM"):
        mapping.madvise(mmap.MADV_RANDOM)
    return memoryview(mapping)


def file_at(
    path: str,
    locking: bool | None = None,
    fingerprint: tuple[int, ...] | None = None,
    writer: int = 0,
) -> LocalFile:
    """The shared `File` for `path`, as it is now or as `fingerprint` says it was."""
    fingerprint = fingerprint or fingerprint_of(os.stat(path))
    file = _known.get((path, locking))
    if file is None or file.fingerprint != fingerprint:
        if file is not None:
            # HDF5 would answer a new open of this path from the old handle's cached metadata.
            file.close()
        file = _known[path, locking] = LocalFile(path, locking, fingerprint)
    file.writer = file.writer or writer
    return file


def file_of(identifier: Any, locking: bool | None) -> LocalFile:
    """The file that really holds an open object: a link may have led elsewhere."""
    holder = h5py.h5i.get_file_id(identifier)
    is_held = bool(holder.get_intent() & h5py.h5f.ACC_RDWR)
    if is_held:
        # The user has it open for writing, and the direct readers see only what is on disk.
        h5py.h5f.flush(holder)
    path = os.path.abspath(os.fsdecode(holder.name))
    return file_at(path, locking, writer=os.getpid() if is_held else 0)


def inodes_open_in_hdf5() -> set[int]:
    """Of the files that this process has open through h5py, whose bytes on disk may lag behind."""
    inodes = set()
    for identifier in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        with contextlib.suppress(Exception):  # other drivers have no descriptor
            if identifier.get_intent() & h5py.h5f.ACC_RDWR:
                inodes.add(os.fstat(identifier.get_vfd_handle()).st_ino)
    return inodes
