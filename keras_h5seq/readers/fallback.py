"""Everything that no direct reader can prove it understands goes through h5py."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from keras_h5seq.index.dataset import Dataset, axis_first
from keras_h5seq.io.file import File
from keras_h5seq.io.h5py_files import (
    HDF5_ERRORS,
    damaged,
    open_apart,
    open_hdf5,
    was_raised_by_h5py,
)
from keras_h5seq.io.range_reader import Ranges
from keras_h5seq.names import encoded
from keras_h5seq.readers.bands import bands_of, cuts_of, is_run
from keras_h5seq.readers.filters import compresses
from keras_h5seq.readers.resolved_vds import needs_resolving, open_resolved
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.readers.vlen import element_of
from keras_h5seq.rows import BLOCK_BYTES, Array, Box, Rows, spanned

# A call to h5py costs about as much as copying this many bytes.
_CALL_BYTES = 32 * 1024
_DATASETS_KEPT_OPEN = 64


class Fallback(Source):
    """Reads slices only, as h5py's index lists are slow, and each chunk at most once a batch."""

    def __init__(
        self, dataset: Dataset, axis: int, sources: tuple[File, ...] = (), cost: float = 0
    ) -> None:
        self.files = tuple(dict.fromkeys([dataset.origin, dataset.file, *sources]))
        self.shape, self.dtype = axis_first(dataset.shape, axis), dataset.dtype
        self.element = element_of(self.dtype) if len(self.shape) == 1 else None
        self.cost = cost or dataset.cost(axis)
        self.is_encoded = any(map(compresses, dataset.filters))
        self._dataset, self._axis = dataset, axis
        if dataset.chunks and (dataset.filters or not self.dtype.hasobject):
            self.chunk = axis_first(dataset.chunk, axis)
        elif not self.dtype.hasobject:
            self.chunk = (max(1, _CALL_BYTES // max(1, self.row_bytes)), *self.shape[1:])
        is_plain = axis == 0 and dataset.rank > 0 and not self.dtype.hasobject
        # Rows that share no chunk are read with one plain index each, h5py's quickest way.
        self._reads_row_by_row = is_plain and self.band == 1 and self.row_bytes <= BLOCK_BYTES

    def __del__(self) -> None:
        # The file may live on for other readers, and an h5py handle stops it being rewritten.
        self._dataset.origin.drop_handles()

    def read(self, selection: Selection) -> Array:
        least_reliable = max(self.files, key=lambda file: file.is_remote)
        return least_reliable.retried(lambda: self._read(selection))

    def _read(self, selection: Selection) -> Array:
        if self.element is not None and selection.size:
            return selection.crop(self.read(selection.limited(0)), is_ragged=True)
        values = np.empty(selection.shape_from(self.shape), self.dtype)
        if values.size == 0:
            return values
        first = int(selection.starts[0])
        try:
            with self._opened() as dataset:
                if self._reads_row_by_row and not selection.size:
                    for place, first in enumerate(selection.rows.tolist()):
                        values[place] = dataset[first]
                    return values
                for place, rows, box in selection.by_box(self.shape):
                    tiles = self._tiles(box)
                    for span, target, inside in self._spans(rows, place):
                        first = span.start
                        for source, part in tiles:
                            values[(target, *part)] = self._slab(dataset, span, source)[inside]
        except HDF5_ERRORS as error:
            if not was_raised_by_h5py(error):
                raise
            raise damaged(f"Row {first:,} of {self._dataset.label}", error) from error
        return values

    def ranges(self, selection: Selection | None = None) -> Ranges:
        if index := self._dataset.index:
            places: Any = slice(None)
            if selection is not None:
                if self._axis or selection.size:
                    return
                width = math.prod(index.grid[1:])
                bands = np.unique(selection.rows // self._dataset.chunk[0])
                lows, highs = (index.numbers.searchsorted((bands + n) * width) for n in (0, 1))
                places = spanned(lows, highs - lows)
            yield self._dataset.file, index.offsets[places], index.sizes[places]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[h5py.Dataset]:
        origin, key = self._dataset.origin, self._dataset.key
        writer = max(file.writer for file in self.files)
        if writer:  # no handle is kept on such a file: a fork would write to it on letting go
            with contextlib.ExitStack() as stack:
                yield self._open_beside_writer(writer, stack)
            return
        datasets: dict[object, h5py.Dataset] = origin.handle("datasets", dict)
        name = key, self.files
        if name not in datasets and len(datasets) >= _DATASETS_KEPT_OPEN:
            datasets.clear()
        dataset = datasets.get(name)
        if dataset is None and needs_resolving(self._dataset):
            dataset = open_resolved(self._dataset, _despite_writers, self._reopen)
        elif dataset is None and len(self.files) == 1:
            dataset = origin.handle("hdf5 for rows", origin.hdf5_for_rows)[encoded(key)]
        elif dataset is None:
            dataset = origin.handle("hdf5", lambda: _despite_writers(origin))[encoded(key)]
        yield datasets.setdefault(name, dataset)

    def _reopen(self, path: str) -> h5py.File:
        return open_hdf5(path, self._dataset.origin.locking)

    def _open_beside_writer(self, writer: int, stack: contextlib.ExitStack) -> h5py.Dataset:
        is_plain = len(self.files) == 1 and not needs_resolving(self._dataset)

        def opened(path: str) -> h5py.File:
            if writer == os.getpid():
                return stack.enter_context(self._reopen(path))
            return stack.enter_context(open_apart(path, is_self_contained=is_plain))

        if needs_resolving(self._dataset):
            return open_resolved(self._dataset, lambda file: opened(file.path), opened)
        return opened(self._dataset.origin.path)[encoded(self._dataset.key)]

    def _spans(self, rows: Rows, first: int) -> Iterator[tuple[slice, slice | Rows, slice | Rows]]:
        """Slices to read, where their rows go, and which of their rows are wanted."""
        bands_in_block = max(1, BLOCK_BYTES // (self.row_bytes * self.band))
        height = self.band * (bands_in_block if is_run(rows) else 1)
        for number, target, inside in bands_of(rows, height, first):
            base = number * height
            if isinstance(inside, slice):
                yield slice(base + inside.start, base + inside.stop), target, slice(None)
            else:
                low, high = int(inside[0]), int(inside[-1]) + 1
                yield slice(base + low, base + high), target, inside - low

    def _tiles(self, box: Box) -> list[tuple[Box, Box]]:
        """Parts of the box that fit in memory: where each lies, and where it goes."""
        tiles: list[tuple[Box, Box]] = [((), ())]
        is_large = self.chunk and self.band > 1 and self.row_bytes * self.band > BLOCK_BYTES
        steps = self.chunk if self.chunk and is_large else self.shape
        for axis, (cut, step) in enumerate(zip(box, steps[1:], strict=True), 1):
            step = step if axis < self._dataset.rank else self.shape[axis]
            parts = [part for _, _, part in cuts_of(cut, step)]
            tiles = [
                ((*source, slice(cut.start + part.start, cut.start + part.stop)), (*target, part))
                for source, target in tiles
                for part in parts
            ]
        return tiles

    def _slab(self, dataset: h5py.Dataset, span: slice, box: Box) -> Array:
        rank = self._dataset.rank
        if rank == 0:
            scalar = np.empty(self.shape, self.dtype)
            scalar[0] = dataset[()]
            return scalar[(span, *box)]
        index = (*box[: self._axis], span, *box[self._axis :])
        slab: Array = dataset[index[:rank]][(..., *index[rank:])]
        return np.moveaxis(slab, self._axis, 0) if self._axis else slab


def _despite_writers(file: File) -> h5py.File:
    """A writer's lock is no obstacle by now: the fingerprint tells whether the file has changed."""
    return file.hdf5(despite_writers=True)
