"""An array as it is stored in files. Every lazy transformation ends in reading one of these."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_h5seq import system, users, waits
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.io.changes import first_changed
from keras_h5seq.io.file import File
from keras_h5seq.io.local import LocalFile
from keras_h5seq.io.mirrored import recheck_all
from keras_h5seq.io.page_cache import ColdReadDetector
from keras_h5seq.opening.assemble import Contents, assemble_all
from keras_h5seq.opening.meaning import Meaning, stored_axes
from keras_h5seq.opening.request import ArrayRequest
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.prefetch.preload import forget_loading
from keras_h5seq.readers.selection import Selection
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows, in_native_order, native_dtype


def open_stored(requests: Sequence[ArrayRequest]) -> list[Stored]:
    """Open arrays over the same files, which share one scan."""
    opened = assemble_all(requests)
    return [Stored(requests, number, contents) for number, contents in enumerate(opened)]


class Stored(Lazy):
    """The array of `requests[number]`. A file that is left out for one is left out for all."""

    has_own_values = True

    def __init__(self, requests: Sequence[ArrayRequest], number: int, contents: Contents) -> None:
        self._requests = requests
        self._number = number
        self.contents = contents
        self.catalog = contents.catalog
        self.cache_config = contents.cache_config
        self.files = contents.changes.files
        reader = contents.reader
        self.inputs = (reader,)
        self.shape = reader.shape
        self.dtype = native_dtype(reader.dtype)
        self.element = reader.element
        self.rank = reader.rank
        self.cost = reader.cost
        self.chunk = reader.chunk
        self.is_encoded = reader.is_encoded
        # Files that are each read on their own would wait for their servers one after another.
        self._detector = None
        if len(self.files) > 1 and any(file.is_remote for file in self.files):
            self._detector = ColdReadDetector()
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
        return in_native_order(values)

    def read_into(self, out: Array, rows: range | Rows) -> None:
        if self._detector or self.dtype.hasobject:  # `read` does more for servers and for objects
            super().read_into(out, rows)
            return
        if not self._uses_files:
            self._join_files()
        self.verify(Selection.of(rows), None)
        self.inputs[0].read_into(out, rows)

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
        if any(file.is_remote for file in self.files):
            waits.watch_for_interrupts()
        recheck_all(self.files)
        if changed := first_changed(self.files, may_be_late=True):
            self._rescan(changed)

    def present_files(self) -> tuple[File, ...]:
        return self.files

    def meaning(self) -> Meaning:
        if not self.contents.may_name_axes:
            return self.contents.meaning
        axes = stored_axes(self._requests[self._number], self.contents.catalog)
        return dataclasses.replace(self.contents.meaning, axes=axes)

    @property
    def columns(self) -> list[Hashable] | None:
        request = self._requests[self._number]
        if self.dtype.names:
            return list(self.dtype.names)
        if request.select is not None:  # which may have picked among the columns
            return None
        if request.has_field_list and self.sample_rank:
            return list(request.fields)
        return self.contents.columns

    def with_fields(self, fields: Any) -> Lazy:
        requests = list(self._requests)  # all of them, so that the same files are left out
        request = requests[self._number]
        if self.dtype.names and request.fields is not None:  # records inside records
            inner = fields if isinstance(fields, list) else [fields]
            paths = [f"{request.fields}/{name}" for name in inner]
            fields = paths if isinstance(fields, list) else paths[0]
        requests[self._number] = dataclasses.replace(request, fields=fields)
        return Stored(requests, self._number, assemble_all(requests, is_quiet=True)[self._number])

    def dataset_names(self, *, with_select: bool) -> list[Hashable]:
        request = self._requests[self._number]
        select = request.select if with_select else None
        part = repr((request.stack, request.axis, select, request.fields))
        catalog = self.contents.catalog
        files = [file.identity for file in catalog.files]
        return [
            (files[owner], key.lstrip("/"), part)
            for owner, key in zip(catalog.owners.tolist(), catalog.keys, strict=True)
        ]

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
        """Count this array among the users of each file that has a temporary copy."""
        self._uses_files = True
        for file in self.files:
            if file.has_copy:
                users.join(file, self)

    def _leave_files(self) -> None:
        self._uses_files = False
        for file in self.files:
            users.leave(file, self)

    def _from_window(self, selection: Selection, context: BatchContext) -> Array | None:
        """The rows from the shuffle window; None if it does not hold them."""
        # The window checks all files at each pass. Checking one a batch shows a change sooner.
        some_file = self.files[selection.starts.item(0) % len(self.files)]
        if not some_file.seems_unchanged():
            self._verify_all()
        if len(self.files) == 1:
            context.checked.add((self.contents.changes, selection))
        held = context.prefetched[self]
        if held.reader is not self.inputs[0]:  # the files were scanned again since
            return None
        return held.take(selection)

    def _ask_all_servers(self, selection: Selection, detector: ColdReadDetector) -> None:
        """Start fetching from all the files at once, if recent reads had to wait."""
        detector.update()
        if not detector.cold:
            return
        with contextlib.suppress(OSError, ValueError):  # the read itself reports it
            for file, offsets, sizes in self.ranges(selection):
                file.expect(offsets, sizes)

    def _verify_all(self) -> None:
        if changed := first_changed(self.files):
            self._rescan(changed)

    def _rescan(self, changed: File) -> None:
        """Follow a change made through this program's own h5py handle; raise for any other.

        HDF5 touches a file whenever it is opened or closed for writing, even with no data written.
        """
        for file in [file for file in self.files if not file.is_unchanged()]:
            if not isinstance(file, LocalFile) or not _is_users_own(file):
                raise file.change_error()
        contents = assemble_all(self._requests, is_quiet=True)[self._number]
        if not self._has_same_rows(contents):
            raise changed.change_error()
        self.contents = contents
        self.inputs = (contents.reader,)
        self.files = contents.changes.files
        self._join_files()

    def _has_same_rows(self, after: Contents) -> bool:
        """Whether a new scan found the same datasets, with the same shapes and type."""
        before = self.contents
        return (
            after.reader.shape == before.reader.shape
            and after.reader.dtype == before.reader.dtype
            and after.catalog.keys == before.catalog.keys
            and np.array_equal(after.catalog.bounds, before.catalog.bounds)
            and (not self.is_ragged or after.forms == before.forms)
        )


def _is_users_own(file: LocalFile) -> bool:
    """Whether this very program has the file open for writing, or had when it was scanned."""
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
