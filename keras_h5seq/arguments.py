"""Checks of the arguments that several classes share. Each returns the value in its plain form."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The largest integer argument. Sums and small products of such numbers still fit in 64 bits.
_LARGEST = 2**60


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def integer(name: str, value: Any, minimum: int | None = None, maximum: int = _LARGEST) -> int:
    if not is_integer(value):
        raise TypeError(f"`{name}` must be an integer, but got {value!r}.")
    if minimum is not None and value < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, but got {value}.")
    if abs(value) > maximum and name != "seed":  # NumPy's generators take seeds of any size
        raise ValueError(f"`{name}` must be at most {maximum:,}, but got {value}.")
    return int(value)


def sizes(name: str, value: Any, count: int | None = None) -> tuple[int, ...]:
    """Positive integers, `count` of them if that is given. A single integer is repeated."""
    if isinstance(value, tuple | list | np.ndarray):
        given = list(value)
    else:
        given = [value] * (count or 1)
    if not given or (count and len(given) != count):
        raise ValueError(
            f"`{name}` must hold {count or 'one or more'} integers, but got {value!r}."
        )
    return tuple(integer(name, size, minimum=1) for size in given)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False, but got {value!r}.")
    return bool(value)


def optional_flag(name: str, value: object) -> bool | None:
    if value is None:
        return None
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True, False or None, but got {value!r}.")
    return bool(value)


def choice(name: str, value: Any, allowed: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"`{name}` must be one of {', '.join(allowed)}, but got {value!r:.80}.")
    return value


def one_per_row(name: str, values: Any, count: int, row: str = "row") -> NDArray[Any]:
    """`values` as a 1-D array of length `count`; a single column counts as 1-D."""
    array = np.asarray(values)
    if array.shape[:1] != (count,) or array.size != count:
        raise ValueError(
            f"`{name}` must hold one value for each {row}, {count:,} in all, "
            f"but has shape {array.shape}."
        )
    return array.reshape(count)


def codes_of(name: str, values: Any, count: int) -> NDArray[np.int64]:
    """Take one value for each row, and give its position among the sorted, distinct values."""
    array = one_per_row(name, values, count)
    if array.dtype == object:
        for row, value in enumerate(array):
            is_nan = isinstance(value, float) and value != value
            if value is None or is_nan:
                raise ValueError(
                    f"`{name}` needs a value for each row, but row {row:,} has {value}."
                )
    try:
        _, codes = np.unique(array, return_inverse=True)
    except TypeError as error:
        raise TypeError(f"`{name}` must be all numbers or all text: {error}.") from None
    return codes.astype(np.int64)


def out_of_tuple(rows: Any) -> Any:
    """The row numbers in the result of `np.where(mask)`; anything else as it is."""
    if isinstance(rows, tuple) and len(rows) == 1 and np.ndim(rows[0]) == 1:
        return rows[0]
    return rows


def row_numbers(index: Any, count: int) -> range | NDArray[np.int64]:
    """The rows that a slice, mask or index list picks from `count`, as NumPy would read it."""
    if isinstance(index, slice):
        return range(count)[index]
    if isinstance(index, range) and index and 0 <= index[0] < count and 0 <= index[-1] < count:
        return index
    rows = np.asarray(index)
    if rows.dtype == bool:
        if rows.shape != (count,):
            raise IndexError(
                f"A mask must hold one value for each of the {count:,} rows, "
                f"but has shape {rows.shape}."
            )
        return np.flatnonzero(rows).astype(np.int64, copy=False)
    if rows.size == 0:
        return rows.astype(np.int64)
    if not _holds_integers(rows):
        raise IndexError(
            f"Rows are picked by an integer, slice, mask or list of integers, not {index!r:.80}."
        )
    lowest = int(rows.min())
    highest = int(rows.max())
    if highest >= count:
        raise _out_of_range(rows, int(rows.argmax()), count)
    if lowest < -count:
        raise _out_of_range(rows, int(rows.argmin()), count)
    rows = rows.astype(np.int64, copy=False)
    if lowest < 0:
        rows = rows % count
    return rows


def _holds_integers(array: NDArray[Any]) -> bool:
    if array.dtype == object:  # as NumPy keeps integers that do not fit in 64 bits
        return all(map(is_integer, array.flat))
    return array.dtype.kind in "iu"


def _out_of_range(rows: NDArray[Any], position: int, count: int) -> IndexError:
    subject = f"Row {rows.flat[position]}"
    if rows.size > 1:
        subject += f" (number {position:,} of those asked for)"
    return IndexError(f"{subject} is out of range for {count:,} rows.")
