"""Writing an array, which may be lazy, a block at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import h5py
import numpy as np

from keras_h5seq import notify
from keras_h5seq.array.h5array import H5Array, lazy_of
from keras_h5seq.names import encoded
from keras_h5seq.rows import BLOCK_BYTES, Array, bytes_in, objects
from keras_h5seq.write import missing, output, ragged
from keras_h5seq.write.rows import write_rows

_MOST_RAGGED_ROWS_AT_ONCE = 1024


def write_array(
    file: h5py.File, name: str, values: Any, filters: dict[str, Any], check: Callable[[], None]
) -> None:
    """Write `values` as the dataset `name`. `check` raises if the disk has failed."""
    if not isinstance(name, str) or isinstance(values, Mapping):
        raise TypeError(
            f"`data` must map names to arrays, but has {name!r}: {type(values).__name__}. For "
            "groups, use names such as 'train/x'."
        )
    if hasattr(values, "on_epoch_end"):
        raise TypeError(
            f"{name!r} is a loader, which gives batches, but `data` must map names to arrays. Pass "
            "its H5Arrays, shaped with map() or take(loader.rows()); or for what `preprocess` "
            "gives, write_h5(path, ({'x': row} for batch in loader.ordered() for row in "
            "batch[0]))."
        )
    if _is_column_with_text(values):  # before NumPy can turn a NaN into the text "nan"
        missing.require_no_missing_text(values, name)
    if hasattr(values, "iloc") or not hasattr(values, "shape"):  # pandas slices by label
        values = as_array(values)
    if not tuple(values.shape):
        file[name] = values.item() if values.dtype.kind == "U" else values
        return
    count = values.shape[0]
    block = np.asarray(values[:1])
    dataset = _create(file, name, values, block, filters)
    start = 0
    with notify.progress(f"Writing {name}", count) as advance:
        while start < count:
            store(dataset, start, block)
            check()
            advance(len(block))
            start += len(block)
            step = _rows_in_next_block(block)
            del block  # so that the next can take its place in memory
            block = np.asarray(values[start : start + step] if start < count else ())


def _is_column_with_text(values: Any) -> bool:
    """Whether `values` is a list, a Series or a column of objects, in memory, that holds text."""
    is_in_memory = isinstance(values, np.ndarray) or hasattr(values, "iloc")
    holds_objects = is_in_memory and values.ndim == 1 and values.dtype.kind == "O"
    if not holds_objects and not isinstance(values, list | tuple):
        return False
    present = (value for value in values if not missing.name_if_missing(value))
    return isinstance(next(present, None), str | bytes)


def _create(
    file: h5py.File, name: str, values: Any, first_block: Array, filters: dict[str, Any]
) -> h5py.Dataset:
    count = values.shape[0]
    if _is_ragged(first_block):
        first = ragged.as_sample(first_block[0])
        return ragged.create(file, name, count, first.dtype, _step_of(values, first))
    dtype = stored_dtype(first_block, name)
    shape = (count, *first_block.shape[1:])
    return file.create_dataset(name, shape, dtype, **output.fast_layout(shape, dtype, filters))


def _rows_in_next_block(block: Array) -> int:
    rows_that_fit = max(1, BLOCK_BYTES * len(block) // max(1, bytes_in(block)))
    if block.dtype.hasobject:  # the size of a ragged row shows only as it comes
        return min(rows_that_fit, 2 * len(block), _MOST_RAGGED_ROWS_AT_ONCE)
    return rows_that_fit


def as_array(values: Any) -> Array:
    if isinstance(values, list | tuple) and values and isinstance(values[0], bytes):
        return objects(values)
    try:
        return np.asarray(values)
    except ValueError:  # rows of different lengths
        return objects(values)


def stored_dtype(rows: Array, name: str) -> np.dtype[Any]:
    """The dtype to store `rows` in. Text, bytes and 1-D arrays get HDF5's variable-length types."""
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
            "text, bytes or arrays."
        )
    return dtype


def store(dataset: h5py.Dataset, start: int, block: Array) -> None:
    """Write `block` to the dataset's rows from `start`."""
    element = h5py.check_vlen_dtype(dataset.dtype)
    if block.dtype != object or element in (str, bytes):
        if element:
            texts = block.astype(object).flat
            block = objects(map(_as_bytes, texts)).reshape(block.shape)
        write_rows(dataset, start, block)
    elif block.ndim == 1:
        ragged.store(dataset, start, block)
    else:  # a table of variable-length rows
        rows = np.empty(block.shape, dataset.dtype)
        for place, item in np.ndenumerate(block):
            row = ragged.as_sample(item)
            if row.ndim != 1 or not ragged.fits(row, element):
                raise ValueError(
                    f"Sample {start + place[0]:,} of {dataset.name[1:]!r} is {row.dtype} "
                    f"{row.shape}, but the first is 1-D {element}. Give all the same dtype."
                )
            rows[place] = row.astype(element)
        dataset.write_direct(rows, dest_sel=np.s_[start : start + len(block)])


def _is_ragged(first_block: Array) -> bool:
    """Whether a block of one row holds bytes or an array of numbers, as an object."""
    if first_block.dtype != object or first_block.shape != (1,):
        return False
    if h5py.check_string_dtype(first_block.dtype):
        return False
    sample = ragged.as_sample(first_block[0])
    return sample.ndim > 0 and sample.dtype.kind in "biufc"


def _step_of(values: Any, first: Array) -> tuple[int, ...] | int:
    """The `step` for `ragged.create`. Only an `H5Array` can say if its later axes differ too."""
    step = first.shape[1:]
    knows_shapes = isinstance(values, H5Array) and lazy_of(values).is_ragged
    if step and knows_shapes and (values.shapes[:, 1:] != step).any():
        return first.ndim
    return step


def _as_bytes(text: Any) -> Any:
    """h5py refuses text that stands for bytes beyond UTF-8, so it is given the bytes."""
    return encoded(text) if isinstance(text, str) else text
