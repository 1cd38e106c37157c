"""Files on a disk of this machine, or mounted on it."""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import h5py
import imagecodecs
import numpy as np

from keras_h5seq import system
from keras_h5seq.io import page_cache
from keras_h5seq.io.file import File, Located
from keras_h5seq.io.opening import open_hdf5
from keras_h5seq.rows import Rows

# For more ranges than this, mapping a file is quicker than reading each.
_FEW_RANGES = 8
# A file's content is sampled in so many bytes for each step of its size, in at most so many places.
_SAMPLE_BYTES, _SAMPLE_STEP, _MOST_SAMPLES = 2**16, 2**24, 16

_known: weakref.WeakValueDictionary[tuple[str, bool | None], LocalFile]
_known = weakref.WeakValueDictionary()


class LocalFile(File):
    """Get one from `file_at`, so that all readers share its handles."""

    def __init__(self, path: str, locking: bool | None, fingerprint: tuple[int, ...]) -> None:
        super().__init__()
        self.path, self.key, self.locking = path, path, locking
        self.fingerprint, self.size = fingerprint, fingerprint[1]
        # The latest fingerprint that was found to be of this version, and a sample's checksum.
        self._accepted: tuple[int, ...] | None = None
        self._checksum: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        state = {} if self._checksum is None else {"_checksum": self._checksum}
        return file_at, (self.path, self.locking, self.fingerprint, self.writer), state

    def is_unchanged(self) -> bool:
        now = self._present_fingerprint()
        if now == self._accepted:
            return True
        if now[:3] != self.fingerprint[:3]:
            return False
        # `chmod`, `ln` and extended attributes move only the change time. So does a rewrite that
        # keeps the size and the modification time, as `cp -p` can, but that shows in the content.
        checksum = self._sampled_checksum()
        if self._checksum not in (None, checksum):
            return False
        self._accepted, self._checksum = now, checksum
        return True

    def is_same_inode(self) -> bool:
        return self._present_fingerprint()[:1] == self.fingerprint[:1]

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

    def view(self, offsets: Rows, sizes: Rows | int) -> Located:
        if (offsets.size > _FEW_RANGES or True in self._handles) and (buffer := self.mapped()):
            return buffer, offsets
        sizes = np.broadcast_to(sizes, offsets.shape).ravel()
        buffer = memoryview(b"".join(self.pieces(offsets.ravel(), sizes)))
        return buffer, (sizes.cumsum() - sizes).reshape(offsets.shape)

    def pieces(self, offsets: Rows, sizes: Rows) -> Iterator[bytes]:
        """Never from a map: a decoder is slow, and a file cut short under it would be SIGBUS."""
        with page_cache.opened(self) as descriptor:
            for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
                piece = system.read_at(descriptor, size, offset)
                while len(piece) < size:  # one call moves at most 2 GB
                    if not (
                        more := system.read_at(descriptor, size - len(piece), offset + len(piece))
                    ):
                        raise self.change_error()
                    piece += more
                yield piece

    def expect(self, offsets: Rows, sizes: Rows | int) -> None:
        if offsets.size > _FEW_RANGES and (buffer := self.mapped()):
            page_cache.announce_mapped(buffer, offsets, sizes)
        else:
            with page_cache.opened(self) as descriptor:
                page_cache.announce(descriptor, offsets, sizes)

    def load(self, offsets: Rows, sizes: Rows | int, stop: threading.Event | None = None) -> None:
        page_cache.load(self, offsets, sizes)

    def hdf5(self, *, despite_writers: bool = False) -> h5py.File:
        # A worker outlasts `fit`, and its lock would keep the user from writing afterwards.
        locking = False if despite_writers and system.is_worker() else self.locking
        return open_hdf5(self.path, locking, despite_writers=despite_writers)

    def open(self) -> int:
        try:
            descriptor = os.open(self.path, os.O_RDONLY | system.BINARY)
        except FileNotFoundError:
            raise self.change_error() from None
        if system.fingerprint_of(os.fstat(descriptor))[:3] != self.fingerprint[:3]:
            os.close(descriptor)
            raise self.change_error()
        return descriptor

    def mapped(self, *, random: bool = True) -> memoryview | None:
        try:
            return self._handles.get(random) or self.handle(random, lambda: self._new_map(random))
        except (OSError, ValueError):  # a few file systems refuse, as does a tight `ulimit -v`
            return None

    def _new_map(self, random: bool) -> memoryview:
        with page_cache.opened(self) as descriptor:
            mapping = mmap.mmap(descriptor, self.size, access=mmap.ACCESS_READ)
        if random:
            system.advise(mapping, "MADV_RANDOM")
        return memoryview(mapping)

    def _present_fingerprint(self) -> tuple[int, ...]:
        try:
            return system.fingerprint_of(os.stat(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return ()

    def _sampled_checksum(self) -> int:
        count = min(1 + self.size // _SAMPLE_STEP, _MOST_SAMPLES)
        size = min(self.size, _SAMPLE_BYTES)
        offsets = (2 * np.arange(count) + 1) * (self.size - size) // (2 * count)
        return int(imagecodecs.deflate_crc32(b"".join(self.pieces(offsets, np.full(count, size)))))


def file_at(
    path: str,
    locking: bool | None = None,
    fingerprint: tuple[int, ...] | None = None,
    writer: int = 0,
) -> LocalFile:
    """The shared `File` for `path`, as it is now or as `fingerprint` says it was."""
    fingerprint = fingerprint or system.fingerprint_of(os.stat(path))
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
