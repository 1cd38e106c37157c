"""The arrays behind `x`, `y` and `sample_weight`, checked to line up row for row."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from keras_h5seq import arguments
from keras_h5seq.array.catalog import Catalog
from keras_h5seq.array.h5array import H5Array
from keras_h5seq.array.keys import key_of
from keras_h5seq.array.pairing import require_paired
from keras_h5seq.array.paths import find_files, path_of
from keras_h5seq.array.request import cache_option
from keras_h5seq.array.windows import Windows
from keras_h5seq.sequence import nests
from keras_h5seq.storage.reader import Array, Rows

Source = H5Array | Array


class Sources:
    """The only place where the sequence meets `H5Array`.

    Attributes:
        parts: `(x,)`, `(x, y)` or `(x, y, sample_weight)`, each a source or a nest of them.
    """

    def __init__(
        self, files: Any, given: tuple[Any, Any, Any], stack: bool, cache: Any, locking: bool | None
    ) -> None:
        x, y, sample_weight = given
        stack, cache = arguments.flag("stack", stack), cache_option(cache)
        locking = arguments.optional_flag("locking", locking)
        if files is None and x is None:
            raise TypeError(
                "H5Sequence needs data: pass files and dataset names, as in "
                "H5Sequence('train.h5', 'images', 'labels'), or arrays as x= and y=."
            )
        if sample_weight is not None and y is None:
            raise ValueError("`sample_weight` weighs the loss on `y`, but no `y` was given.")
        if files is not None:
            paths, _ = find_files(files)
            if isinstance(files, Iterator):
                files = paths  # an iterator is spent by now

        def opened(source: Any, name: str) -> Source:
            if isinstance(source, h5py.Dataset):
                return H5Array(path_of(source.file), key_of(source), cache=cache, locking=locking)
            if source is not None and not isinstance(source, str):
                return source if isinstance(source, H5Array) else in_memory(source, name)
            if files is None:
                raise TypeError(
                    f"`{name}` is the dataset name {source!r}, but no `files` were given. Pass "
                    f"the file first, or {name}=H5Array(path, key)."
                )
            return H5Array(files, source, stack=stack, cache=cache, locking=locking)

        count = 1 + (y is not None) + (sample_weight is not None)
        names = ("x", "y", "sample_weight")[:count]
        self.parts = tuple(nests.built(opened, *pair) for pair in zip(given, names, strict=False))
        self.num_rows = self._common_length()
        self.is_numeric = all(source.dtype.kind in "biufc" for _, source in self.named)

    @property
    def named(self) -> list[tuple[str, Source]]:
        return list(nests.batch_leaves(self.parts))

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(s.shape[1:]) * s.dtype.itemsize for _, s in self.named)

    @property
    def catalogs(self) -> list[Catalog]:
        return [array._catalog for array in self._arrays()]

    @property
    def windows(self) -> list[Windows]:
        return [array._windows for array in self._arrays() if array._windows is not None]

    def read(self, rows: Rows, part: int | None = None) -> Any:
        """New arrays of `rows`, of all parts or of one. Strings come as objects."""
        seen: set[str] = set()

        def rows_of(source: Source) -> Array:
            values = source._read(rows, seen) if isinstance(source, H5Array) else source[rows]
            return values.astype(object) if values.dtype.kind in "SU" else values

        return nests.mapped(rows_of, self.parts if part is None else self.parts[part])

    def locate(self, name: str, row: int) -> str:
        """Where a row of the source called `name`, or else of the first, is stored."""
        source = self._called(name)
        return source._catalog.locate(row) if isinstance(source, H5Array) else f"row {row:,}"

    def label(self, name: str) -> str:
        """The source called `name`, or else the first, as messages name it."""
        source = self._called(name)
        return source._catalog.label if isinstance(source, H5Array) else "the array in memory"

    def prepare(self, num_rows: int) -> None:
        seen: set[str] = set()
        for array in self._arrays():
            array._store.prepare(num_rows, seen)

    def close(self) -> None:
        for array in self._arrays():
            array.close()

    def _called(self, name: str) -> Source:
        named = self.named
        return dict(named).get(name, named[0][1])

    def _arrays(self) -> list[H5Array]:
        return [source for _, source in self.named if isinstance(source, H5Array)]

    def _common_length(self) -> int:
        (first_name, first), *others = self.named
        for name, other in others:
            if len(other) != len(first):
                raise ValueError(
                    f"`{first_name}` and `{name}` must have the same number of rows, but "
                    f"{self.label(first_name)} has {len(first):,} and {self.label(name)} has "
                    f"{len(other):,}. If samples lie along another axis, pass "
                    "H5Array(..., axis=-1); if each dataset is one sample, pass stack=True."
                )
        stored = [(name, s._catalog) for name, s in self.named if isinstance(s, H5Array)]
        for (name, catalog), (other_name, other_catalog) in itertools.combinations(stored, 2):
            require_paired((name, other_name), catalog, other_catalog)
        return len(first)


def in_memory(source: Any, name: str) -> Array:
    if isinstance(source, h5py.Group):
        raise TypeError(
            f"`{name}` is the group {source.name!r} in {source.file.filename}, not a dataset. Pass "
            "one of its datasets."
        )
    if not hasattr(source, "__array__") and not isinstance(source, tuple | list | range):
        raise TypeError(
            f"`{name}` must be a dataset name, an H5Array, an h5py.Dataset or an array, but got "
            f"{source!r:.80}. For a dataset in another file, pass H5Array(path, key)."
        )
    try:
        array = np.asarray(source)
    except ValueError as error:
        raise ValueError(f"The rows of `{name}` must all have one shape: {error}") from None
    if array.dtype == object and hasattr(source, "columns"):
        # pandas falls back on objects for a mix of booleans and numbers.
        columns = [np.asarray(column) for _, column in source.items()]
        if all(column.dtype.kind in "biuf" for column in columns):
            array = np.stack(columns, axis=1)
    if array.ndim == 0 or len(array) == 0:
        raise ValueError(
            f"`{name}` has no rows: its shape is {array.shape}. Pass one row a sample."
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
