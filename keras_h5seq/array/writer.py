"""Writing data in a layout that shuffles fast."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from keras_h5seq import arguments, notify
from keras_h5seq.storage import output
from keras_h5seq.storage.reader import BLOCK_BYTES, Array


def write_h5(
    path: str | os.PathLike[str],
    data: Mapping[str, Any] | Iterable[Mapping[str, Any]],
    *,
    compression: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Stream data into a plain HDF5 file that shuffles fast, and return its path.

    The file appears whole or not at all.

    ```python
    write_h5("train.h5", {"images": x, "labels": y})
    write_h5("train.h5", ({"image": load(name), "label": label} for name, label in listing))
    ```

    Args:
        path: The file to create.
        data: A dict of arrays, which may be lazy, or an iterable of one dict for each sample.
        compression: None, "gzip", "lzf", "zstd", "lz4" or "blosc". Each row is compressed on its
            own; rows under 256 bytes would not shrink, and are left plain.
        overwrite: Whether an existing file may be replaced.
    """
    filters, overwrite = output.filter_options(compression), arguments.flag("overwrite", overwrite)
    if not isinstance(data, Iterable) or isinstance(data, str) or hasattr(data, "shape"):
        raise TypeError(
            "`data` must be a dict of arrays or an iterable of one dict for each sample, but got "
            f"a {type(data).__name__}. For one array, pass {{'x': array}}."
        )
    target = Path(os.path.expanduser(path))
    with output.new_file(str(target), overwrite, "overwrite=True") as file:
        if isinstance(data, Mapping):
            for name, values in data.items():
                _write_array(file, name, values, filters)
        else:
            _write_samples(file, data, filters, target)
        if not len(file):
            raise ValueError(f"There is nothing to write to {target}: `data` is empty.")
    return target


def _write_array(file: h5py.File, name: str, values: Any, filters: dict[str, Any]) -> None:
    if not isinstance(name, str) or isinstance(values, Mapping):
        raise TypeError(
            f"`data` must map names to arrays, but has {name!r}: {type(values).__name__}. For "
            "groups, use names such as 'train/x'."
        )
    if hasattr(values, "iloc") or not hasattr(values, "shape"):  # pandas slices by label
        is_bytes = isinstance(values, list | tuple) and values and isinstance(values[0], bytes)
        values = np.array(values, dtype=object) if is_bytes else _as_array(values)
    shape = tuple(values.shape)
    if not shape:
        file[name] = values.item() if values.dtype.kind == "U" else values
        return
    first = np.asarray(values[:1])
    dtype, shape = _stored_dtype(first, name), (shape[0], *first.shape[1:])
    dataset = file.create_dataset(name, shape, dtype, **output.fast_layout(shape, dtype, filters))
    # The size of a variable-length row is unknown, so few are taken at a time.
    step = 256 if dtype.hasobject else max(1, BLOCK_BYTES // max(1, first.nbytes))
    with notify.progress(f"Writing {name}", shape[0]) as advance:
        for start in range(0, shape[0], step):
            block = np.asarray(values[start : start + step])
            _store(dataset, start, block)
            advance(len(block))


def _as_array(values: Any) -> Array:
    try:
        return np.asarray(values)
    except ValueError:  # rows of different lengths
        return np.fromiter(values, object)


def _stored_dtype(rows: Array, name: str) -> np.dtype[Any]:
    """Text, bytes and 1-D arrays held as objects become HDF5's variable-length types."""
    dtype: np.dtype[Any] = rows.dtype
    if dtype.kind not in "OUT" or h5py.check_vlen_dtype(dtype):
        if dtype.kind in "Mm":
            raise TypeError(f"HDF5 cannot hold {name!r}, of {dtype}. Write it as .astype('int64').")
        return dtype
    example = rows.flat[0] if rows.size else ""
    if isinstance(example, str):
        dtype = h5py.string_dtype()
    elif isinstance(example, bytes):  # HDF5's strings end at the first zero byte
        dtype = h5py.vlen_dtype(np.uint8)
    elif np.ndim(example) == 1 and np.asarray(example).dtype.kind in "biuf":
        dtype = h5py.vlen_dtype(np.asarray(example).dtype)
    else:
        raise TypeError(
            f"{name!r} holds Python objects such as {example!r:.60}. Write numbers of one dtype, "
            "text, bytes or 1-D arrays."
        )
    return dtype


def _store(dataset: h5py.Dataset, start: int, block: Array) -> None:
    element = h5py.check_vlen_dtype(dataset.dtype)
    if element is None or element in (str, bytes):
        dataset[start : start + len(block)] = block.astype(object) if element else block
        return
    rows = np.empty(block.shape, dataset.dtype)
    for place, item in np.ndenumerate(block):
        row = np.frombuffer(item, np.uint8) if isinstance(item, bytes) else np.asarray(item)
        if row.ndim != 1 or not _fits(row, element):
            raise ValueError(
                f"Sample {start + place[0]:,} of {dataset.name[1:]!r} is {row.dtype} {row.shape}, "
                f"but the first is 1-D {element}. Give all the same dtype."
            )
        rows[place] = row.astype(element)
    # Plain assignment would take rows of equal length for a 2-D array.
    dataset.write_direct(rows, dest_sel=np.s_[start : start + len(block)])


def _fits(values: Array, dtype: np.dtype[Any]) -> bool:
    """Whether storing `values` as `dtype` keeps every one."""
    if values.dtype == dtype:
        return True
    if not {values.dtype.kind, dtype.kind} <= set("biuf"):
        return values.dtype.kind == dtype.kind and bool(np.can_cast(values.dtype, dtype))
    with np.errstate(all="ignore"):
        stored = values.astype(dtype)
        is_same = np.array_equal(stored.astype(values.dtype), values, equal_nan=True)
    return is_same and np.array_equal(stored < 0, values < 0)


class _Column:
    """One key of every sample, gathered into blocks and appended."""

    def __init__(self, file: h5py.File, name: str, first: Any, filters: dict[str, Any]) -> None:
        row = _as_row(first)
        self._name, self._kind = (
            name,
            type(row.item()) if row.dtype == object and not row.ndim else None,
        )
        dtype, shape = _stored_dtype(row[None], name), (0, *row.shape)
        layout = output.fast_layout(shape, dtype, filters, grows=True)
        self._dataset = file.create_dataset(name, shape, dtype, **layout)
        row_bytes = max(1, math.prod(row.shape) * dtype.itemsize)
        height = 64 if dtype.hasobject else output.chunk_height(row_bytes)
        self._block, self._count = np.empty((height, *row.shape), row.dtype), 0

    def add(self, value: Any, number: int, path: Path) -> None:
        where = f"Sample {number:,} for {path}"
        try:
            row = _as_row(value)
        except ValueError as error:
            raise ValueError(f"{where} has a ragged {self._name!r}: {error}") from None
        shape, dtype = self._block.shape[1:], self._block.dtype
        if row.shape != shape:
            raise ValueError(
                f"{where} has {self._name!r} of shape {row.shape}, but sample 0 has {shape}. Pad "
                "or resize all samples to one shape."
            )
        if not _fits(row, dtype) or (self._kind and not isinstance(row.item(), self._kind)):
            raise TypeError(
                f"{where} has {self._name!r} of type {row.dtype}, which does not fit the {dtype} "
                "of sample 0. Give all samples the same dtype."
            )
        self._block[self._count, ...] = row  # a copy, since generators often reuse their arrays
        self._count += 1
        if self._count == len(self._block):
            self.flush()

    def flush(self) -> None:
        if self._count:
            start = len(self._dataset)
            self._dataset.resize(start + self._count, axis=0)
            _store(self._dataset, start, self._block[: self._count])
        self._count = 0


def _as_row(value: Any) -> Array:
    if isinstance(value, str | bytes):
        return np.array(str(value) if isinstance(value, str) else bytes(value), dtype=object)
    row = np.asarray(value)
    return row.astype(object) if row.dtype.kind in "UT" else row


def _write_samples(
    file: h5py.File, samples: Iterable[Any], filters: dict[str, Any], path: Path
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
                columns = {name: _Column(file, name, v, filters) for name, v in sample.items()}
            if sample.keys() != columns.keys():
                raise ValueError(
                    f"Sample {number:,} for {path} has the keys {list(sample)}, but sample 0 has "
                    f"{list(columns)}. Give all samples the same keys."
                )
            for name, column in columns.items():
                column.add(sample[name], number, path)
            advance(1)
    for column in columns.values():
        column.flush()
