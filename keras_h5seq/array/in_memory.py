"""Sources that are arrays, Series, DataFrames or lists."""

from __future__ import annotations

import math
from typing import Any

import h5py
import numpy as np

from keras_h5seq import machine
from keras_h5seq.rows import Array, in_native_order


def in_memory(source: Any, name: str) -> Array:
    """`source` as a NumPy array with one or more rows. `name` is the argument's, for messages."""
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
    require_room_to_load(source, name)
    try:
        array = np.asarray(source)
    except ValueError as error:
        raise ValueError(f"The rows of `{name}` must all have one shape: {error}") from None
    if array.dtype == object and hasattr(source, "iloc") and source.ndim == 2:
        # pandas falls back on objects for a mix of booleans and numbers.
        columns = [np.asarray(column) for _, column in source.items()]
        if all(column.dtype.kind in "biuf" for column in columns):
            array = np.stack(columns, axis=1)
    if array.ndim == 0 or len(array) == 0:
        raise ValueError(
            f"`{name}` has no rows: its shape is {array.shape}. Pass one row a sample."
        )
    return in_native_order(array)


def _is_loaded(source: Any) -> bool:
    if isinstance(source, np.ndarray) or hasattr(source, "iloc"):
        return True
    if type(source).__module__.split(".")[0] in ("jax", "jaxlib", "tensorflow", "torch"):
        return True
    return getattr(source, "_in_memory", False) is True  # xarray has no public way to ask


def require_room_to_load(source: Any, name: str) -> None:
    """Refuse an array of xarray, zarr or dask, or a view of h5py's, that would not fit."""
    shape = getattr(source, "shape", None)
    dtype = getattr(source, "dtype", None)
    if _is_loaded(source) or shape is None or not isinstance(dtype, np.dtype):
        return
    size = math.prod(shape) * dtype.itemsize
    what = f"`{name}`, a {type(source).__name__},"
    remedy = "Pass an H5Array on its files, or store it first with write_h5."
    machine.require_free_memory(size, f"Loading {what}", remedy)
