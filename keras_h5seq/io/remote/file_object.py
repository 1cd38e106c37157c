"""A remote file as h5py reads it: for metadata, and for layouts that have no direct reader."""

from __future__ import annotations

import contextlib
import contextvars
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from keras_h5seq.io.file_object import FileObject
from keras_h5seq.io.mirrored import MirroredFile
from keras_h5seq.rows import Rows

T = TypeVar("T")

# Metadata that belongs together tends to lie together.
_READ_AHEAD = 2**14
_MOST_RESTARTS = 6
# The parts of a node in HDF5's version 1 B-trees, in bytes.
_NODE_HEADER = 24
_ADDRESS = 8
_GROUP_KEY = 8
# A node of a chunk index has room for this many children, and one more key.
_CHUNK_NODE_CHILDREN = 64

# Inside `without_holding_h5py`: the pages that a read lacked, and so failed for.
_misses: contextvars.ContextVar[list[Rows] | None]
_misses = contextvars.ContextVar("misses", default=None)


class RemoteFileObject(FileObject):
    """A `FileObject` that fetches ahead of HDF5's small reads."""

    _file: MirroredFile

    def readinto(self, target: Any) -> int:
        file = self._file
        target = memoryview(target).cast("B")
        offset = np.array([self._position])
        size = max(0, min(len(target), file.size - self._position))
        if size and len(file.absent(file.pages_under(offset, size))):
            size_ahead = max(size, _READ_AHEAD)
            misses = _misses.get()
            if misses is not None:
                misses.append(file.absent(file.pages_under(offset, size_ahead)))
                raise BlockingIOError("not fetched yet")
            file.expect(offset, size_ahead)
        super().readinto(target)
        if target[:4] == b"TREE":
            self._expect_children(target)
        return size

    def _expect_children(self, node: memoryview) -> None:
        """Start fetching a B-tree node's children, which HDF5 would ask for one at a time."""
        with contextlib.suppress(struct.error):
            is_of_chunks, level, count = struct.unpack_from("<BBH", node, 4)
            if is_of_chunks and not level:  # its children are the data
                return
            key_size = _GROUP_KEY
            if is_of_chunks:
                all_keys = len(node) - _NODE_HEADER - _CHUNK_NODE_CHILDREN * _ADDRESS
                key_size = all_keys // (_CHUNK_NODE_CHILDREN + 1)
            first_place = _NODE_HEADER + key_size
            places = [first_place + child * (key_size + _ADDRESS) for child in range(count)]
            children = [struct.unpack_from("<q", node, place)[0] for place in places]
            inside = [child for child in children if 0 < child < self._file.size]
            self._file.expect(np.array(inside, np.int64), len(node))


def without_holding_h5py(file: MirroredFile, scan: Callable[[], T]) -> T:
    """Run `scan` of `file`, perhaps repeatedly, so that other threads can use h5py while it waits.

    h5py has one lock, which is held during a read. So a read that would wait fails, and is tried
    again once its pages have come.
    """
    file.obtain(file.pages_under(np.zeros(1, np.int64), _READ_AHEAD))
    for _ in range(_MOST_RESTARTS):
        misses: list[Rows] = []
        token = _misses.set(misses)
        try:
            result = scan()
            if not misses:
                return result
        except Exception:
            if not misses:
                raise
        finally:
            _misses.reset(token)
        file.obtain(misses[0])
    return scan()
