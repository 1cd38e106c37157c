"""HDF5 data that indexes like a NumPy array."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from keras_h5seq import arguments, machine
from keras_h5seq.array.catalog import Catalog
from keras_h5seq.array.paths import Files
from keras_h5seq.array.request import CacheOption, make_request
from keras_h5seq.array.select import is_basic
from keras_h5seq.array.store import Store
from keras_h5seq.array.windows import Windows, make_windows
from keras_h5seq.storage.reader import BLOCK_BYTES, Array, Rows, as_rows


class H5Array:
    """A lazy, read-only array over one or many HDF5 datasets.

    `array[rows]` takes an integer, slice, mask or index list, in any order, and returns a new
    NumPy array in native byte order. It can be pickled, and used from threads and forks.

    Example:

    ```python
    images = H5Array("parts/*.h5", "images")
    batch = images[[70_000, 3, 3, -1]]
    ```

    Args:
        files: A path, folder, glob or list. Globs and folders sort naturally, `2` before `10`.
        key: A dataset name, a list of names or a glob over names. It may be left out if the file
            holds one dataset or pandas frame.
        stack: Whether each dataset is one sample, as with `np.stack`. Otherwise datasets are
            joined as with `np.concatenate`.
        axis: The axis that counts samples. It comes out first.
        select: Each sample becomes `sample[select]`.
        fields: Columns of a compound dataset or a pandas frame: one label, or a list.
        unpack: Whether to apply netCDF's `scale_factor`, `add_offset`, `_FillValue` and
            `_Unsigned`. None gives stored values, with a warning if they are packed.
        cache: Where to keep a decoded copy of data that is costly to shuffle: `"auto"` for a
            temporary file, a folder to keep it between runs, or False for nowhere.
        locking: Passed to `h5py.File`. False suits file systems without locks.

    Options apply in this order: `fields`, `unpack`, `axis`, join or stack, `select`.
    """

    def __init__(
        self,
        files: Files,
        key: str | Sequence[str] | None = None,
        *,
        stack: bool = False,
        axis: int = 0,
        select: Any = None,
        fields: Any = None,
        unpack: bool | None = None,
        cache: CacheOption = "auto",
        locking: bool | None = None,
    ) -> None:
        request = make_request(files, key, stack, axis, select, fields, unpack, cache, locking)
        self._store = Store(request)
        self._windows: Windows | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self._store.contents.reader.shape
        return shape if self._windows is None else (*self._windows.shape, *shape[1:])

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._store.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<H5Array {self.shape} {self.dtype}: {self._catalog.label}>"

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return self._get_inside(index)
        if arguments.is_integer(index):
            return self[[operator.index(index)]][0]
        rows = arguments.row_numbers(slice(None) if index is ... else index, len(self))
        if isinstance(rows, np.ndarray) and rows.ndim != 1:
            return self[rows.ravel()].reshape((*rows.shape, *self.shape[1:]))
        nbytes = len(rows) * self._row_bytes
        if nbytes > BLOCK_BYTES:
            what = f"Reading {len(rows):,} rows of {self._catalog.label}"
            machine.require_memory(nbytes, what, "Read fewer at a time, or use an H5Sequence.")
        if 0 < len(rows) <= self._rows_at_once or (len(rows) and not isinstance(rows, range)):
            return self._read(as_rows(rows), set())
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for start in range(0, len(rows), self._rows_at_once):
            piece = slice(start, start + self._rows_at_once)
            values[piece] = self._read(as_rows(rows[piece]), set())
        return values

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), self._rows_at_once):
            yield from self[start : start + self._rows_at_once]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("An H5Array cannot become a NumPy array without a copy.")
        return np.asarray(self[:], dtype)

    def windows(
        self,
        length: int,
        *,
        stride: int = 1,
        steps: int | slice | None = None,
        groups: ArrayLike | None = None,
    ) -> H5Array:
        """A lazy array of sliding windows, which never cross a file, a dataset or a group.

        ```python
        series = H5Array("series.h5")
        past, future = series.windows(101, steps=slice(100)), series.windows(101, steps=-1)
        ```

        Args:
            length: Time steps in a window.
            stride: Time steps from one window to the next.
            steps: The step or steps to take from each window; all by default.
            groups: One value for each time step. A window ends where it changes.
        """
        if self._windows is not None:
            raise ValueError(
                f"{self!r} holds windows already. Call `windows` on the array they came from."
            )
        windowed = copy.copy(self)
        windowed._windows = make_windows(self._catalog, length, stride, steps, groups)
        return windowed

    def close(self) -> None:
        """Free handles and the temporary copy. The next read opens them again."""
        self._store.close()

    def __enter__(self) -> H5Array:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _catalog(self) -> Catalog:
        catalog = self._store.contents.catalog
        return catalog if self._windows is None else self._windows.renumbered(catalog)

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def _rows_at_once(self) -> int:
        """Long slices go in pieces, so that their row numbers take little memory."""
        return max(1, 4 * BLOCK_BYTES // max(64, self._row_bytes))

    def _read(self, rows: Rows, seen: set[str]) -> Array:
        """Rows known to be in range. Arrays read at the same rows may share `seen`."""
        windows = self._windows
        if windows is None:
            return self._store.read(rows, None, seen)
        read = functools.partial(self._store.read, seen=seen, kind=f"windows {id(windows)}")
        starts, steps = windows.starts(rows), windows.steps
        if isinstance(steps, int):
            return read(starts + steps, None)
        if steps.step == 1:
            return read(starts + steps.start, len(steps))
        values = read((starts[:, None] + as_rows(steps)).ravel(), None)
        return values.reshape(len(rows), *self.shape[1:])

    def _get_inside(self, index: tuple[Any, ...]) -> Any:
        if not index or index[0] is ...:
            return self[:][index]
        rows, inside = index[0], index[1:]
        if rows is None or not is_basic(inside):
            raise IndexError(
                "After the rows, an H5Array takes only integers and slices. Index the result "
                "again, or pass `select`."
            )
        values = np.asarray(self[rows])
        return values[(*[slice(None)] * (values.ndim - self.ndim + 1), *inside)]
