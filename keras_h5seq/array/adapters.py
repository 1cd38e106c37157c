"""Sources that are not names: open h5py datasets, and arrays and sparse matrices in memory."""

from __future__ import annotations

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
    def __init__(self, reader: Source) -> None:
        self._reader, self.shape, self.dtype = reader, reader.shape, reader.dtype
        self.catalog, self.cache_config = None, CacheConfig(False, "", "")

    def read(self, selection: Selection, context: BatchContext | None = None) -> Array:
        return self._reader.read(selection)


class _Converted(View):
    """As HDF5 converts, which clips where NumPy would wrap round."""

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
    """None unless it is an h5py dataset, its `astype`, or one of SciPy's sparse matrices."""
    if is_sparse(source):
        if source.ndim != 2 or 0 in source.shape:
            raise ValueError(
                f"A sparse source needs rows and columns, but has shape {source.shape}."
            )
        matrix = source.tocsr()
        pointers, width = matrix.indptr.astype(np.int64), int(matrix.shape[1])
        return InMemory(
            Sparse(
                pointers, ArraySource(matrix.indices), ArraySource(matrix.data), width, "in memory"
            )
        )
    if isinstance(source, h5py.Dataset):
        path = path_of(source.file)
        key = key_of(Tree(source.file, file_at(path, locking, cache=False)), source.id)
        return open_stored([make_request(path, key, cache=cache, locking=locking)])[0]
    if type(source).__name__.lower() in ("astypeview", "astypewrapper"):
        # h5py offers no public way from the view to its dataset.
        (dataset,) = (each for each in vars(source).values() if isinstance(each, h5py.Dataset))
        dtype = np.asarray(source[:1]).dtype
        if (
            dtype.kind in "iuf"
            and dataset.dtype.kind in "iuf"
            and (base := lazy_from(dataset, cache, locking))
        ):
            return _Converted(base, dtype)
    return None


def is_sparse(source: Any) -> bool:
    return type(source).__module__.startswith("scipy.sparse")
