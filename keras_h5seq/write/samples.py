"""Writing an iterable of one dict for each sample, without knowing how many will come."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from numbers import Number
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from keras_h5seq import notify
from keras_h5seq.rows import BLOCK_BYTES, Array, bytes_in, objects
from keras_h5seq.write import missing, output, ragged
from keras_h5seq.write.arrays import store, stored_dtype

# The name under which a dense dataset waits while its rows are moved to a ragged one.
_SPARE = "#being rewritten#"
# The most ragged rows that are gathered before a write.
_RAGGED_ROWS_AT_ONCE = 1024
_ARRAYS = (np.ndarray, np.generic)


def write_samples(
    file: h5py.File,
    samples: Iterable[Any],
    filters: dict[str, Any],
    path: Path,
    check: Callable[[], None],
) -> None:
    columns: dict[str, _Column] = {}
    names = columns.keys()
    with notify.progress("Writing samples", operator.length_hint(samples) or None) as advance:
        for number, sample in enumerate(samples):
            if not isinstance(sample, (dict, Mapping)):  # the first is far quicker to tell
                raise TypeError(
                    f"Each sample must be a dict such as {{'x': ..., 'y': ...}}, but sample "
                    f"{number:,} for {path} is a {type(sample).__name__}."
                )
            if number == 0:
                for name, value in sample.items():
                    columns[name] = _Column(file, name, value, filters, check)
            if sample.keys() != names:
                raise ValueError(
                    f"Sample {number:,} for {path} has the keys {list(sample)}, but sample 0 has "
                    f"{list(names)}. Give all samples the same keys."
                )
            for name, column in columns.items():
                if not column.add_if_like_first(sample[name]):
                    column.add(sample[name], f"Sample {number:,} for {path}")
            advance(1)
    for column in columns.values():
        column.flush()


class _Column:
    """One key of every sample, gathered into blocks and appended.

    It is dense until a sample comes whose first axis differs. Then what was written is moved.
    """

    def __init__(
        self,
        file: h5py.File,
        name: str,
        first: Any,
        filters: dict[str, Any],
        check: Callable[[], None],
    ) -> None:
        row = _as_row(first)
        self._first_as_missing = missing.name_if_missing(first)
        self._file = file
        self._name = name
        self._filters = filters
        self._check = check
        self._shape = row.shape
        self._dtype = row.dtype
        self._stored_dtype = stored_dtype(row[None], name)
        # For text or bytes, which of the two all samples must be.
        self._item_type = None
        if row.dtype == object and not row.ndim and isinstance(row.item(), str | bytes):
            self._item_type = type(row.item())
        # For single numbers, a type whose values need no check. NumPy 1 would let -1 into uint64.
        self._number_type = None
        if isinstance(first, Number) and row.dtype != np.uint64:
            self._number_type = type(first)
        self._dataset: h5py.Dataset | None = None
        self._is_ragged = False
        self._is_dense_numbers = row.dtype.kind in "biufc"
        block_height = output.chunk_height(max(1, row.nbytes))
        self._block = np.empty((block_height, *row.shape), row.dtype)
        self._held_rows = 0
        self._held_bytes = 0

    def add_if_like_first(self, value: Any) -> bool:
        """Take a value of the first sample's shape and type, which needs no closer look."""
        if type(value) is not self._number_type:
            if type(value) is self._item_type:
                self._hold(value, len(value))
                return True
            if not self._is_dense_numbers or not isinstance(value, _ARRAYS):
                return False
            if value.shape != self._shape or value.dtype != self._dtype:
                return False
        try:
            self._block[self._held_rows] = value
        except OverflowError:
            return False
        self._held_rows += 1
        if self._held_rows == len(self._block):
            self.flush()
        return True

    def add(self, value: Any, where: str) -> None:
        """Take one sample's value. `where` names the sample in messages."""
        self._require_no_missing_text(value, where)
        try:
            row = _as_row(value)
        except ValueError as error:
            raise ValueError(f"{where} has a ragged {self._name!r}: {error}") from None
        may_be_ragged = row.ndim == len(self._shape) > 0 and self._dtype.kind in "biufc"
        first_fixed_axis = 1 if may_be_ragged else 0
        if row.shape[first_fixed_axis:] != self._shape[first_fixed_axis:]:
            raise ValueError(
                f"{where} has {self._name!r} of shape {row.shape}, but sample 0 has {self._shape}. "
                "Only the first axis may differ: pad or resize the others."
            )
        is_first_with_values = may_be_ragged and row.size and not math.prod(self._shape)
        if is_first_with_values:  # an empty list has no type, so this sample sets it
            self._shape = row.shape
            if self._dataset is None:
                self._dtype = row.dtype
            self._become_ragged()
        if not self._fits(row):
            raise TypeError(
                f"{where} has {self._name!r} of type {row.dtype}, which does not fit the "
                f"{self._dtype} of sample 0. Give all samples the same dtype."
            )
        if row.shape != self._shape:
            self._become_ragged()
        copy = row.astype(self._dtype)
        self._hold(copy if copy.ndim else copy[()], bytes_in(row))

    def flush(self) -> None:
        """Write the rows that have been gathered."""
        if not self._held_rows:
            return
        if self._dataset is None:
            self._dataset = self._create()
        self._append(self._dataset, self._swap_block(np.empty_like(self._block)))

    def _swap_block(self, empty: Array) -> Array:
        """Go on with another block. Returns the rows that were gathered in the last one."""
        rows = self._block[: self._held_rows]
        self._block = empty
        self._held_rows = 0
        self._held_bytes = 0
        return rows

    def _hold(self, row: Any, nbytes: int) -> None:
        """Gather a row. A ragged one must be a copy, since generators often reuse their arrays."""
        self._block[self._held_rows] = row
        self._held_rows += 1
        self._held_bytes += nbytes
        if self._held_rows == len(self._block) or self._held_bytes >= output.CHUNK_BYTES:
            self.flush()

    def _require_no_missing_text(self, value: Any, where: str) -> None:
        if self._item_type and (found := missing.name_if_missing(value)):
            raise TypeError(
                f"{where} has {found} for {self._name!r}, which holds text. {missing.REMEDY}"
            )
        if self._first_as_missing and isinstance(value, str | bytes):
            raise TypeError(
                f"{where} has text for {self._name!r}, but sample 0 has {self._first_as_missing}. "
                f"{missing.REMEDY}"
            )

    def _fits(self, row: Array) -> bool:
        if not ragged.fits(row, self._dtype):
            return False
        return self._item_type is None or isinstance(row.item(), self._item_type)

    def _create(self) -> h5py.Dataset:
        if self._is_ragged:
            return ragged.create(self._file, self._name, None, self._dtype, self._shape[1:])
        shape = (0, *self._shape)
        layout = output.fast_layout(shape, self._stored_dtype, self._filters, grows=True)
        return self._file.create_dataset(self._name, shape, self._stored_dtype, **layout)

    def _append(self, dataset: h5py.Dataset, block: Array) -> None:
        start = len(dataset)
        dataset.resize(start + len(block), axis=0)
        store(dataset, start, block)
        self._check()

    def _become_ragged(self) -> None:
        """Make ragged rows of the dense ones, both those written and those gathered."""
        if self._is_ragged:
            return
        self._is_ragged = True
        self._is_dense_numbers = False
        if self._dataset is not None:
            self._move_to_ragged_dataset(self._dataset)
        for row in self._swap_block(np.empty(_RAGGED_ROWS_AT_ONCE, object)):
            self._hold(row, row.nbytes)

    def _move_to_ragged_dataset(self, dense: h5py.Dataset) -> None:
        self._file.move(self._name, _SPARE)
        self._dataset = self._create()
        step = max(1, BLOCK_BYTES * len(dense) // max(1, dense.nbytes))
        for start in range(0, len(dense), step):
            self._append(self._dataset, objects(dense[start : start + step]))
        del self._file[_SPARE]


def _as_row(value: Any) -> Array:
    """A sample's value as an array, with text and bytes as plain Python objects."""
    if isinstance(value, str):
        return np.array(str(value), dtype=object)
    if isinstance(value, bytes):
        return np.array(bytes(value), dtype=object)
    row = np.asarray(value)
    if row.dtype.kind in "UT":
        return row.astype(object)
    return row
