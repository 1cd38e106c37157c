"""An array as it is stored in files. Every lazy transformation ends in reading one of these."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_h5seq import system, users
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.io.changes import first_changed
from keras_h5seq.io.file import File
from keras_h5seq.io.local import LocalFile
from keras_h5seq.io.mirrored import recheck_all
from keras_h5seq.io.page_cache import ColdReadDetector
from keras_h5seq.opening.assemble import Contents, assemble_all
from keras_h5seq.opening.request import ArrayRequest
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.prefetch.preload import forget_loading
from keras_h5seq.readers.selection import Selection
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows


def open_stored(requests: Sequence[ArrayRequest]) -> list[Stored]:
    """Arrays over the same files, which share one scan."""
    return [Stored(requests, *each) for each in enumerate(assemble_all(requests))]


class Stored(Lazy):
    """The array of `requests[number]`. The others have a say in which files are left out."""

    def __init__(self, requests: Sequence[ArrayRequest], number: int, contents: Contents) -> None:
        self._requests, self._number = requests, number
        self.contents, reader = contents, contents.reader
        self.catalog, self.cache_config = contents.catalog, contents.cache_config
        self.shape, self.element, self.rank = reader.shape, reader.element, reader.rank
        self.dtype = reader.dtype if reader.dtype.isnative else reader.dtype.newbyteorder("=")
        self.cost, self.chunk, self.is_encoded = reader.cost, reader.chunk, reader.is_encoded
        self.inputs, self.files = (reader,), contents.changes.files
        # Files that are each read on their own would wait for their servers one after another.
        is_scattered = len(self.files) > 1 and any(file.is_remote for file in self.files)
        self._detector = ColdReadDetector() if is_scattered else None
        self._join_files()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_uses_files": False}

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        if not self._uses_files:
            self._join_files()
        values = None
        if context and self in context.prefetched:
            values = self._from_window(selection, context)
        if values is None:
            self.verify(selection, context)
            if self._detector:
                self._ask_all_servers(selection, self._detector)
            values = self.inputs[0].read(selection)
        return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))

    def shapes(self) -> Rows:
        self._verify_all()
        return self.inputs[0].shapes()

    def blocks(self, nbytes: int = BLOCK_BYTES) -> Iterator[range]:
        return self.inputs[0].blocks(nbytes)

    def verify(self, selection: Selection, context: BatchContext | None) -> None:
        changes = self.contents.changes
        if context and (changes, selection) in context.checked:
            return
        files = changes.files_under(selection.starts, selection.lengths)
        is_in_loop = context is not None and context.is_in_loop
        if changed := first_changed(files, may_be_late=is_in_loop):
            self._rescan(changed)
        elif context:
            context.checked.add((changes, selection))

    def refresh(self) -> None:
        """Check every file, and ask servers for their versions, as before an epoch."""
        if not self._uses_files:
            self._join_files()
        recheck_all(self.files)
        if changed := first_changed(self.files, may_be_late=True):
            self._rescan(changed)

    def present_files(self) -> tuple[File, ...]:
        return self.files

    def close(self) -> None:
        """Drop all handles. Remove the copies that no loader and no other array is using."""
        if not users.is_in_use(self):
            super().close()
            forget_loading(self)
            self._leave_files()
        for file in self.files:
            if users.is_in_use(file):
                file.drop_handles()
            else:
                file.close()

    def _join_files(self) -> None:
        self._uses_files = True
        for file in self.files:
            if file.has_copy:
                users.join(file, self)

    def _leave_files(self) -> None:
        self._uses_files = False
        for file in self.files:
            users.leave(file, self)

    def _from_window(self, selection: Selection, context: BatchContext) -> Array | None:
        """The window checks all files at each pass. Checking one a batch shows a change sooner."""
        if not self.files[selection.starts.item(0) % len(self.files)].seems_unchanged():
            self._verify_all()
        if len(self.files) == 1:
            context.checked.add((self.contents.changes, selection))
        held = context.prefetched[self]
        return held.take(selection) if held.reader is self.inputs[0] else None

    def _ask_all_servers(self, selection: Selection, detector: ColdReadDetector) -> None:
        detector.update()
        with contextlib.suppress(OSError, ValueError):  # the read itself reports it
            for file, offsets, sizes in self.ranges(selection) if detector.cold else ():
                file.expect(offsets, sizes)

    def _verify_all(self) -> None:
        if changed := first_changed(self.files):
            self._rescan(changed)

    def _rescan(self, changed: File) -> None:
        """Follow a change made through this program's own h5py handle; raise for any other.

        HDF5 touches a file whenever it is opened or closed for writing, even with no data written.
        """
        before = self.contents
        for file in [file for file in self.files if not file.is_unchanged()]:
            if not isinstance(file, LocalFile) or not _is_users_own(file):
                raise file.change_error()
        after = assemble_all(self._requests, is_quiet=True)[self._number]
        if not (
            (after.reader.shape, after.reader.dtype) == (before.reader.shape, before.reader.dtype)
            and after.catalog.keys == before.catalog.keys
            and np.array_equal(after.catalog.bounds, before.catalog.bounds)
            and (self.element is None or after.forms == before.forms)
        ):
            raise changed.change_error()
        self.contents, self.inputs, self.files = after, (after.reader,), after.changes.files
        self._join_files()


def _is_users_own(file: LocalFile) -> bool:
    file.drop_handles()
    # A worker is left out: it might reach the file through a copy of its parent's handle.
    is_worker = system.is_worker() or file.writer not in (0, os.getpid())
    if is_worker or not file.is_same_inode():
        return False
    try:
        with file.hdf5() as root:
            return bool(file.writer or root.mode == "r+")
    except OSError:
        return False
