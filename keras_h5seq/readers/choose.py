"""Choosing the layout for a dataset."""

from __future__ import annotations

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
        return [Vlen(dataset, reader)]
    return [_direct(dataset, axis, fields) or Fallback(dataset, axis, dataset.raw_files)]


def _direct(dataset: Dataset, axis: int, fields: Collection[str] | None) -> Source | None:
    if not dataset.nbytes or not bytes_are_values(dataset.datatype, fields):
        return None
    if dataset.offset is not None and dataset.offset + dataset.nbytes <= dataset.file.size:
        whole = Contiguous.at(dataset.file, dataset.offset, dataset.shape, dataset.dtype)
        return whole.viewed(lambda array: np.moveaxis(array, axis, 0)) if axis else whole
    if dataset.index is None or not filters.can_decode(dataset.used_filters):
        return None
    if not dataset.filters and axis == 0 and dataset.index.is_complete:
        return read_in_place(dataset)
    return Chunked(dataset, axis) if dataset.chunk_bytes < 2**31 else None  # the codecs' limit


def _virtual(dataset: Dataset, axis: int, fields: Collection[str] | None) -> list[Source]:
    """Read the sources themselves where they simply follow one another; else ask HDF5."""
    pieces: list[tuple[range, list[Source]]] = []
    every: list[Source] = []
    is_plain = axis == 0
    for _, source, rows in dataset.sources:
        readers = readers_for(source, axis if source.rank == dataset.rank else 0, fields)
        every += readers
        if (
            rows is None
            or source.dtype != dataset.dtype
            or source.dtype.metadata != dataset.dtype.metadata
        ):
            is_plain = False
        elif source.rank == dataset.rank:
            pieces.append((rows, readers))
        elif len(readers) == 1:
            pieces.append((rows, [as_one_row(readers[0])]))
        else:
            is_plain = False

    pieces.sort(key=lambda piece: piece[0].start)
    starts = [*(rows.start for rows, _ in pieces), dataset.shape[0]]
    if is_plain and starts == [0, *(rows.stop for rows, _ in pieces)]:
        return [reader for _, readers in pieces for reader in readers]
    files = tuple({*files_of(every), *(source.dataset.origin for source in dataset.sources)})
    if len(files) > machine.handle_budget():
        raise OSError(
            f"{dataset.label} is a virtual dataset over {len(files):,} files. HDF5 keeps them all "
            f"open and reads zeros when it runs out of handles, so at most "
            f"{machine.handle_budget():,} are allowed. Raise `ulimit -n`, or pass the source "
            "files themselves."
        )
    row_bytes = dataset.nbytes / max(1, dataset.shape[axis])
    files = tuple(sorted(files, key=lambda file: file.path))
    return [Fallback(dataset, axis, files, max(each.waste for each in every) * row_bytes)]
