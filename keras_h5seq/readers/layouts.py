"""Choosing the layout for a dataset."""

from __future__ import annotations

import itertools
from collections.abc import Collection

import numpy as np

from keras_h5seq import machine
from keras_h5seq.index.dataset import Dataset, bytes_are_values
from keras_h5seq.readers import filters
from keras_h5seq.readers.chunked import Chunked
from keras_h5seq.readers.composed import as_one_row
from keras_h5seq.readers.contiguous import Contiguous
from keras_h5seq.readers.fallback import Fallback
from keras_h5seq.readers.source import Source, files_of
from keras_h5seq.readers.tiles import read_in_place
from keras_h5seq.readers.vlen import Vlen, descriptors_of

_LARGEST_DECODED_CHUNK = 2**31 - 1  # the codecs' limit


def readers_for(
    dataset: Dataset, axis: int = 0, fields: Collection[str] | None = None
) -> list[Source]:
    """Readers that give the dataset's rows along `axis`, end to end; one unless it is virtual.

    Of a record, only `fields` are sure to be right.
    """
    dataset.require_readable()
    if dataset.sources:
        return _virtual(dataset, axis, fields)
    if (descriptors := descriptors_of(dataset)) and (reader := _direct(descriptors, axis, None)):
        return [Vlen(dataset, reader, axis)]
    return [_direct(dataset, axis, fields) or Fallback(dataset, axis, dataset.raw_files)]


def _direct(dataset: Dataset, axis: int, fields: Collection[str] | None) -> Source | None:
    """A reader that needs no h5py; None if the dataset's type or storage allows none."""
    if not dataset.nbytes or not bytes_are_values(dataset.datatype, fields):
        return None
    if dataset.offset is not None and dataset.offset + dataset.nbytes <= dataset.file.size:
        whole = Contiguous.at(dataset.file, dataset.offset, dataset.shape, dataset.dtype)
        if axis == 0:
            return whole
        return whole.viewed(lambda array: np.moveaxis(array, axis, 0))
    if dataset.index is None or not filters.can_decode(dataset.used_filters):
        return None
    if not dataset.filters and axis == 0 and dataset.index.is_complete:
        return read_in_place(dataset)
    if dataset.chunk_bytes > _LARGEST_DECODED_CHUNK:
        return None
    return Chunked(dataset, axis)


def _virtual(dataset: Dataset, axis: int, fields: Collection[str] | None) -> list[Source]:
    """Read the sources themselves where they simply follow one another; else ask HDF5."""
    readers_by_source = []
    for source in dataset.sources:
        source_axis = axis if source.dataset.rank == dataset.rank else 0
        readers_by_source.append(readers_for(source.dataset, source_axis, fields))
    if axis == 0 and (in_order := _end_to_end(dataset, readers_by_source)):
        return in_order

    readers = list(itertools.chain.from_iterable(readers_by_source))
    files = {*files_of(readers), *(source.dataset.origin for source in dataset.sources)}
    if len(files) > machine.handle_budget():
        raise OSError(
            f"{dataset.label} is a virtual dataset over {len(files):,} files. HDF5 keeps them all "
            f"open and reads zeros when it runs out of handles, so at most "
            f"{machine.handle_budget():,} are allowed. Raise `ulimit -n`, or pass the source "
            "files themselves."
        )
    row_bytes = dataset.nbytes / max(1, dataset.shape[axis])
    cost = row_bytes * max(reader.waste for reader in readers)
    return [Fallback(dataset, axis, tuple(sorted(files, key=lambda file: file.path)), cost)]


def _end_to_end(dataset: Dataset, readers_by_source: list[list[Source]]) -> list[Source] | None:
    """The sources' readers in order, if together they are exactly the virtual dataset's rows."""
    pieces = []
    for (_, source, rows), readers in zip(dataset.sources, readers_by_source, strict=True):
        if rows is None or source.dtype != dataset.dtype:
            return None
        if source.dtype.metadata != dataset.dtype.metadata:
            return None
        if source.rank != dataset.rank:  # the whole source is one row
            if len(readers) != 1:
                return None
            readers = [as_one_row(readers[0])]
        pieces.append((rows, readers))
    in_order = []
    next_row = 0
    for rows, readers in sorted(pieces, key=lambda piece: piece[0].start):
        if rows.start != next_row:
            return None
        in_order += readers
        next_row = rows.stop
    if next_row != dataset.shape[0]:
        return None
    return in_order
