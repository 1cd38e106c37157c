"""Writing an array, which may be lazy, a block at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import h5py
import numpy as np

from keras_h5seq import notify
from keras_h5seq.array.h5array import H5Array, lazy_of
from keras_h5seq.rows import BLOCK_BYTES, Array, objects
from keras_h5seq.write import output, ragged


def write_array(
    file: h5py.File, name: str, values: Any, filters: dict[str, Any], check: Callable[[], None]
) -> None:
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
    if hasattr(values, "iloc") or not hasattr(values, "shape"):  # pandas slices by label
        values = as_array(values)
    if not tuple(values.shape):
        file[name] = values.item() if values.dtype.kind == "U" else values
        return
    count, block = values.shape[0], np.asarray(values[:1])
    if _is_ragged(block):
        first = (
            np.frombuffer(block[0], np.uint8)
            if isinstance(block[0], bytes)
            else np.asarray(block[0])
        )
        dataset = ragged.create(file, name, count, first.dtype, _step_of(values, first))
    else:
        dtype, shape = stored_dtype(block, name), (count, *block.shape[1:])
        dataset = file.create_dataset(
            name, shape, dtype, **output.fast_layout(shape, dtype, filters)
        )
    start = 0
    with notify.progress(f"Writing {name}", count) as advance:
        while start < count:
            store(dataset, start, block)
            check()
            advance(len(block))
            start += len(block)
            # The size of a ragged row shows only as it comes, so blocks of them grow by steps.
            step = max(1, BLOCK_BYTES * len(block) // max(1, _bytes_in(block)))
            step = min(step, 2 * len(block), 1024) if block.dtype.hasobject else step
            del block
            block = np.asarray(values[start : start + step] if start < count else ())


def as_array(values: Any) -> Array:
    if isinstance(values, list | tuple) and values and isinstance(values[0], bytes):
        return objects(values)
    try:
        return np.asarray(values)
    except ValueError:  # rows of different lengths
        return objects(values)


def stored_dtype(rows: Array, name: str) -> np.dtype[Any]:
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
            "text, bytes or arrays."
        )
    return dtype


def store(dataset: h5py.Dataset, start: int, block: Array) -> None:
    element = h5py.check_vlen_dtype(dataset.dtype)
    if block.dtype != object or element in (str, bytes):
        dataset[start : start + len(block)] = block.astype(object) if element else block
    elif block.ndim == 1:
        ragged.store(dataset, start, block)
    else:  # a table of variable-length rows
        rows = np.empty(block.shape, dataset.dtype)
        for place, item in np.ndenumerate(block):
            row = np.frombuffer(item, np.uint8) if isinstance(item, bytes) else np.asarray(item)
            if row.ndim != 1 or not ragged.fits(row, element):
                raise ValueError(
                    f"Sample {start + place[0]:,} of {dataset.name[1:]!r} is {row.dtype} "
                    f"{row.shape}, but the first is 1-D {element}. Give all the same dtype."
                )
            rows[place] = row.astype(element)
        dataset.write_direct(rows, dest_sel=np.s_[start : start + len(block)])


def _is_ragged(rows: Array) -> bool:
    if rows.dtype != object or rows.shape != (1,) or h5py.check_string_dtype(rows.dtype):
        return False
    return isinstance(rows[0], bytes) or (
        np.ndim(rows[0]) > 0 and np.asarray(rows[0]).dtype.kind in "biufc"
    )


def _step_of(values: Any, first: Array) -> tuple[int, ...] | int:
    if first.ndim > 1 and isinstance(values, H5Array) and lazy_of(values).element is not None:
        return first.shape[1:] if (values.shapes[:, 1:] == first.shape[1:]).all() else first.ndim
    return first.shape[1:]


def _bytes_in(block: Array) -> int:
    if block.dtype != object:
        return block.nbytes
    return sum(getattr(each, "nbytes", None) or len(each) for each in block.flat)
