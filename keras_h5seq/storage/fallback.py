"""Everything that no direct reader can prove it understands goes through h5py."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import h5py
import numpy as np

from keras_h5seq.storage.bands import bands_of, is_run, tiles_of
from keras_h5seq.storage.files import File
from keras_h5seq.storage.opening import HDF5_ERRORS, damaged, open_apart, open_hdf5
from keras_h5seq.storage.reader import BLOCK_BYTES, Array, Reader, Rows
from keras_h5seq.storage.stored import Stored, axis_first

# A call to h5py costs about as much as copying this many bytes.
_CALL_BYTES = 32 * 1024


class Fallback(Reader):
    """Reads slices only, as h5py's index lists are slow, and each chunk at most once a batch."""

    def __init__(
        self, stored: Stored, axis: int, sources: tuple[File, ...] = (), cost: float = 0
    ) -> None:
        self.files = (stored.address.file, stored.file, *sources)
        self.shape, self.dtype = axis_first(stored.shape, axis), stored.dtype
        self.cost = cost or stored.cost(axis)
        self._stored, self._axis = stored, axis
        if stored.chunks and (stored.filters or not self.dtype.hasobject):
            self.band = stored.chunks[axis]
        elif not self.dtype.hasobject:
            self.band = max(1, _CALL_BYTES // max(1, self.row_bytes))

    def __del__(self) -> None:
        # The file may live on for other readers, and an h5py handle stops it being rewritten.
        self._stored.address.file.close()

    def read(self, rows: Rows) -> Array:
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        if values.size == 0:
            return values
        tiles = self._tiles()
        try:
            with self._dataset() as dataset:
                for span, target, inside in self._spans(rows):
                    for box in tiles:
                        values[(target, *box)] = self._slab(dataset, span, box)[inside]
        except HDF5_ERRORS as error:
            raise damaged(self._stored.label, error) from error
        return values

    @contextlib.contextmanager
    def _dataset(self) -> Iterator[h5py.Dataset]:
        address, writer = self._stored.address, max(file.writer for file in self.files)
        key = address.key.encode(errors="surrogateescape")
        if not writer:
            yield address.file.dataset(key)
            return
        # No handle is kept on a file open for writing: a fork would write to it on letting go.
        if writer == os.getpid():
            opened = open_hdf5(address.file.path, address.file.locking)
        else:
            is_plain = len(set(self.files)) == 1 and self._stored.layout != h5py.h5d.VIRTUAL
            opened = open_apart(address.file.path, is_self_contained=is_plain)
        with opened as root:
            yield root[key]

    def _spans(self, rows: Rows) -> Iterator[tuple[slice, slice | Rows, slice | Rows]]:
        """Slices to read, where their rows go, and which of their rows are wanted."""
        bands_in_block = max(1, BLOCK_BYTES // (self.row_bytes * self.band))
        height = self.band * (bands_in_block if is_run(rows) else 1)
        for number, target, inside in bands_of(rows, height):
            base = number * height
            if isinstance(inside, slice):
                yield slice(base + inside.start, base + inside.stop), target, slice(None)
            else:
                low, high = int(inside[0]), int(inside[-1]) + 1
                yield slice(base + low, base + high), target, inside - low

    def _tiles(self) -> list[tuple[slice, ...]]:
        chunks, tile = self._stored.chunks, self.shape[1:]
        if chunks and self.row_bytes * self.band > BLOCK_BYTES:
            tile = axis_first(chunks, self._axis)[1:]
        return tiles_of(self.shape[1:], tile)

    def _slab(self, dataset: h5py.Dataset, span: slice, box: tuple[slice, ...]) -> Array:
        if self._stored.rank == 0:
            scalar = np.empty(self.shape, self.dtype)
            scalar[0] = dataset[()]
            return scalar
        index = (*box[: self._axis], span, *box[self._axis :])
        slab: Array = dataset[index[: self._stored.rank]]
        return np.moveaxis(slab, self._axis, 0) if self._axis else slab
