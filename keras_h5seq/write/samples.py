"""Writing an iterable of one dict for each sample, without knowing how many will come."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from keras_h5seq import notify
from keras_h5seq.rows import BLOCK_BYTES, Array, objects
from keras_h5seq.write import output, ragged
from keras_h5seq.write.arrays import store, stored_dtype

_SPARE = "#being rewritten#"


def write_samples(
    file: h5py.File,
    samples: Iterable[Any],
    filters: dict[str, Any],
    path: Path,
    check: Callable[[], None],
) -> None:
    columns: dict[str, _Column] = {}
    with notify.progress("Writing samples", operator.length_hint(samples) or None) as advance:
        for number, sample in enumerate(samples):
            if not isinstance(sample, Mapping):
                raise TypeError(
                    f"Each sample must be a dict such as {{'x': ..., 'y': ...}}, but sample "
                    f"{number:,} for {path} is a {type(sample).__name__}."
                )
            if number == 0:
                columns = {
                    name: _Column(file, name, v, filters, check) for name, v in sample.items()
                }
            if sample.keys() != columns.keys():
                raise ValueError(
                    f"Sample {number:,} for {path} has the keys {list(sample)}, but sample 0 has "
                    f"{list(columns)}. Give all samples the same keys."
                )
            for name, column in columns.items():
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
        self._file, self._name, self._filters, self._check = file, name, filters, check
        self._shape, self._dtype, self._stored = row.shape, row.dtype, stored_dtype(row[None], name)
        self._kind = type(row.item()) if row.dtype == object and not row.ndim else None
        self._height = 64 if row.dtype == object else output.chunk_height(max(1, row.nbytes))
        self._dataset: h5py.Dataset | None = None
        self._rows: list[Array] = []
        self._is_ragged, self._held_bytes = False, 0

    def add(self, value: Any, where: str) -> None:
        try:
            row = _as_row(value)
        except ValueError as error:
            raise ValueError(f"{where} has a ragged {self._name!r}: {error}") from None
        may_differ = row.ndim == len(self._shape) > 0 and self._dtype.kind in "biufc"
        if row.shape[may_differ:] != self._shape[may_differ:]:
            raise ValueError(
                f"{where} has {self._name!r} of shape {row.shape}, but sample 0 has {self._shape}. "
                "Only the first axis may differ: pad or resize the others."
            )
        if not math.prod(self._shape) and row.size and may_differ:  # an empty list has no type
            self._shape, self._dtype = row.shape, self._dtype if self._dataset else row.dtype
            self._become_ragged()
        if not ragged.fits(row, self._dtype) or (
            self._kind and not isinstance(row.item(), self._kind)
        ):
            raise TypeError(
                f"{where} has {self._name!r} of type {row.dtype}, which does not fit the "
                f"{self._dtype} of sample 0. Give all samples the same dtype."
            )
        if row.shape != self._shape:
            self._become_ragged()
        self._rows.append(row.astype(self._dtype))  # a copy, since generators often reuse arrays
        self._held_bytes += row.nbytes
        is_full = self._is_ragged and self._held_bytes >= output.CHUNK_BYTES
        if is_full or len(self._rows) >= (1024 if self._is_ragged else self._height):
            self.flush()

    def flush(self) -> None:
        if not self._rows:
            return
        if self._dataset is None:
            self._dataset = self._created()
        rows, self._rows, self._held_bytes = self._rows, [], 0
        self._append(self._dataset, objects(rows) if self._is_ragged else np.stack(rows))

    def _created(self) -> h5py.Dataset:
        if self._is_ragged:
            return ragged.create(self._file, self._name, None, self._dtype, self._shape[1:])
        shape = (0, *self._shape)
        layout = output.fast_layout(shape, self._stored, self._filters, grows=True)
        return self._file.create_dataset(self._name, shape, self._stored, **layout)

    def _append(self, dataset: h5py.Dataset, block: Array) -> None:
        start = len(dataset)
        dataset.resize(start + len(block), axis=0)
        store(dataset, start, block)
        self._check()

    def _become_ragged(self) -> None:
        dense, was_ragged, self._is_ragged = self._dataset, self._is_ragged, True
        if dense is None or was_ragged:
            return
        self._file.move(self._name, _SPARE)
        self._dataset = self._created()
        step = max(1, BLOCK_BYTES * len(dense) // max(1, dense.nbytes))
        for start in range(0, len(dense), step):
            self._append(self._dataset, objects(dense[start : start + step]))
        del self._file[_SPARE]


def _as_row(value: Any) -> Array:
    if isinstance(value, str | bytes):
        return np.array(str(value) if isinstance(value, str) else bytes(value), dtype=object)
    row = np.asarray(value)
    return row.astype(object) if row.dtype.kind in "UT" else row
