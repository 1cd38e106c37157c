"""What an array and all its windows share: the scanned contents, kept true to the files."""

from __future__ import annotations

import multiprocessing
import os

import numpy as np

from keras_h5seq.array.request import Request
from keras_h5seq.array.scan import scan
from keras_h5seq.storage.files import File
from keras_h5seq.storage.guard import first_changed
from keras_h5seq.storage.opening import open_hdf5
from keras_h5seq.storage.reader import Array, Rows


class Store:
    """Reads rows, after making sure that their files are unchanged.

    The `seen` arguments carry what was already checked or said for other arrays of one batch.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self.contents = scan(request)
        dtype = self.contents.reader.dtype
        self.dtype = dtype if dtype.isnative else dtype.newbyteorder("=")

    def read(self, starts: Rows, length: int | None, seen: set[str], kind: str = "") -> Array:
        """The rows at `starts`, or with a `length`, that many from each.

        Reads of the same `kind` that share `seen` must be of the same rows.
        """
        guard = self.contents.guard
        if kind + guard.digest not in seen:
            if changed := guard.changed(starts, length or 1):
                self._rescan(changed)
            seen.add(kind + self.contents.guard.digest)
        contents = self.contents
        if contents.cache:
            values = contents.cache.read(starts, length, self._require_unchanged, seen)
        else:
            values = contents.reader.fetch(starts, length)
        return values if values.dtype.isnative else values.astype(self.dtype)

    def prepare(self, num_rows: int, seen: set[str]) -> None:
        """Do now, once, what each worker reading `num_rows` rows would otherwise do itself."""
        if changed := first_changed(self.contents.guard.files):
            self._rescan(changed)
        if self.contents.cache:
            self.contents.cache.prepare(num_rows, self._require_unchanged, seen)

    def close(self) -> None:
        for file in self.contents.guard.files:
            file.close()
        if self.contents.cache:
            self.contents.cache.close()

    def _require_unchanged(self) -> None:
        if changed := first_changed(self.contents.guard.files):
            raise changed.change_error()

    def _rescan(self, changed: File) -> None:
        """Follow a change made by this program's own h5py handle; raise for any other.

        HDF5 touches a file whenever it is opened or closed for writing, even with no data written.
        """
        before = self.contents
        stale = [file for file in before.guard.files if not file.is_unchanged()]
        for file in stale:
            if not _is_users_own(file):
                raise file.change_error()
        after = scan(self._request)
        if not (
            (after.reader.shape, after.reader.dtype) == (before.reader.shape, before.reader.dtype)
            and after.catalog.keys == before.catalog.keys
            and np.array_equal(after.catalog.bounds, before.catalog.bounds)
        ):
            raise changed.change_error()
        self.contents = after


def _is_users_own(file: File) -> bool:
    file.close()
    # A worker is left out: it might reach the file through a copy of its parent's handle.
    is_worker = multiprocessing.current_process().daemon or file.writer not in (0, os.getpid())
    if is_worker or not file.is_same_inode():
        return False
    try:
        with open_hdf5(file.path, file.locking) as root:
            return bool(file.writer or root.mode == "r+")
    except OSError:
        return False
