"""`array[index]`. Picking rows loads them, and a part of every row stays on disk."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from keras_h5seq import arguments, machine
from keras_h5seq.array import stats
from keras_h5seq.array.lazy import Lazy
from keras_h5seq.array.views.sliced import index_samples
from keras_h5seq.opening.select import axes_taken, is_basic
from keras_h5seq.readers.source import descendants
from keras_h5seq.rows import BLOCK_BYTES, Array, Rows, bytes_in

T = TypeVar("T")
U = TypeVar("U")

LAZY_WAYS = (
    "Keep it on disk: take() or a loader's subset() picks rows, map() applies a function, and "
    "H5Sequence(x, y) stands in for the arrays of fit(x, y)."
)
# The size of ragged rows and of text is estimated from so many rows, if far more are wanted.
_ROWS_MEASURED = 16
_MOST_UNMEASURED_ROWS = 1024
# Such a row is read whole in less time than it takes to plan a read of a part of it.
_NARROW_ROW_BYTES = 1024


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
    # A list of stored rows is read at once, so that no chunk is decoded twice.
    is_one_read = not isinstance(rows, range) and array.working_bytes <= array.row_bytes
    if not len(rows):
        return np.empty((0, *array.shape[1:]), array.dtype)
    is_short = len(rows) == 1 or len(rows) * max(8, array.working_bytes) <= stats.PASS_BYTES
    if is_short or is_one_read or len(rows) <= (step := rows_at_once(array)):
        return array[rows]
    values = np.empty((len(rows), *array.shape[1:]), array.dtype)

    def fill(start: int) -> None:
        piece = slice(max(0, start), start + step)
        array.read_into(values[piece], rows[piece])

    # Pieces of consecutive rows start where chunks do.
    first = -(rows.start % step) if isinstance(rows, range) and rows.step == 1 else 0
    for _ in map_blocks(fill, range(first, len(rows), step), array):
        pass
    return values


def map_blocks(function: Callable[[T], U], blocks: Iterable[T], array: Lazy) -> Iterator[U]:
    """`map(function, blocks)` for a function that reads `array`, on all cores where that pays."""
    # A function of the user's may not be made for threads, and Python's objects need the GIL.
    if array.has_user_code or array.value_dtype.hasobject:
        return map(function, blocks)
    return stats.on_all_cores(function, blocks)


def rows_at_once(array: Lazy) -> int:
    """The rows in each piece of a long read, which takes little memory beside its result."""
    nbytes = stats.PASS_BYTES
    # A server takes long over each request, and a view that moves rows may meet a chunk many times.
    is_remote = any(file.is_remote for file in array.present_files()[:1])
    moves_rows = not all(view.is_from_same_rows for view in array.views_beneath())
    if is_remote or (moves_rows and any(source.cost for source in descendants([array]))):
        nbytes = BLOCK_BYTES
    # The first block of one of several files may be short.
    first_block = next(array.blocks(nbytes), ())
    return max(
        1, len(first_block), nbytes // max(8, array.working_bytes) // array.band * array.band
    )


def _bytes_of_a_row(array: Lazy, rows: range | Rows) -> int:
    if array.dtype != object or len(rows) <= _MOST_UNMEASURED_ROWS:
        return array.row_bytes
    sample = array[rows[:: len(rows) // _ROWS_MEASURED]]
    return bytes_in(sample) // len(sample)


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
    is_narrow = array.dtype != object and array.working_bytes <= _NARROW_ROW_BYTES
    if is_narrow and arguments.is_integer(rows):
        return get_item(array, [rows])[(0, *inside)]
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
