"""`array[index]`. Picking rows loads them, and a part of every row stays on disk."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from keras_h5seq import arguments, machine
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.views.sliced import index_samples
from keras_h5seq.opening.select import axes_taken, is_basic
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows, as_rows

LAZY_WAYS = (
    "Keep it on disk: take() or a loader's subset() picks rows, map() applies a function, and "
    "H5Sequence(x, y) stands in for the arrays of fit(x, y)."
)
# The size of ragged rows and of text is estimated from so many rows, if far more are wanted.
_ROWS_MEASURED = 16
_MOST_UNMEASURED_ROWS = 1024


def get_item(array: Lazy, index: Any) -> Any:
    """What NumPy gives for the index, as a `Lazy` if that has a row for each of the array's."""
    if arguments.is_integer(index):
        return get_item(array, [operator.index(index)])[0]
    if index is ...:
        return load(array)
    if isinstance(index, tuple):
        return _get_inside(array, index)
    if index is None:
        return load(array)[None]
    if _is_mask_of_values(index):
        return load(array)[np.asarray(index)]
    rows = arguments.row_numbers(index, array.shape[0])
    if isinstance(rows, np.ndarray) and rows.ndim != 1:
        return load(array, rows.ravel()).reshape((*rows.shape, *array.shape[1:]))
    return load(array, rows)


def load(array: Lazy, rows: range | Rows | None = None) -> Array:
    """Some or all rows as a new NumPy array. Raises first if they would not fit in free memory."""
    if rows is None:
        rows = range(array.shape[0])
    nbytes = len(rows) * _bytes_of_a_row(array, rows)
    if not machine.is_surely_free(nbytes):
        machine.require_free_memory(
            nbytes, f"Loading {len(rows):,} rows of {array.label}", LAZY_WAYS
        )
    step = rows_at_once(array)
    # A list of stored rows is read at once, so that no chunk is decoded twice.
    is_one_read = not isinstance(rows, range) and array.working_bytes <= array.row_bytes
    if len(rows) and (len(rows) <= step or is_one_read):
        return array[as_rows(rows)]
    values = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for start in range(0, len(rows), step):
        piece = slice(start, start + step)
        values[piece] = array[as_rows(rows[piece])]
    return values


def rows_at_once(array: Lazy) -> int:
    """The rows in each piece of a long read, which takes little memory beside its result."""
    if array.working_bytes <= array.row_bytes:
        return max(1, 4 * BLOCK_BYTES // max(64, array.row_bytes))
    return len(next(array.blocks(BLOCK_BYTES // 4)))


def _bytes_of_a_row(array: Lazy, rows: range | Rows) -> int:
    if array.dtype != object or len(rows) <= _MOST_UNMEASURED_ROWS:
        return array.row_bytes
    sample = array[as_rows(rows[:: len(rows) // _ROWS_MEASURED])]
    nbytes = sum(getattr(item, "nbytes", 0) or item.__sizeof__() for item in sample.flat)
    return array.row_bytes + nbytes // len(sample)


def _is_mask_of_values(index: Any) -> bool:
    return getattr(index, "ndim", 0) > 1 and getattr(index, "dtype", None) == np.bool_


def _get_inside(array: Lazy, index: tuple[Any, ...]) -> Any:
    """Index the rows, and the axes inside them."""
    if len(index) == 1:
        return get_item(array, index[0])
    index = tuple(item if is_basic((item,)) else np.asarray(item) for item in index)
    if index and index[0] is ...:
        if sum(map(axes_taken, index)) < len(array.shape):
            index = (slice(None), *index)
        else:
            index = index[1:]
    if not index or index[0] is None or _is_mask_of_values(index[0]):
        return load(array)[index]
    rows, *inside = index
    if (isinstance(rows, slice) or is_basic(tuple(inside))) and not array.is_ragged:
        part = index_samples(array, tuple(inside))
        if part is not None:
            if arguments.is_integer(rows) and ... in inside:  # which never gives a scalar
                return get_item(part, [rows])[0, ...]
            return part if _is_every_row(rows) else get_item(part, rows)
    # The rows pair up with other lists, as in `x[rows, labels]`, or do not stay first.
    picked = arguments.row_numbers(rows, array.shape[0])
    if isinstance(picked, range):
        return load(array, picked)[(slice(None), *inside)]
    distinct, places = np.unique(picked, return_inverse=True)
    places = places.reshape(picked.shape)
    return load(array, distinct)[(places[()], *inside)]


def _is_every_row(rows: Any) -> bool:
    return isinstance(rows, slice) and rows == slice(None)
