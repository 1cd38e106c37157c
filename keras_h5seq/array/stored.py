"""The rows of files, as scanned and kept true to them: what every transformation rests on."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_h5seq.array.assemble import Contents, assemble, manifest_for
from keras_h5seq.array.foresight import Foresight
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.request import Request
from keras_h5seq.io.changes import first_changed
from keras_h5seq.io.file import File
from keras_h5seq.io.local import LocalFile
from keras_h5seq.readers.source import Source
from keras_h5seq.rows import Array, Box, Coming, Rows


def open_stored(requests: Sequence[Request]) -> list[Stored]:
    """Arrays over the same files, which share one scan."""
    with manifest_for(requests) as manifest:
        return [Stored(request, assemble(request, manifest)) for request in requests]


class Stored(Lazy):
    def __init__(self, request: Request, contents: Contents) -> None:
        self._request, self.contents, self._foresight = request, contents, Foresight()
        self.catalog, self.cache_config, reader = (
            contents.catalog,
            contents.cache_config,
            contents.reader,
        )
        self.shape, self.element, self.rank = reader.shape, reader.element, reader.rank
        self.dtype = reader.dtype if reader.dtype.isnative else reader.dtype.newbyteorder("=")
        self.cost, self.chunk, self.is_encoded = reader.cost, reader.chunk, reader.is_encoded

    def read(self, rows: Rows) -> Array:
        return _native(self._reader_for(rows).read(rows))

    def peek(self, rows: Rows) -> Sequence[Any] | Array:
        return self._reader_for(rows).peek(rows)

    def read_box(self, rows: Rows, box: Box) -> Array:
        self.verify(rows)
        return _native(self.contents.reader.read_box(rows, box))

    def read_boxes(self, corners: Rows, size: tuple[int, ...]) -> Array:
        self.verify(corners[:, 0], size[0])
        return _native(self.contents.reader.read_boxes(corners, size))

    def read_spans(self, starts: Rows, lengths: Rows) -> Array:
        self.verify(starts[lengths > 0], lengths[lengths > 0])
        return _native(self.contents.reader.read_spans(starts, lengths))

    def shapes(self) -> Rows:
        self._verify_all()
        return self.contents.reader.shapes()

    def verify(self, rows: Rows, lengths: Rows | int = 1) -> None:
        if changed := self.contents.guard.changed(rows, lengths):
            self._rescan(changed)

    def present_files(self) -> tuple[File, ...]:
        return self.contents.guard.files

    def expect(self, coming: Coming) -> None:
        self.contents.reader.expect(coming)
        self._foresight.notice(self.contents, coming)

    def prepare(self, share: float) -> None:
        self._foresight.recheck(self.contents)
        self._verify_all()
        self._foresight.begin(self.contents, share)
        self.contents.reader.prepare(share)

    def close(self) -> None:
        self._foresight.stop()
        self.contents.reader.close()
        for file in self.contents.guard.files:
            file.close()

    def _reader_for(self, rows: Rows) -> Source:
        self.verify(rows)
        if self.contents.is_remote:
            self._foresight.request(self.contents, rows)
        return self.contents.reader

    def _verify_all(self) -> None:
        if changed := first_changed(self.contents.guard.files):
            self._rescan(changed)

    def _rescan(self, changed: File) -> None:
        """Follow new rights, or a change made by this program's own h5py handle; else raise.

        HDF5 touches a file whenever it is opened or closed for writing, even with no data written.
        """
        before = self.contents
        for file in [file for file in before.guard.files if not file.is_unchanged()]:
            if not isinstance(file, LocalFile) or not (
                file.has_only_new_rights() or _is_users_own(file)
            ):
                raise file.change_error()
        with manifest_for([self._request]) as manifest:
            after = assemble(self._request, manifest)
        if not (
            (after.reader.shape, after.reader.dtype) == (before.reader.shape, before.reader.dtype)
            and after.catalog.keys == before.catalog.keys
            and np.array_equal(after.catalog.bounds, before.catalog.bounds)
            and (self.element is None or after.forms == before.forms)
        ):
            raise changed.change_error()
        self.contents = after


def _native(values: Array) -> Array:
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))


def _is_users_own(file: LocalFile) -> bool:
    file.close()
    # A worker is left out: it might reach the file through a copy of its parent's handle.
    is_worker = multiprocessing.current_process().daemon or file.writer not in (0, os.getpid())
    if is_worker or not file.is_same_inode():
        return False
    try:
        with file.hdf5() as root:
            return bool(file.writer or root.mode == "r+")
    except OSError:
        return False
