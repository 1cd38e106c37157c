"""Files on a disk of this machine."""

from __future__ import annotations

import mmap
import os
import time
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import h5py
import imagecodecs
import numpy as np

from keras_h5seq import system
from keras_h5seq.io import page_cache
from keras_h5seq.io.cache_paths import CacheSetting
from keras_h5seq.io.file import File, Located
from keras_h5seq.io.h5py_files import open_hdf5
from keras_h5seq.io.ranges import ByteSpan
from keras_h5seq.rows import Rows

# For more ranges than this, mapping a file is quicker than reading each.
_FEW_RANGES = 8
# A file's content is sampled in one place for each step of its size, up to a number of places.
_SAMPLE_BYTES = 2**16
_SAMPLE_STEP = 2**24
_MOST_SAMPLES = 16
# The parts of a local file's fingerprint.
_INODE, _SIZE, _MODIFIED, _CHANGED = range(4)

_known: weakref.WeakValueDictionary[tuple[str, bool | None, CacheSetting], LocalFile]
_known = weakref.WeakValueDictionary()


class LocalFile(File):
    """A file on a local disk. Get one from `file_at`, so that all readers share its handles."""

    @classmethod
    def shared(
        cls,
        path: str,
        locking: bool | None,
        fingerprint: tuple[int, ...],
        writer: int,
        cache: CacheSetting,
    ) -> LocalFile:
        file = _known.get((path, locking, cache))
        if file is None or file.fingerprint != fingerprint or file.has_other_content:
            if file is not None:
                # HDF5 would answer a new open of this path from the old handle's cached metadata.
                file.drop_handles()
            file = _known[path, locking, cache] = cls(path, locking, fingerprint, cache)
        file.writer = file.writer or writer
        return file

    def __init__(
        self, path: str, locking: bool | None, fingerprint: tuple[int, ...], cache: CacheSetting
    ) -> None:
        File.__init__(self)
        self.path = path
        self.key = path
        self.locking = locking
        self.cache = cache
        self.fingerprint = fingerprint
        self.size = fingerprint[_SIZE]
        self.has_other_content = False
        # The latest fingerprint that was found to be of this version, and a sample's checksum.
        self._accepted: tuple[int, ...] | None = None
        self._checksum: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        state = {}
        if self._checksum is not None:
            state["_checksum"] = self._checksum
        arguments = (self.path, self.locking, self.fingerprint, self.writer, self.cache)
        return _unpickled, (type(self), *arguments), state

    @property
    def identity(self) -> Hashable:
        if self.fingerprint[_INODE] > 0:
            return self.fingerprint
        return os.path.realpath(self.path)  # a mount, or a file system that has no inodes

    def is_unchanged(self) -> bool:
        now = self._present_fingerprint()
        if now == self._accepted:
            return True
        if not self._may_be_this_version(now):
            return False
        # `chmod`, `ln` and extended attributes move only the change time. So does a rewrite that
        # keeps the size and the modification time, as `cp -p` can, but that shows in the content.
        checksum = self._sampled_checksum()
        self.has_other_content = self._checksum not in (None, checksum)
        if self.has_other_content:
            return False
        self._accepted = now
        self._checksum = checksum
        return True

    def has_our_inode(self, fingerprint: tuple[int, ...]) -> bool:
        return bool(fingerprint[_INODE] == self.fingerprint[_INODE])

    def is_same_inode(self) -> bool:
        now = self._present_fingerprint()
        return bool(now) and self.has_our_inode(now)

    def is_settled(self) -> bool:
        # File systems keep time by a coarse clock, and some in steps of two seconds.
        changed: int = self.fingerprint[_CHANGED]
        counts_whole_seconds = changed % 10**9 == 0
        tick_ns = 2 * 10**9 if counts_whole_seconds else 20 * 10**6
        return time.time_ns() - changed > tick_ns

    def change_error(self) -> OSError:
        now = self._present_fingerprint()
        if not now:
            return FileNotFoundError(
                f"{self.path} was deleted or moved after it was opened. Put it back, then create "
                "the H5Sequence or H5Array again."
            )
        if not self.has_our_inode(now):
            how = "replaced"
        elif now[_SIZE] < self.size:
            how = "truncated"
        else:
            how = "modified, or opened for writing"
        return OSError(
            f"{self.path} has changed since it was opened: it was {how}, so its rows may no longer "
            "be the same. Finish writing the file, then create the H5Sequence or H5Array again."
        )

    def view(self, offsets: Rows, sizes: Rows | int) -> Located:
        prefers_map = offsets.size > _FEW_RANGES or "random_map" in self._handles
        if prefers_map and (buffer := self.mapped()):
            return buffer, offsets
        sizes = np.broadcast_to(sizes, offsets.shape).ravel()
        buffer = memoryview(b"".join(self.pieces(offsets.ravel(), sizes)))
        return buffer, (sizes.cumsum() - sizes).reshape(offsets.shape)

    def pieces(self, offsets: Rows, sizes: Rows) -> Iterator[bytes | memoryview]:
        """Each range by `pread`. From a map, a file cut short under a slow decoder means SIGBUS."""
        with page_cache.opened(self) as descriptor:
            for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
                yield self.read_exactly(descriptor, size, offset)

    def read_exactly(self, descriptor: int, size: int, offset: int) -> bytes:
        piece = system.read_at(descriptor, size, offset)
        while len(piece) < size:  # one call moves at most 2 GB
            more = system.read_at(descriptor, size - len(piece), offset + len(piece))
            if not more:
                raise self.change_error()
            piece += more
        return piece

    def read_sample(self, spans: list[ByteSpan]) -> list[bytes]:
        """Some bytes of whatever file is at the path now."""
        with page_cache.opened(self) as descriptor:
            return [self.read_exactly(descriptor, stop - start, start) for start, stop in spans]

    def expect(self, offsets: Rows, sizes: Rows | int) -> None:
        if offsets.size > _FEW_RANGES and (buffer := self.mapped()):
            page_cache.announce_mapped(buffer, offsets, sizes)
        else:
            with page_cache.opened(self) as descriptor:
                page_cache.announce(descriptor, offsets, sizes)

    def load(self, offsets: Rows, sizes: Rows | int) -> None:
        page_cache.load(self, offsets, sizes, self._handles.get("random_map"))

    def hdf5(self, *, despite_writers: bool = False) -> h5py.File:
        # A worker outlasts `fit`, and its lock would keep the user from writing afterwards.
        locking = False if despite_writers and system.is_worker() else self.locking
        return open_hdf5(self.path, locking, despite_writers=despite_writers)

    def open(self) -> int:
        try:
            descriptor = os.open(self.path, os.O_RDONLY | system.BINARY)
        except FileNotFoundError:
            raise self.change_error() from None
        if not self._may_be_this_version(system.fingerprint_of(os.fstat(descriptor))):
            os.close(descriptor)
            raise self.change_error()
        return descriptor

    def mapped(self, *, random: bool = True) -> memoryview | None:
        kind = "random_map" if random else "sequential_map"
        try:
            return self._handles.get(kind) or self.handle(kind, lambda: self._new_map(random))
        except (OSError, ValueError):  # a few file systems refuse, as does a tight `ulimit -v`
            return None

    def _new_map(self, random: bool) -> memoryview:
        with page_cache.opened(self) as descriptor:
            mapping = mmap.mmap(descriptor, self.size, access=mmap.ACCESS_READ)
        if random:
            system.advise(mapping, "MADV_RANDOM")
        return memoryview(mapping)

    def _may_be_this_version(self, fingerprint: tuple[int, ...]) -> bool:
        if not fingerprint:
            return False
        has_our_size = fingerprint[_SIZE] == self.size
        has_our_time = fingerprint[_MODIFIED] == self.fingerprint[_MODIFIED]
        return has_our_size and has_our_time and self.has_our_inode(fingerprint)

    def _present_fingerprint(self) -> tuple[int, ...]:
        """The fingerprint of whatever is at the path now; empty if nothing is."""
        try:
            return system.fingerprint_of(os.stat(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return ()

    def _sampled_checksum(self) -> int:
        count = min(1 + self.size // _SAMPLE_STEP, _MOST_SAMPLES)
        size = min(self.size, _SAMPLE_BYTES)
        offsets = (2 * np.arange(count) + 1) * (self.size - size) // (2 * count)
        sample = self.read_sample([(offset, offset + size) for offset in offsets.tolist()])
        return int(imagecodecs.deflate_crc32(b"".join(sample)))


def _unpickled(kind: type[LocalFile], *arguments: Any) -> LocalFile:
    """Call `kind.shared`. cloudpickle would copy that method by value, with every known file."""
    return kind.shared(*arguments)
