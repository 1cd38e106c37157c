"""Samples that differ in shape, as variable-length rows: see `formats.steps` for the way back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from keras_h5seq.formats.steps import ANY_SHAPE, ATTRIBUTE
from keras_h5seq.rows import Array

# A variable-length row counts its values in 32 bits, and HDF5 its bytes.
_MOST_BYTES = 2**32 - 2**12


def create(
    file: h5py.File,
    name: str,
    count: int | None,
    element: np.dtype[Any],
    step: tuple[int, ...] | int,
) -> h5py.Dataset:
    """A dataset for `count` samples; with no `count`, an empty one that can grow.

    `step` is the shape of the samples after their first axis. If other axes may differ too, it is
    the number of their axes.
    """
    dtype = h5py.vlen_dtype(element.newbyteorder("="))
    attribute: tuple[int, ...] | int = step
    if isinstance(step, int):
        dtype = np.dtype([("shape", np.int64, (step,)), ("values", dtype)])
        attribute = ANY_SHAPE
    if count is None:
        dataset = file.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=(1024,))
    else:
        dataset = file.create_dataset(name, (count,), dtype)
    if step:
        dataset.attrs[ATTRIBUTE] = attribute
    return dataset


def as_sample(item: Any) -> Array:
    """One ragged sample as an array. Bytes become `uint8`."""
    if isinstance(item, bytes):
        return np.frombuffer(item, np.uint8)
    return np.asarray(item)


def store(dataset: h5py.Dataset, start: int, samples: Sequence[Any] | Array) -> None:
    """Write `samples` to the dataset's rows from `start`."""
    is_shaped = bool(dataset.dtype.names)
    rows = np.empty(len(samples), dataset.dtype)
    values = rows["values"] if is_shaped else rows
    element = h5py.check_vlen_dtype(values.dtype)
    step = tuple(np.ravel(dataset.attrs.get(ATTRIBUTE, ())))
    for place, sample in enumerate(map(as_sample, samples)):
        is_alike = is_shaped or (sample.ndim and sample.shape[1:] == step)
        if not is_alike or not fits(sample, element) or sample.nbytes > _MOST_BYTES:
            raise ValueError(
                f"Sample {start + place:,} of {dataset.name[1:]!r} is {sample.dtype} "
                f"{sample.shape}, but the first is {element} with steps of shape "
                f"{tuple(map(int, step))}. Give all the same dtype, let only their first axis "
                "differ, and keep each under 4 GB."
            )
        values[place] = np.ascontiguousarray(sample, element).reshape(-1)
        if is_shaped:
            rows["shape"][place] = sample.shape
    # Plain assignment would take rows of equal length for a 2-D array.
    dataset.write_direct(rows, dest_sel=np.s_[start : start + len(rows)])


def fits(values: Array, dtype: np.dtype[Any]) -> bool:
    """Whether storing `values` as `dtype` keeps every one."""
    if values.dtype == dtype or not values.size:
        return True
    if not {values.dtype.kind, dtype.kind} <= set("biuf"):
        return values.dtype.kind == dtype.kind and bool(np.can_cast(values.dtype, dtype))
    with np.errstate(all="ignore"):
        stored = values.astype(dtype)
        is_same = np.array_equal(stored.astype(values.dtype), values, equal_nan=True)
    return is_same and np.array_equal(stored < 0, values < 0)
