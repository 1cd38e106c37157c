"""Sources that are not names: open h5py datasets, and arrays and sparse matrices in memory."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import h5py
import numpy as np
from h5py import h5t

from keras_h5seq.array.lazy import Lazy, View
from keras_h5seq.array.stored import open_stored
from keras_h5seq.cache.config import CacheConfig
from keras_h5seq.index.keys import key_of
from keras_h5seq.index.paths import path_of
from keras_h5seq.index.tree import Tree
from keras_h5seq.io.by_path import file_at
from keras_h5seq.opening.request import make_request
from keras_h5seq.prefetch.context import BatchContext
from keras_h5seq.readers.composed import ArraySource
from keras_h5seq.readers.selection import Selection
from keras_h5seq.readers.source import Source
from keras_h5seq.readers.sparse import Sparse
from keras_h5seq.rows import Array, Rows


class InMemory(Lazy):
    """A dense or sparse array that is in memory."""

    has_own_values = True

    def __init__(self, reader: Source) -> None:
        self._reader = reader
        self.shape = reader.shape
        self.dtype = reader.dtype
        self.catalog = None
        self.cache_config = CacheConfig(cache=False, key="", repack="")

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        return self._reader.read(selection)

    def dataset_names(self, *, with_select: bool) -> list[Hashable]:
        if isinstance(self._reader, ArraySource):  # one NumPy array may have been given twice
            return [id(self._reader.values)]
        return [id(self._reader)]


class _Converted(View):
    """h5py's `astype`: a cast as HDF5 does it, which clips where NumPy would wrap round."""

    traces_boxes = True

    def __init__(self, base: Lazy, dtype: np.dtype[Any]) -> None:
        super().__init__(base, dtype.str)
        self.dtype = dtype.newbyteorder("=")

    def read_rows(self, rows: Rows, context: BatchContext | None = None) -> Array:
        stored = self.base.read(Selection(rows), context)
        buffer = np.empty(stored.size * max(stored.itemsize, self.dtype.itemsize), np.uint8)
        np.ndarray(stored.shape, stored.dtype, buffer)[...] = stored
        h5t.convert(h5t.py_create(stored.dtype), h5t.py_create(self.dtype), stored.size, buffer)
        return np.ndarray(stored.shape, self.dtype, buffer)


def lazy_from(source: Any, cache: Any = "auto", locking: bool | None = None) -> Lazy | None:
    """A lazy array for an h5py dataset, its `astype` or a SciPy matrix; None for anything else."""
    if is_sparse(source):
        return _from_sparse(source)
    if isinstance(source, h5py.Dataset):
        return _from_dataset(source, cache, locking)
    if type(source).__name__.lower() in ("astypeview", "astypewrapper"):
        # h5py offers no public way from the view to its dataset.
        (dataset,) = (value for value in vars(source).values() if isinstance(value, h5py.Dataset))
        dtype = np.asarray(source[:1]).dtype
        if dtype.kind in "iuf" and dataset.dtype.kind in "iuf":
            return _Converted(_from_dataset(dataset, cache, locking), dtype)
    return None


def _from_sparse(source: Any) -> Lazy:
    if source.ndim != 2 or 0 in source.shape:
        raise ValueError(f"A sparse source needs rows and columns, but has shape {source.shape}.")
    matrix = source.tocsr()
    pointers = matrix.indptr.astype(np.int64)
    indices = ArraySource(matrix.indices)
    data = ArraySource(matrix.data)
    return InMemory(Sparse(pointers, indices, data, int(matrix.shape[1]), "in memory"))


def _from_dataset(dataset: h5py.Dataset, cache: Any, locking: bool | None) -> Lazy:
    """Open the dataset again by its path and name, so that workers need no handle."""
    path = path_of(dataset.file)
    key = key_of(Tree(dataset.file, file_at(path, locking, cache=False)), dataset.id)
    # The values are those that `dataset[:]` gives, which its owner may be unpacking already.
    return open_stored([make_request(path, key, unpack=False, cache=cache, locking=locking)])[0]


def is_sparse(source: Any) -> bool:
    return type(source).__module__.startswith("scipy.sparse")
