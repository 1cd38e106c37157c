"""Choosing the reader for a dataset."""

from __future__ import annotations

import os
from collections.abc import Collection

import h5py
import numpy as np
from h5py import h5d

from keras_h5seq import machine
from keras_h5seq.storage import filters
from keras_h5seq.storage.cache import waste_of
from keras_h5seq.storage.chunk_index import index_chunks
from keras_h5seq.storage.chunked import Chunked
from keras_h5seq.storage.composed import as_one_row
from keras_h5seq.storage.fallback import Fallback
from keras_h5seq.storage.files import File, file_at
from keras_h5seq.storage.reader import Reader
from keras_h5seq.storage.stored import Stored, bytes_are_values
from keras_h5seq.storage.strided import Strided
from keras_h5seq.storage.tiles import read_in_place
from keras_h5seq.storage.virtual import sources_of


def readers_for(
    dataset: h5py.Dataset, stored: Stored, axis: int = 0, fields: Collection[str] | None = None
) -> list[Reader]:
    """Readers that give the dataset's rows along `axis`, end to end; one unless it is virtual.

    Of a record, only `fields` are sure to be right.
    """
    if stored.layout == h5d.VIRTUAL:
        return _virtual(dataset, stored, axis, fields)
    if stored.layout == h5d.CONTIGUOUS and dataset.id.get_offset() is None and dataset.external:
        return [Fallback(stored, axis, _raw_files(dataset, stored))]
    return [_direct(dataset, stored, axis, fields) or Fallback(stored, axis)]


def _direct(
    dataset: h5py.Dataset, stored: Stored, axis: int, fields: Collection[str] | None
) -> Reader | None:
    if not stored.nbytes or not bytes_are_values(dataset.id.get_type(), dataset.dtype, fields):
        return None
    if stored.layout == h5d.CONTIGUOUS:
        return _contiguous(dataset, stored, axis)
    if stored.layout == h5d.CHUNKED and filters.can_decode(stored.filters):
        index = index_chunks(dataset, stored)
        if index is None:
            return None
        if not stored.filters and axis == 0 and index.is_complete and stored.file.can_map():
            return read_in_place(stored, index)
        if stored.chunk_bytes < 2**31:  # the most that libdeflate's binding takes
            return Chunked(dataset, stored, index, axis)
    return None


def _contiguous(dataset: h5py.Dataset, stored: Stored, axis: int) -> Reader | None:
    # Behind a user block, a dataset that was never written still reports an offset.
    if dataset.id.get_storage_size() != stored.nbytes or dataset.external:
        return None
    offset = dataset.id.get_offset()
    if offset is None or offset + stored.nbytes > stored.file.size or not stored.file.can_map():
        return None
    whole = Strided(stored.file, offset, stored.shape, stored.dtype)
    return whole.viewed(lambda array: np.moveaxis(array, axis, 0)) if axis else whole


def _virtual(
    dataset: h5py.Dataset, stored: Stored, axis: int, fields: Collection[str] | None
) -> list[Reader]:
    """Read the sources themselves where they simply follow one another; else ask HDF5."""
    pieces: list[tuple[range, list[Reader]]] = []
    files: dict[File, None] = {}
    waste, is_plain = 0.0, axis == 0
    for source in sources_of(dataset, stored):
        inner = source.stored
        readers = readers_for(
            source.dataset, inner, axis if inner.rank == stored.rank else 0, fields
        )
        files.update(dict.fromkeys([inner.file, *(f for each in readers for f in each.files)]))
        waste = max(waste, *map(waste_of, readers))
        if source.rows is None or inner.dtype != stored.dtype:
            is_plain = False
        elif inner.rank == stored.rank:
            pieces.append((source.rows, readers))
        elif len(readers) == 1:
            row = as_one_row(readers[0])
            row.files = readers[0].files
            pieces.append((source.rows, [row]))
        else:
            is_plain = False

    pieces.sort(key=lambda piece: piece[0].start)
    starts = [*(rows.start for rows, _ in pieces), stored.shape[0]]
    if is_plain and pieces and starts == [0, *(rows.stop for rows, _ in pieces)]:
        return [reader for _, readers in pieces for reader in readers]
    if len(files) > machine.handle_budget():
        raise OSError(
            f"{stored.label} is a virtual dataset over {len(files):,} files. HDF5 keeps them all "
            f"open and reads zeros when it runs out of handles, so at most "
            f"{machine.handle_budget():,} are allowed. Raise `ulimit -n`, or pass the source "
            "files themselves."
        )
    row_bytes = stored.nbytes / max(1, stored.shape[axis])
    return [Fallback(stored, axis, tuple(files), waste * row_bytes)]


def _raw_files(dataset: h5py.Dataset, stored: Stored) -> tuple[File, ...]:
    """The plain files that hold a dataset with external storage."""
    home = os.path.dirname(stored.file.path)
    prefix = os.environ.get("HDF5_EXTFILE_PREFIX", "").replace("${ORIGIN}", home)
    files, remaining = [], stored.nbytes
    for name, offset, size in dataset.external:
        if remaining <= 0:
            break
        path = os.path.abspath(os.path.join(prefix, name))
        # HDF5 reads zeros past the end of such a file.
        if not os.path.isfile(path) or os.path.getsize(path) < offset + min(size, remaining):
            raise FileNotFoundError(
                f"{stored.label} keeps its data in the external file {path}, which is missing or "
                "cut short. Restore it, or set HDF5_EXTFILE_PREFIX to its folder."
            )
        files.append(file_at(path))
        remaining -= size
    return tuple(files)
